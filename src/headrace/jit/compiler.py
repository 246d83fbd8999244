"""Compiles kernels with Numba, free of the GIL, and keeps the machine code on disk."""

import functools
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import extending, types

from headrace.storage.disk_cache import cache_folder, read_entry, write_entry
from headrace.system import compat

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {**compat.NUMBA_WITHOUT_RUNTIME, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED = {**_OPTIONS, "forceinline": True}
_compiling = threading.Lock()


def inline(function: F) -> F:
    """Mark a helper that kernels call, so that it becomes part of its caller."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_INLINED)(function))


def by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Make a helper whose body depends on its arguments' types: `choose` gets the types and returns the body."""

    def helper(*arguments: Any) -> Any:
        raise TypeError(f"{choose.__name__} can only be called from a kernel")

    extending.overload(helper, jit_options=_INLINED, strict=False)(choose)
    return helper


class Kernel:
    """A function that is compiled once for each set of argument types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def prepare(self, *examples: object) -> Callable[..., Any]:
        """Return the machine code for arguments of these types. It checks neither types nor bounds when it is called.

        The rows of a 2-D array may lie any distance apart, but each row must be contiguous.
        """
        signature = tuple(map(_type_of, examples))
        with _compiling:
            if signature not in self._compiled:
                self._compiled[signature] = self._load_or_compile(signature)
        return cast(Callable[..., Any], self._compiled[signature].entry_point)

    def _load_or_compile(self, signature: tuple[Any, ...]) -> Any:
        # Numba's own cache misses changes to helpers in other files, and numbers its files through a shared index,
        # which the jobs of an array would race for. Here each entry is one file, named by all that it depends on.
        folder = cache_folder()
        key = (_source_digest(Path(inspect.getfile(self._function))), str(signature), numba.__version__)
        name = hashlib.sha256(repr((key, sys.version, compat.numba_target())).encode()).hexdigest()[:32]
        path = folder / f"{self._function.__name__}-{name}.kernel" if folder else None
        if path and (stored := read_entry(path)):
            return compat.load_compiled(stored)
        dispatcher = numba.njit(nogil=True, **_OPTIONS)(self._function)
        dispatcher.compile(signature)
        result = dispatcher.overloads[signature]
        if path:
            write_entry(path, compat.dump_compiled(result), "A kernel")
        return result


def _type_of(example: object) -> Any:
    kind = numba.typeof(example)
    return kind.copy(layout="A", readonly=False) if isinstance(kind, types.Array) and kind.ndim == 2 else kind


@functools.cache
def _source_digest(source: Path) -> str:
    """Return a digest of all that a kernel in that file may call.

    That is the files beside it. A signal step's kernel calls only its own file and those in `kernels`.
    """
    folder = source.parent.with_name("kernels") if source.parent.name == "steps" else source.parent
    files = [
        source,
        *sorted(folder.glob("*.py")),
        *map(Path(__file__).with_name, ("compiler.py", "simd.py", "addresses.py")),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
