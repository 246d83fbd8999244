"""What each step means, in float64 SciPy and NumPy over the whole signal. The kernels are tested against this."""

import numpy as np
from scipy import fft, signal


def butterworth(x, rate, kind, cutoffs, order=5):
    sos = signal.butter(order, cutoffs, kind, fs=rate, output="sos")
    return signal.sosfiltfilt(sos, np.asarray(x, np.float64), axis=0)


def notch(x, rate, frequency, q=30):
    return signal.filtfilt(*signal.iirnotch(frequency, q, fs=rate), np.asarray(x, np.float64), axis=0)


def phase_shift(x, shifts):
    """An exact delay, with zeros before and after the signal."""
    length = fft.next_fast_len(2 * len(x) + 65536, real=True)
    delay = np.exp(-2j * np.pi * fft.rfftfreq(length)[:, None] * shifts)
    return fft.irfft(fft.rfft(np.asarray(x, np.float64), length, axis=0) * delay, length, axis=0)[: len(x)]


def reference(x, operator="median", labels=None):
    result = np.array(x, np.float64)
    labels = np.zeros(x.shape[1]) if labels is None else np.asarray(labels)
    for label in np.unique(labels):
        result[:, labels == label] -= getattr(np, operator)(result[:, labels == label], axis=1, keepdims=True)
    return result


def cast(x, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(np.nan_to_num(np.asarray(x, np.float64))), limits.min, limits.max).astype(dtype)


def assert_close(ours, exact):
    """The promise: within 2 LSB at most, and 0.5 LSB RMS."""
    error = ours - exact
    assert np.abs(error).max() <= 2
    assert np.sqrt(np.mean(error**2)) <= 0.5
