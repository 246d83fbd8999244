"""Turns an object into a pickle and its large buffers, which are not copied, and back."""

import functools
import importlib
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from headrace.system import compat
from headrace.transport.errors import MessageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Buffer: TypeAlias = "memoryview | NDArray[Any]"
# The pickle in pieces, the buffers that it refers to, and the bytes in the pickle and in all.
Message: TypeAlias = tuple[Sequence[bytes], Sequence[Buffer], int, int]

SMALLEST_BUFFER = 16 << 10  # Below this, a copy inside the pickle costs less than a block of the arena.
_COPY_WITHOUT_GIL_BYTES = 256 << 10
_SCALARS = frozenset({type(None), bool, int, float})
_own_classes: weakref.WeakSet[type] | None = None


@functools.cache
def numpy() -> Any:
    """Return NumPy, which is imported when the first array needs it."""
    return importlib.import_module("numpy")


class Encoded(NamedTuple):
    """A message that has been encoded already, and is sent as it is."""

    message: Message


def sendable(buffer: Buffer) -> object:
    """Return a message's buffer in a form that another message can carry."""
    return pickle.PickleBuffer(buffer) if isinstance(buffer, memoryview) else buffer


def encode(obj: Any, cloudpickle: bool, reducer: Callable[[Any], Any] | None = None) -> Message:
    """Pickle an object, leaving its large buffers uncopied. `reducer` is asked first, as `reducer_override` is."""
    kind = type(obj)
    try:
        if kind in _SCALARS or ((kind is bytes or kind is str) and len(obj) < SMALLEST_BUFFER):
            data = pickle.dumps(obj, 5)
            length = len(data)
            return (data,), (), length, length
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and (message := _encode_plain_array(obj)):
            return message
        if kind is Encoded:
            return obj.message  # type: ignore[no-any-return]
        parts = _PickleParts()
        pickler = (_cloud_pickler() if cloudpickle else _Pickler)(parts, 5, buffer_callback=parts.keep_inside)
        pickler.parts, pickler.first = parts, reducer
        pickler.dump(obj)
    except Exception as error:
        raise MessageError(f"Cannot send this {kind.__name__}, because it cannot be pickled: {error}") from error
    length = size = sum(map(len, parts.pieces))
    for buffer in parts.buffers:
        size += buffer.nbytes
    return parts.pieces, parts.buffers, length, size


def _encode_plain_array(array: "NDArray[Any]") -> Message | None:
    """Encode a bare array, the commonest message. Its pickle depends on its shape and dtype, so no pickler runs."""
    size, dtype = array.nbytes, array.dtype
    if size < SMALLEST_BUFFER or dtype.isbuiltin != 1 or dtype.hasobject or array.flags.fnc:
        return None
    data = _array_pickle(array.shape, dtype.char)
    return (data,), (array,), len(data), len(data) + size


@functools.lru_cache(maxsize=256)
def _array_pickle(shape: tuple[int, ...], dtype: str) -> bytes:
    call = _Reduced((_array, (pickle.PickleBuffer(bytearray()), shape, dtype, False)))
    return pickle.dumps(call, 5, buffer_callback=lambda buffer: False)


class _Reduced(tuple[Any, ...]):
    def __reduce__(self) -> tuple[object, ...]:
        return tuple(self)


def decode(data: bytes | memoryview, buffers: Sequence[object]) -> Any:
    try:
        return pickle.loads(data, buffers=buffers) if buffers else pickle.loads(data)
    except Exception as error:
        raise MessageError(
            f"A message arrived that cannot be unpickled, and was dropped: {type(error).__name__}: {error}. "
            "The receiver must be able to import every class and function in a message."
        ) from error


def copy_into(target: memoryview, source: "bytes | Buffer") -> None:
    """Copy to a target of the same size. An array is laid out in C order."""
    if isinstance(source, (bytes, bytearray, memoryview)) and len(source) < _COPY_WITHOUT_GIL_BYTES:
        target[:] = source
        return
    np = numpy()
    array = source if isinstance(source, np.ndarray) else np.frombuffer(source, np.uint8)
    np.ndarray(array.shape, array.dtype, target)[...] = array


class _PickleParts:
    """The file that a pickler writes to. It is handed large `bytes` as they are, so they are not copied here."""

    __slots__ = ("array", "buffers", "pieces")

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.buffers: list[Buffer] = []
        self.array: NDArray[Any] | None = None

    def write(self, piece: bytes) -> None:
        self.pieces.append(piece)

    def stand_in(self, array: "NDArray[Any]") -> pickle.PickleBuffer:
        """Return a buffer to pickle next in place of an array, which may be strided, read-only or of dates."""
        self.array = array
        return pickle.PickleBuffer(bytearray())

    def keep_inside(self, buffer: pickle.PickleBuffer) -> bool:
        if self.array is not None:
            self.buffers.append(self.array)
            self.array = None
            return False
        view = buffer.raw()
        if view.nbytes < SMALLEST_BUFFER:
            return True
        self.buffers.append(view)
        return False


class _Pickler(pickle.Pickler):
    parts: _PickleParts
    first: Callable[[Any], Any] | None

    def reducer_override(self, obj: Any) -> Any:
        if self.first and (reduced := self.first(obj)) is not NotImplemented:
            return reduced
        # A library that has not been imported has no objects here, so none is imported to find out.
        kind = type(obj)
        if (np := sys.modules.get("numpy")) and (kind is np.ndarray or kind is np.memmap):
            return _reduce_array(np.asarray(obj), self.parts)
        if kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return _reduce_tensor(obj)
        if isinstance(obj, getattr(sys.modules.get("pyarrow"), "Array", ())):
            return _reduce_arrow(obj)
        return NotImplemented


@functools.cache
def _cloud_pickler() -> type[_Pickler]:
    import cloudpickle

    tracked = compat.tracked_class_ids()

    class CloudPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if _own_classes is not None and isinstance(obj, type):
                if obj not in tracked:
                    _own_classes.add(obj)
                elif obj not in _own_classes:
                    return compat.tracked_class, (tracked[obj],)
            if isinstance(obj, CodeType):
                return compat.reduce_code(obj)
            reduced = _Pickler.reducer_override(self, obj)
            return compat.with_slots(obj, super().reducer_override(obj)) if reduced is NotImplemented else reduced

    return CloudPickler


def pickled_by_value(make: Callable[..., object], *arguments: object) -> tuple[object, ...]:
    """Return a value for `__reduce__` that lets plain `pickle` carry arguments that hold lambdas and closures."""
    import cloudpickle

    return _made_from_pickle, (make, cloudpickle.dumps(arguments))


def _made_from_pickle(make: Callable[..., object], arguments: bytes) -> object:
    return make(*pickle.loads(arguments))


def refer_to_received_classes() -> None:
    """Have this worker send a class that came by value, as from `__main__`, back as a reference to the original.

    cloudpickle would send the whole class, and overwrite the original's methods with copies that have stale globals.
    """
    global _own_classes
    _own_classes = weakref.WeakSet()


def _reduce_array(array: "NDArray[Any]", parts: _PickleParts) -> object:
    dtype = array.dtype
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    shape, fortran = array.shape, array.flags.fnc
    if fortran:
        array = array.T
    buffer = bytearray(array.tobytes()) if array.nbytes < SMALLEST_BUFFER else parts.stand_in(array)
    return _array, (buffer, shape, dtype.char if dtype.isbuiltin == 1 else dtype, fortran)


def _array(buffer: Any, shape: tuple[int, ...], dtype: Any, fortran: bool) -> Any:
    return numpy().ndarray(shape, dtype, buffer, 0, None, "F" if fortran else "C")


def _reduce_tensor(tensor: Any) -> object:
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or vars(tensor):
        return NotImplemented
    # As integers of the same width, since NumPy has no bfloat16 or float8.
    carrier = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), tensor.dtype)
    array = tensor.detach().resolve_conj().resolve_neg().view(carrier).numpy()
    return _tensor, (array, tensor.dtype, tensor.requires_grad)


def _tensor(array: "NDArray[Any]", dtype: Any, requires_grad: bool) -> Any:
    # Unpickling the dtype has imported torch.
    return sys.modules["torch"].from_numpy(array).view(dtype).detach().requires_grad_(requires_grad)


def _reduce_arrow(array: Any) -> Any:
    """Cut a small slice out before it is pickled, since Arrow would send the whole of its parent's buffers."""
    arrow = sys.modules["pyarrow"]
    try:
        if array.get_total_buffer_size() > 2 * array.nbytes + SMALLEST_BUFFER:
            return arrow.concat_arrays([array]).__reduce_ex__(5)
    except arrow.ArrowException:  # Some types cannot be measured or cut. They travel whole.
        pass
    return NotImplemented
