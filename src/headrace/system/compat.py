"""The private parts of other libraries that Headrace uses because there is no public way.

Each function says why it is needed, and has a test of its own name in tests/system/test_compat.py, which fails when an
upgrade moves what it touches. No library is imported until its function is called.

Two subjects are too large for this file. `bytecode.py` beside it reads Python's instructions, and `recordings/bridge/`
recognises SpikeInterface's objects by their attributes.
"""

import contextlib
import io
import pickle
import subprocess
import sys
from collections.abc import Awaitable, Mapping
from types import CodeType, FrameType
from typing import Any

# CPython and NumPy

# An ndarray keeps the address of its data this far past its `id`. Asking Python for each array's is too slow.
ARRAY_DATA_OFFSET_BYTES = object.__basicsize__


def interpreter_flags() -> list[str]:
    """Return this Python's flags, such as -O, which change what a function does. multiprocessing asks in this way."""
    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]


# multiprocessing, which has no hook that tells what it is handing to a child


def process_being_forked() -> object | None:
    """Return the `multiprocessing.Process` that this thread is starting, or None during any other fork."""
    return _launch_variables().get("process_obj")


def spawn_in_progress() -> object | None:
    """Return an object that lives until the child has its descriptors, or None unless a `Process` is being pickled."""
    context = sys.modules.get("multiprocessing.context")
    popen: object | None = context.get_spawning_popen() if context else None
    if popen is None:
        return None
    # The buffer that holds the pickle lives exactly as long as the launch.
    return next((value for value in _launch_variables().values() if isinstance(value, io.BytesIO)), popen)


def _launch_variables() -> dict[str, object]:
    """Return the local variables of multiprocessing's `Popen._launch`, if it is among the nearest callers."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith("multiprocessing."):
            if frame.f_code.co_name == "_launch":
                return dict(frame.f_locals)
            if frame.f_code.co_name == "_bootstrap":  # Beyond it is the launch of this process itself.
                break
        frame = frame.f_back
    return {}


# cloudpickle


def tracked_class_ids() -> Mapping[type, str]:
    """Return cloudpickle's live table of the classes that travelled by value, with ids that all processes share."""
    from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS

    return _DYNAMIC_CLASS_TRACKER_BY_CLASS  # type: ignore[no-any-return]


def tracked_class(identifier: str) -> type:
    """Return this process's class that has an id of `tracked_class_ids`."""
    return sys.modules["cloudpickle.cloudpickle"]._DYNAMIC_CLASS_TRACKER_BY_ID[identifier]  # type: ignore[no-any-return]


def reduce_code(code: CodeType) -> tuple[object, tuple[object, ...]]:
    """Reduce code as cloudpickle does, but keep its file's name, which a traceback needs and newer versions drop."""
    make, fields = sys.modules["cloudpickle"].Pickler.dispatch_table[CodeType](code)
    return make, tuple(code.co_filename if type(each) is str and each == "<dynamic-code>" else each for each in fields)


def with_slots(value: object, reduced: Any) -> Any:
    """Return what cloudpickle has reduced a value to, with the `__slots__` of a class that travels by value.

    cloudpickle makes the copy without them, and the original class cannot take back an instance that has a `__dict__`.
    """
    if isinstance(value, type) and "__slots__" in vars(value) and isinstance(reduced, tuple):
        if reduced[0] is sys.modules["cloudpickle.cloudpickle"]._make_skeleton_class:
            reduced[1][3]["__slots__"] = vars(value)["__slots__"]
    return reduced


# Numba, whose own cache is not safe for jobs that share a folder

# Kernels work in buffers that they are given. With no allocation there are no reference counts in the loops.
NUMBA_WITHOUT_RUNTIME = {"_nrt": False}


def numba_target() -> tuple[str, str, str]:
    """Return the target triple, the name and the features of the CPU for which Numba compiles."""
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]


def dump_compiled(result: Any) -> bytes:
    """Return the machine code of one of a dispatcher's `overloads`, for `load_compiled`."""
    from numba.core import serialize
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        return bytes(serialize.dumps(result._reduce()))


def load_compiled(stored: bytes) -> Any:
    """Return Numba's result of a compilation, whose `entry_point` can be called."""
    from numba.core import compiler
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target

    with global_compiler_lock:
        return compiler.CompileResult._rebuild(cpu_target.target_context, *pickle.loads(stored))


# fsspec and s3fs


def split_url(file_system: Any, url: str) -> tuple[str, dict[str, object]]:
    """Return a URL's path and the options within it, as a class of file system reads them, without connecting."""
    return file_system._strip_protocol(url), file_system._get_kwargs_from_urls(url)


def call_s3(system: Any, method: str, **arguments: object) -> Awaitable[Any]:
    """Make one request with s3fs's client and options. Its public methods cannot read on a condition."""
    return system._call_s3(method, system.req_kw, **arguments)  # type: ignore[no-any-return]


# torch and Lightning


def tensor_version(tensor: Any) -> int:
    """Return how often torch has changed a tensor in place. It keeps no count for one made in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


def default_store() -> Any:
    """Return the key-value store of the default process group. Only recent versions of torch have a public way."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def lightning_epoch(caller: FrameType | None) -> int | None:
    """Return the epoch of the Lightning trainer whose own code runs in this frame, or None if it is other code.

    Lightning draws from a loader that has no length before it names the epoch, and offers no way to ask.
    """
    if caller and caller.f_globals.get("__name__", "").startswith(("lightning.pytorch.", "pytorch_lightning.")):
        while caller:
            if caller.f_globals.get("__name__", "").endswith(".trainer.trainer"):
                with contextlib.suppress(KeyError, AttributeError):  # Its current_epoch lags just after a resume.
                    return int(caller.f_locals["self"].fit_loop.epoch_progress.current.processed)
            caller = caller.f_back
    return None


# Hugging Face's datasets


def dataset_row_order(dataset: Any) -> Any:
    """Return the rows of a data set's table that `shuffle`, `select` and `filter` left, or None for all in order."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def dataset_fingerprint(dataset: Any) -> str:
    """Return the library's own digest of a data set's files and transforms."""
    return dataset._fingerprint  # type: ignore[no-any-return]


def decoded_columns(dataset: Any) -> set[str]:
    """Return the columns, such as images and sound, that a data set decodes as they are read."""
    return {name for name, is_decoded in dataset.features._column_requires_decoding.items() if is_decoded}


# Pillow


def pillow_extension() -> str:
    """Return the file of Pillow's compiled module, through which the JPEG library that it links can be reached."""
    from PIL import Image

    return str(Image.core.__file__)  # type: ignore[attr-defined]


# neo


def intan_blocks(reader: Any, stream: str) -> Any:
    """Return a digital stream's mapped words, a row for each block. For any range, neo would copy all of them."""
    return reader._raw_data[stream]


def spikegadgets_ticks(reader: Any) -> Any:
    """Return the mapped sample number of each packet, which neo does not read."""
    at = reader._timestamp_byte
    return reader._raw_memmap[:, at : at + 4].view("<u4")[:, 0]
