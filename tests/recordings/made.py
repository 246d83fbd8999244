"""Generated signals, and files in the formats that Headrace reads."""

import json
import re

import numpy as np

RATE = 30000


def noise(samples, channels, scale=300, seed=0, dtype=np.int16, top=None):
    """Offsets, drift, and noise of each channel's own and common to all. `top` is a fraction of the rate."""
    random = np.random.default_rng(seed)
    x = random.normal(0, scale, (samples, channels)) + random.normal(0, scale, (samples, 1))
    if top:
        spectrum = np.fft.rfft(x, axis=0)
        spectrum[np.fft.rfftfreq(samples) > top] = 0
        x = np.fft.irfft(spectrum, samples, axis=0)
    x += random.normal(0, scale, channels) + scale * np.sin(np.arange(samples)[:, None] / 7000 + np.arange(channels))
    if np.dtype(dtype).kind == "f":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    return np.clip(np.rint(x + (32768 if limits.min == 0 else 0)), limits.min, limits.max).astype(dtype)


def with_fields(text, **fields):
    """A SpikeGLX .meta with these values. None removes a line."""
    for key, value in fields.items():
        line = "" if value is None else f"{key}={value}\n"
        text, found = re.subn(rf"^{key}=.*\n?", lambda _, line=line: line, text, flags=re.MULTILINE)
        text += "" if found else line
    return text


def spikeglx_from(meta, folder, samples=300):
    """Random samples beside a copy of a real .meta, under the name that it was recorded with."""
    text = meta.read_text()
    columns = int(re.search(r"nSavedChans=(\d+)", text)[1])
    name = re.search(r"fileName=.*[/\\](.*)", text)[1].strip()
    data = np.random.default_rng(0).integers(-500, 500, (samples, columns), np.int16)
    folder.mkdir(parents=True, exist_ok=True)
    data.tofile(folder / name)
    if "fileSizeBytes" in text:
        text = with_fields(text, fileSizeBytes=data.nbytes)
    (folder / name).with_suffix(".meta").write_text(text)
    return folder / name, data


def spikeglx(folder, data, name="run_g0_t0.imec0.ap", saved=None, sync=1, gains=None, **fields):
    """A Neuropixels 1.0 file whose last `sync` columns are sync channels."""
    folder.mkdir(parents=True, exist_ok=True)
    channels, lf = data.shape[1] - sync, name.endswith(".lf")
    saved = list(range(channels)) if saved is None else saved
    columns = [(f"LF{n}", n + 384) if lf else (f"AP{n}", n) for n in saved] + [(f"SY{n}", 768 + n) for n in range(sync)]
    table = "".join(f"({n} 0 0 {gains[n] if gains else 500} 250 1)" for n in range(384))
    text = with_fields(
        f"~imroTbl=(0,384){table}\n~snsChanMap=(384,384,1){''.join(f'({label};{n}:{n})' for label, n in columns)}\n",
        **{
            "acqApLfSy": "384,384,1",
            "fileName": f"D:/data/{name}.bin",
            "fileSizeBytes": data.nbytes,
            "firstSample": 0,
            "imAiRangeMax": 0.6,
            "imDatPrb_pn": "NP1000",
            "imSampRate": 2500 if lf else RATE,
            "nSavedChans": data.shape[1],
            "snsApLfSy": f"0,{channels},{sync}" if lf else f"{channels},0,{sync}",
            "snsSaveChanSubset": ",".join(str(n) for _, n in columns),
            "typeThis": "imec",
            **fields,
        },
    )
    data.tofile(folder / f"{name}.bin")
    (folder / f"{name}.meta").write_text(text)
    return folder / f"{name}.bin"


def openephys(folder, streams):
    """One `recordingN` folder. `streams` maps each stream's name to its rate, its channels' names and its samples."""
    described = []
    for name, (rate, names, data) in streams.items():
        (folder / "continuous" / name).mkdir(parents=True)
        data.tofile(folder / "continuous" / name / "continuous.dat")
        channels = [{"channel_name": each, "bit_volts": 0.195, "units": ""} for each in names]
        described.append(
            {"folder_name": f"{name}/", "sample_rate": rate, "num_channels": len(names), "channels": channels}
        )
    (folder / "structure.oebin").write_text(json.dumps({"GUI version": "0.6.0", "continuous": described}, indent=2))
    return folder
