"""The kernel that undoes mtscomp's differences. In NumPy it is `rows[:] = np.cumsum(channels.T, axis=0)`."""

from typing import Any

from numpy.typing import NDArray

from headrace.jit.compiler import Kernel


@Kernel
def sum_into_rows(channels: NDArray[Any], rows: NDArray[Any]) -> None:
    for channel in range(channels.shape[0]):
        rows[0, channel] = channels[channel, 0]
    for time in range(1, rows.shape[0]):
        for channel in range(channels.shape[0]):
            rows[time, channel] = rows[time - 1, channel] + channels[channel, time]
