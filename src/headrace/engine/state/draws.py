"""Keys the global random generators of Python, NumPy and torch by item, for a function that draws from them.

Each generator belongs to the whole process, so such a function never runs on several threads.
"""

import contextlib
import hashlib
import importlib
import random
import re
import sys
import threading
import time
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from headrace.engine.state.values import by_type, is_global_generator

Mode = Literal["keyed", "probed", "watched"]

_TORCH_DRAW = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson|manual_seed")
_DRAWING_METHODS = frozenset({"sample", "rvs", "bernoulli_", "exponential_", "normal_", "random_", "uniform_"})
_DRAWING_CLASS = re.compile(r"^Random[A-Z](?!tate|orest)|Augment|Jitter|Noise|Masking")
_turn = threading.RLock()


def is_draw(function: Any) -> bool:
    """Return whether it is a library's function that uses a global generator."""
    if is_global_generator(getattr(function, "__self__", None) if callable(function) else function):
        return True
    if not isinstance(name := getattr(function, "__name__", None) if callable(function) else None, str):
        return False
    in_torch = _TORCH_DRAW.fullmatch(name) and getattr(sys.modules.get("torch"), name, None) is function
    return bool(in_torch) or function is getattr(sys.modules.get("numpy.random"), "seed", None)


def names_a_draw(attributes: Collection[str]) -> bool:
    return not _DRAWING_METHODS.isdisjoint(attributes)


@by_type
def suggests_draws(kind: type) -> bool:
    """Return whether a class is named as augmentations are, which may draw for only some items."""
    return bool(_DRAWING_CLASS.search(kind.__name__))


def imports_generator(module: str, members: Sequence[str], attributes: Collection[str]) -> bool:
    """Return whether a function with this import in its body may draw. If so, the library is loaded, to be seeded."""
    top = module.partition(".")[0]
    if top == "torch":
        may_draw = any(map(_TORCH_DRAW.fullmatch, attributes))
    else:
        named = "random" in (*module.split("."), *members, *(attributes if top == "numpy" else ()))
        may_draw = top in ("random", "numpy") and named and not {"default_rng", "Random"}.intersection(attributes)
    if may_draw:
        with contextlib.suppress(ImportError):  # The function will meet the same error.
            importlib.import_module(top)
    return may_draw


def _states() -> list[Any]:
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    get_numpy, get_torch = getattr(numpy, "get_state", None), getattr(torch, "get_rng_state", None)
    return [random.getstate(), get_numpy and get_numpy(legacy=False), get_torch and get_torch()]


def _marks() -> list[int | None]:
    """Return a number for the state of each generator, or None for one that is not loaded."""
    python, numpy, torch = _states()
    if numpy is not None:
        words = [part.tobytes() if hasattr(part, "tobytes") else b"%d" % part for part in numpy["state"].values()]
        numpy = zlib.crc32(b"".join(words), numpy["has_gauss"])
    torch = None if torch is None else zlib.crc32(torch.numpy().data)
    return [hash((python[1], python[2] or 0.0)) & 0xFFFFFFFF, numpy, torch]


def present_seeds() -> list[int]:
    """Return what the script has seeded the generators with, in effect. They are left as they are."""
    if "numpy" in sys.modules:
        importlib.import_module("numpy.random")
    return [mark or 0 for mark in _marks()]


def move_on() -> None:
    """Draw once from each generator, so that the next run gets other numbers, as a second loop would."""
    random.random()
    if numpy := sys.modules.get("numpy.random"):
        numpy.random()
    if torch := sys.modules.get("torch"):
        torch.rand((), device="cpu")


class Keying:
    """Seeds the generators for each item of one job, and tells whether the function drew from them.

    "keyed" seeds them. "probed" also looks after each item, and "watched" only looks after the whole job.
    """

    def __init__(self, mode: Mode, seeds: Sequence[int], scope: str, *, on_gpu: bool) -> None:
        self.drew = mode == "keyed"
        self.reseed = {"keyed": self._reseed, "probed": self._probe, "watched": None}[mode]
        self.probing_seconds = 0.0  # Of CPU time, which the function will not take once it is known not to draw.
        self._mode, self._masks, self._scope, self._on_gpu = mode, seeds or (0, 0, 0), scope, on_gpu
        self._marks: Sequence[int | None] = ()

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        if "numpy" in sys.modules:
            importlib.import_module("numpy.random")
        with _turn if self.drew else contextlib.nullcontext(), _restored() if self.reseed else contextlib.nullcontext():
            self._marks = () if self.reseed else _marks()
            yield
            self._look()

    def _look(self) -> None:
        if self._marks and not self.drew:
            self.drew = any(then not in (None, now) for then, now in zip(self._marks, _marks(), strict=True))

    def _probe(self, item: str) -> None:
        started = time.thread_time()
        self._reseed(item)
        self.probing_seconds += time.thread_time() - started

    def _reseed(self, item: str) -> None:
        """Seed the generators for one item. Users' results rest on these seeds, so they never change."""
        self._look()
        digest = hashlib.blake2b(f"{self._scope}:{item}".encode(errors="backslashreplace"), digest_size=12).digest()
        number, masks = int.from_bytes(digest, "little"), self._masks
        random.seed(number ^ masks[0])
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed([number >> 64, number >> 32 & 0xFFFFFFFF, number & 0xFFFFFFFF, masks[1]])
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(word := number >> 33 ^ masks[2])
            if self._on_gpu:
                torch.cuda.manual_seed(word)
        if not self.drew:
            self._marks = _marks()


class GeneratorStates:
    """The states that the global generators have when it is made."""

    def __init__(self) -> None:
        self._python, self._numpy, self._torch = _states()

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
        if self._torch is not None:
            sys.modules["torch"].set_rng_state(self._torch)


@contextlib.contextmanager
def _restored() -> Iterator[None]:
    """Give the generators back as they were, so that the caller's own numbers do not depend on where a stage ran."""
    states = GeneratorStates()
    try:
        yield
    finally:
        states.restore()


def seed_afresh() -> None:
    """Seed a new worker's generators. A module that does so at its import would give all workers the same numbers."""
    for module in filter(None, map(sys.modules.get, ("random", "numpy.random"))):
        module.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
