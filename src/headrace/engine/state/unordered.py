"""Lets several threads call a user's function in no fixed order, as the blocks of a recording do."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.state.copies import FunctionTemplate
from headrace.engine.state.draws import Keying
from headrace.engine.state.snapshot import Digests, Watch, shown
from headrace.errors import UsageError
from headrace.transport.errors import MessageError

_COMPARISONS = 3  # State that affects results at all shows in the next few, and each costs a second call.


class UnorderedFunction:
    """A function of one array. Each thread calls its own copy, until the function changes what it has captured.

    From then on the threads take turns with the original, and it is refused if its results depend on that change.
    """

    def __init__(self, function: Callable[..., Any], seeds: Sequence[int]) -> None:
        self._function, self._seeds = function, seeds
        self._turn, self._local = threading.RLock(), threading.local()
        self._watch = Watch(function)
        self._draws = self._watch.latest.draws
        self._takes_turns = True
        self._begin()

    def __call__(self, make_argument: Callable[[], NDArray[Any]], key: int) -> NDArray[Any]:
        """Return its result for an array that `make_argument` gives anew each time. `key` seeds global generators."""
        with self._turn:
            if self._watch.look() != self._changes:  # The script has changed something since the last call.
                self._begin()
            if self._takes_turns:
                return self._call_original(make_argument, key)
            template = self._template
        if not template:
            return np.asarray(self._function(make_argument()))
        if getattr(self._local, "template", None) is not template:
            self._local.watch, self._local.template = Watch(template.copy()), template
        result = np.asarray(self._local.watch.function(make_argument()))
        if not self._local.watch.look():
            return result
        with self._turn:
            self._takes_turns = True
            return self._call_original(make_argument, key)

    def _begin(self) -> None:
        self._watch.rebase()
        self._changes: Digests = {}
        self._template: FunctionTemplate | None = None
        self._takes_turns, self._is_tried, self._compared = True, False, 0
        if (found := self._watch.latest).may_change and not (found.opaque or found.walks_a_set):
            with contextlib.suppress(MessageError):
                self._template = FunctionTemplate(self._function, found)

    def _call_original(self, make_argument: Callable[[], NDArray[Any]], key: int) -> NDArray[Any]:
        template, carried = self._template, next(iter(self._changes), None)
        try:
            result = self._keyed(self._function, make_argument(), key)
            if template and carried and self._compared < _COMPARISONS:
                if not np.array_equal(result, self._keyed(template.copy(), make_argument(), key), equal_nan=True):
                    raise UsageError(
                        f"The function for map carries {shown(carried)} from one block to the next, but blocks are "
                        "computed in any order. Keep nothing between calls: pass margin= for the samples that it needs "
                        "around a block, and draw random numbers with the functions of numpy.random."
                    )
                self._compared += 1
        finally:
            self._changes = self._watch.look()
        if not (self._is_tried or self._draws or self._changes):
            found = self._watch.latest
            self._takes_turns = found.may_change and bool(not template or found.rebinds or template.still_shared())
        self._is_tried = True
        return result

    def _keyed(self, function: Callable[..., Any], argument: NDArray[Any], key: int) -> NDArray[Any]:
        keying = Keying("keyed" if self._draws else "probed", self._seeds, "map", on_gpu=False)
        with keying.job():
            assert keying.reseed
            keying.reseed(str(key))
            result = np.array(function(argument))  # A copy, since it may be the function's own scratch space.
        self._draws |= keying.drew
        return result
