"""NVIDIA's GPUs and how busy they are, from the driver's own library. It starts no CUDA context."""

import ctypes
import functools
import sys
from typing import NamedTuple

_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_TEXT = 96  # NVML's longest name or UUID.


class Device(NamedTuple):
    index: int  # type: ignore[assignment]
    uuid: str
    name: str
    memory: int


def devices() -> list[Device]:
    """All that this process may open, whatever CUDA_VISIBLE_DEVICES says. Empty without a driver."""
    total, found = ctypes.c_uint(), []
    for index in range(total.value if _call("nvmlDeviceGetCount_v2", ctypes.byref(total)) else 0):
        if handle := _handle(index):
            uuid, name = ctypes.create_string_buffer(_TEXT), ctypes.create_string_buffer(_TEXT)
            memory = (ctypes.c_ulonglong * 3)()  # Total, free and used.
            _call("nvmlDeviceGetUUID", handle, uuid, _TEXT)
            _call("nvmlDeviceGetName", handle, name, _TEXT)
            _call("nvmlDeviceGetMemoryInfo", handle, memory)
            found.append(Device(index, uuid.value.decode(), name.value.decode(errors="replace"), memory[0]))
    return found


def find(name: str) -> Device | None:
    """By an index, or the start of a UUID, as in CUDA_VISIBLE_DEVICES."""
    for device in devices():
        if name == str(device.index) or (name.startswith("GPU-") and device.uuid.startswith(name)):
            return device
    return None


def busy_share(index: int) -> float | None:
    """For how much of the last second or less any process's kernel ran. None where it cannot say, as under MIG."""
    percent = (ctypes.c_uint * 2)()  # Of the cores, and of the memory bus.
    handle = _handle(index)
    return percent[0] / 100 if handle and _call("nvmlDeviceGetUtilizationRates", handle, percent) else None


def _handle(index: int) -> ctypes.c_void_p | None:
    handle = ctypes.c_void_p()
    return handle if _call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle)) else None


def _call(name: str, *arguments: object) -> bool:
    function = getattr(_library(), name, None)
    return function is not None and function(*arguments) == 0


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(_LIBRARY)
        return library if library.nvmlInit_v2() == 0 else None
    except (OSError, AttributeError):
        return None
