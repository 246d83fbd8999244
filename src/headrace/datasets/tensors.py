"""Turns arrays into torch tensors, and copies those to a device."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from headrace.datasets.containers import map_leaves
from headrace.datasets.items import sample_of
from headrace.datasets.logical_plan import LogicalPlan, SplitSource, StoredColumn
from headrace.datasets.selection import base_of
from headrace.engine.plan import Stage
from headrace.errors import InputError, UsageError
from headrace.units import count

_READY = frozenset(map(np.dtype, (np.int64, np.float32)))
_NARROW = frozenset(map(np.dtype, "bBhi"))  # Torch can do little with the wider unsigned types.


class Tensors:
    """A converter of values to tensors. Integers become int64, except for images and what a function has cast."""

    def __init__(self, device: Any, logical_plan: LogicalPlan) -> None:
        self._logical_plan = logical_plan
        try:
            import torch
        except ImportError as error:
            raise UsageError(
                f'format="torch" needs torch, which cannot be imported ({error}). Run: pip install torch'
            ) from error
        self._torch = torch
        self._device = None if device is None else self._checked(device)
        self._side = torch.cuda.Stream(self._device) if self._device and self._device.type == "cuda" else None  # type: ignore[no-untyped-call]

    @property
    def stage(self) -> Stage:
        """The stage that converts. It has threads only where it pins memory, which is a copy."""
        if self._side:
            return Stage("pin", self._pinned, memory=0, executor="thread", builtin=True)
        return Stage("torch", self._converted, memory=0, executor="inline", builtin=True)

    def sent(self, values: list[Any]) -> list[Any]:
        """Return the values on the device. It runs in the caller's thread, and does not wait for a CUDA copy."""
        torch, device, side = self._torch, self._device, self._side
        if device is None:
            return values
        if side is None:
            return [self._map_tensors(value, lambda tensor: tensor.to(device)) for value in values]
        consumer = torch.cuda.current_stream(device)

        def send(tensor: Any) -> Any:
            if not self._is_dense_on_host(tensor):
                with torch.cuda.stream(consumer):  # What it is made of is not known, so it cannot be recorded.
                    return tensor.to(device)
            sent = tensor.to(device, non_blocking=True)
            sent.record_stream(consumer)  # Or its memory could be given to the next copy while a step still reads it.
            return sent

        with torch.cuda.stream(side):
            values = [self._map_tensors(value, send) for value in values]
        consumer.wait_stream(side)
        return values

    def _checked(self, name: Any) -> Any:
        torch = self._torch
        try:
            device = torch.device(name)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f'device is {name!r} ({error}). Give one such as "cuda" or "cuda:1".') from error
        if device.type != "cuda":
            return device
        if (device.index or 0) >= (found := torch.cuda.device_count() if torch.cuda.is_available() else 0):
            raise UsageError(
                f"device is {name!r}, and torch {torch.__version__} finds {count(found, 'CUDA device')}. "
                "Leave out device=, or check the driver, torch's build and CUDA_VISIBLE_DEVICES."
            )
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)

    def _converted(self, value: Any) -> Any:
        if type(value) is dict:  # The usual batch, whose columns need no change, in half the time.
            wrap = self._torch.from_numpy
            return {
                name: wrap(each)
                if type(each) is np.ndarray and each.dtype in _READY and each.flags.carray
                else map_leaves(each, _is_array, functools.partial(self._tensor, column=name))
                for name, each in value.items()
            }
        return map_leaves(value, _is_array, self._tensor)

    def _pinned(self, value: Any) -> Any:
        with self._torch.cuda.device(self._device):  # A new thread would otherwise make a context on the first GPU.
            return self._map_tensors(self._converted(value), self._pin)

    def _pin(self, tensor: Any) -> Any:
        if not self._is_dense_on_host(tensor):
            return tensor
        # Pinning keeps the strides, and cannot write to an expanded tensor's shared elements.
        return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()

    def _map_tensors(self, value: Any, change: Callable[[Any], Any]) -> Any:
        """Return `value` with every tensor changed, whatever object holds it. A model in it is left as it is."""
        tensor, model = self._torch.Tensor, self._torch.nn.Module

        def changed(leaf: Any) -> Any:
            if isinstance(leaf, model):
                return leaf
            return change(leaf if isinstance(leaf, (tensor, tuple)) else copy.copy(leaf))  # Some move in place.

        return map_leaves(value, lambda each: isinstance(each, model) or _moves_itself(each), changed, any_object=True)

    def _is_dense_on_host(self, value: Any) -> bool:
        torch = self._torch
        return (
            isinstance(value, torch.Tensor)
            and value.is_cpu
            and value.layout == torch.strided
            and not (value.is_nested or value.is_quantized)
        )

    def _tensor(self, array: np.ndarray[Any, Any], column: Any = None) -> Any:
        dtype = array.dtype
        if dtype.kind not in "biufc" or isinstance(array, np.ma.MaskedArray):
            return array
        if dtype.kind in "iu" and dtype != np.int64 and not self._keeps_its_type(array, column):
            if dtype == np.uint64 and array.size and array.max() >= 2**63:
                raise InputError(
                    f"The value {array.max()} does not fit int64. Leave its column out, or convert it with map."
                )
            array = array.astype(np.int64)
        elif not (array.flags.carray and dtype.isnative):
            array = np.array(array, dtype.newbyteorder("="), order="C")
        return self._torch.from_numpy(array)

    def _keeps_its_type(self, integers: np.ndarray[Any, Any], column: Any) -> bool:
        """Return whether it is an image, or has a type that a function gave it."""
        if integers.dtype == np.uint8 and integers.ndim > 2:
            return True
        if (stored := self._stored.get(column)) and stored.dtype is not None:
            return bool(stored.dtype != integers.dtype)
        return integers.dtype in self._made_by_functions

    @functools.cached_property
    def _stored(self) -> Mapping[Any, StoredColumn]:
        return self._logical_plan.row_types(len(self._logical_plan.steps)).columns

    @functools.cached_property
    def _made_by_functions(self) -> frozenset[np.dtype[Any]]:
        """The narrow integer types that no source gives, so that only a function can have chosen them."""
        sources = [source for source, _ in self._logical_plan.sources()]
        if not self._logical_plan.runs_functions():
            return frozenset()
        given = set[np.dtype[Any]]()
        for source in sources:
            if isinstance(source, SplitSource) or source.fallible:  # What it gives is not known beforehand.
                return frozenset()
            if columns := source.row_types.columns:
                given.update(column.dtype for column in columns.values())
            elif not (source := base_of(source)).layout:
                rows = [source.rows()[index] for index in sample_of(source.length)]
                map_leaves(rows, _is_numpy, lambda each: given.add(each.dtype) or each)  # type: ignore[func-returns-value]
        return _NARROW - given


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _is_numpy(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def _moves_itself(value: Any) -> bool:
    """Return whether it is a tensor, or has a tensor's methods, as a PackedSequence or a graph library's batch has."""
    return hasattr(type(value), "pin_memory") and hasattr(type(value), "to")
