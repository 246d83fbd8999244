"""Caps the thread pools of native libraries (BLAS, OpenMP) while a user's function runs."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

# For a fresh process, whose libraries read these as they load.
VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
)


def helpers_cpu_seconds() -> float:
    """Return the CPU time of this process's threads that Python did not start. Only Linux tells."""
    if sys.platform != "linux":
        return 0.0
    ours = 0.0
    for thread in threading.enumerate():
        with contextlib.suppress(OSError):  # It has just ended.
            ours += time.clock_gettime(~(thread.native_id or 0) << 3 | 6)  # As pthread_getcpuclockid makes it.
    return time.process_time() - ours


class _Pools:
    """The libraries' thread pools. OpenMP's limit belongs to a thread, and BLAS's to the whole process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._libraries: list[Any] = []
        self._modules = 0
        self._limits: list[int] = []
        self._originals: dict[Any, int] = {}

    @contextlib.contextmanager
    def capped(self, threads: int) -> Iterator[None]:
        if ask := getattr(sys.modules.get("torch"), "get_num_threads", None):
            ask()  # Its first use in each thread resets OpenMP's limit, so that must come before ours.
        with self._lock:
            if self._modules != len(sys.modules):  # Searching takes milliseconds, and only an import adds a library.
                known = {library.filepath for library in self._libraries}
                self._libraries += [new for new in ThreadpoolController().lib_controllers if new.filepath not in known]
                self._modules = len(sys.modules)
            own = {library: library.num_threads for library in self._libraries if library.user_api == "openmp"}
            self._limits.append(threads)
            self._apply()
        try:
            for library in own:
                library.set_num_threads(threads)
            yield
        finally:
            for library, original in own.items():
                library.set_num_threads(original)
            with self._lock:
                self._limits.remove(threads)
                self._apply()

    def _apply(self) -> None:
        for library in self._libraries:
            if library.user_api != "openmp":
                present = library.num_threads
                original = self._originals.setdefault(library, present)
                if (wanted := min(self._limits, default=original)) != present:
                    library.set_num_threads(wanted)
        if not self._limits:
            self._originals.clear()


capped = _Pools().capped
