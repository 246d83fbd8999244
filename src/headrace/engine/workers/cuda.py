"""What the engine asks of torch, CuPy and JAX. A library that the user's code has not imported is left alone."""

import contextlib
import gc
import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.transport.pickling import decode, encode, numpy, sendable

_EXHAUSTED = re.compile(r"out ?of ?memory|ALLOC_FAILED|RESOURCE_EXHAUSTED|MemoryAllocation", re.IGNORECASE)
_borrowed: set[int] = set()  # The devices that `hr.gpu()` has lent to this process.


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_EXHAUSTED.search(f"{type(error).__name__} {error}"))


def synchronise() -> None:
    """Wait for the current device. Kernels run after their call has returned, and report errors only then."""
    if (torch := _imported("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if (cupy := _imported("cupy")) and cupy.cuda.is_available():
        cupy.cuda.Device().synchronize()


def empty_cache(*, collect: bool = False) -> None:
    """Return to the devices what the allocators keep for reuse. `collect` first frees what reference cycles hold."""
    if collect:
        gc.collect()
    if torch := _imported("torch"):
        torch.cuda.empty_cache()
    if (cupy := _imported("cupy")) and cupy.cuda.is_available():
        for index in tuple(_borrowed) or [None]:  # CuPy frees only the current device's blocks.
            with _current_in_cupy(index):
                if fft := sys.modules.get("cupy.fft"):
                    fft.config.get_plan_cache().clear()  # Each plan holds a work area as large as its input.
                cupy.get_default_memory_pool().free_all_blocks()


@contextlib.contextmanager
def using(index: int) -> Iterator[None]:
    """Make that device the current one in torch and CuPy, and leave it idle, with nothing cached."""
    _borrowed.add(index)
    with _current_in_torch(index), _current_in_cupy(index):
        try:
            yield
        finally:
            # The block may have imported a library, or chosen another device.
            with _current_in_torch(index), _current_in_cupy(index):
                synchronise()
                empty_cache()


def stop_jax_preallocating() -> None:
    """Have JAX free what it no longer uses, unless the user has chosen how it allocates.

    By default the first process to use JAX takes three quarters of every device, and never returns any.
    """
    if not any(name.startswith("XLA_PYTHON_CLIENT_") for name in os.environ):
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"


def _current_in_torch(index: int) -> contextlib.AbstractContextManager[Any]:
    torch = _imported("torch")
    return torch.cuda.device(index) if torch and index < torch.cuda.device_count() else contextlib.nullcontext()


def _current_in_cupy(index: int | None) -> contextlib.AbstractContextManager[Any]:
    cupy = _imported("cupy")
    # With gpus=N, a slot may stand for no device.
    exists = index is not None and cupy and cupy.cuda.is_available() and index < cupy.cuda.runtime.getDeviceCount()
    return cupy.cuda.Device(index) if exists else contextlib.nullcontext()


def _imported(name: str) -> Any:
    return importlib.import_module(name) if name in sys.modules else None  # It waits for another thread's import.


class Packed:
    """A value whose device arrays have been copied to the host. Pickling finds them, whatever object holds them.

    It unpickles as the value, unless it is `parked` on its way to another GPU stage. There, `open` puts them back.
    """

    def __init__(self, data: bytes, buffers: Sequence[Any], parked: bool) -> None:
        self._data, self._buffers, self._parked = data, buffers, parked
        self.nbytes = len(data) + sum(getattr(buffer, "nbytes", None) or len(buffer) for buffer in buffers)

    @classmethod
    def of(cls, value: Any, *, parked: bool) -> "Packed":
        pieces, buffers, _, _ = encode(value, True, lambda each: _reduce_to_host(each, parked))
        return cls(b"".join(pieces), buffers, parked)

    def open(self) -> Any:
        return decode(self._data, self._buffers)

    def detach(self) -> list[Any]:
        """Take copies of the value's large host arrays, and return the originals."""
        originals = [numpy().asarray(buffer) for buffer in self._buffers]
        self._buffers = [array.copy() for array in originals] if originals else ()
        return originals

    def __reduce__(self) -> tuple[Any, ...]:
        buffers = [sendable(each) for each in self._buffers]
        return (Packed, (self._data, buffers, True)) if self._parked else (decode, (self._data, buffers))


def _reduce_to_host(value: Any, parked: bool) -> Any:
    def is_a(library: str, kind: str) -> bool:
        return isinstance(value, getattr(sys.modules.get(library), kind, ()))

    if is_a("torch", "Tensor"):
        # A parameter pickles its data as a tensor, which then comes here.
        if not value.is_cuda or is_a("torch.nn", "Parameter"):
            return NotImplemented
        library, copy = "torch", value.detach().cpu()
    elif is_a("cupy", "ndarray"):
        library, copy = "cupy", value.get()
    elif is_a("jax", "Array"):
        library, copy = "jax.numpy", sys.modules["numpy"].array(value)
    else:
        return NotImplemented
    return _placed, (copy, library if parked else None)


def _placed(array: Any, library: str | None) -> Any:
    if library is None:
        return array
    return array.cuda() if library == "torch" else importlib.import_module(library).asarray(array)
