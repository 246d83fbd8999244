"""Lists the names that a piece of code uses, from its bytecode."""

import dis
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from headrace.engine.code import instructions

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_KEEP_ORDER = frozenset({"array", "enumerate", "extend", "fromkeys", "iter", "join", "list", "map", "tuple", "zip"})
_MAKE_SETS = frozenset({"difference", "frozenset", "intersection", "set", "symmetric_difference", "union"})


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    chains: frozenset[tuple[str, ...]]  # Each dotted name, such as ("np", "random", "rand").
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # Each statement's module, level and names.
    rebound: frozenset[str]  # The globals and closure variables that it assigns.
    modified: frozenset[tuple[str, ...]]  # The dotted names whose attribute it assigns. () is any other expression.
    written: frozenset[str]  # The names into which it assigns an item or an attribute, at any depth.
    iterated: frozenset[str]  # The names whose order it goes by. A set that it makes itself is called "set".


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Return what the code and the functions nested in it refer to."""
    steps = [step for step in instructions(code) if step.opname != "EXTENDED_ARG"]
    names, attributes, rebound = set[str](), set[str](), set[str]()
    chains, modified, imports = set[tuple[str, ...]](), set[tuple[str, ...]](), []
    chain: tuple[str, ...] = ()
    for at, step in enumerate(steps):
        operation, name = step.opname, step.argval
        if operation in _ATTRIBUTE:
            attributes.add(name)
            chain = (*chain, name) if chain else ()
        elif operation in _GLOBAL or operation == "LOAD_DEREF" or "LOAD_FAST" in operation:
            chain = (name[-1] if isinstance(name, tuple) else name,)  # Python 3.13 loads two locals at once.
            names.update(chain if operation in _GLOBAL else ())
        elif operation != "COPY":  # `a.b += 1` copies `a` before it loads `b`.
            if operation in ("STORE_ATTR", "DELETE_ATTR"):
                modified.add(chain)
            elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                names.add(name)
                rebound.add(name)
            elif operation == "STORE_DEREF" and name in code.co_freevars:
                rebound.add(name)
            elif operation == "IMPORT_FROM":
                attributes.add(name)
            elif operation == "IMPORT_NAME":
                imports.append((name, steps[at - 2].argval, steps[at - 1].argval or ()))
            chain = ()
        elif steps[at + 1].opname in _ATTRIBUTE:
            modified.add(chain)
        chains.add(chain)
    if any(step.opname == "SWAP" and after.opname == "STORE_ATTR" for step, after in itertools.pairwise(steps)):
        modified.discard(())  # Those were augmented assignments, whose owners have been noted at their start.
    return Names(
        tuple(sorted(names)),
        frozenset(attributes),
        frozenset(chains - {()}),
        tuple(imports),
        frozenset(rebound),
        frozenset(modified),
        frozenset(_written(steps)),
        frozenset(_iterated(steps)),
    )


def _written(steps: Iterable[dis.Instruction]) -> Iterator[str]:
    named_at: dict[object, str] = {}  # By where an expression starts in the source.
    for step in steps:
        start = step.positions and step.positions[::2]
        if step.opname in (*_GLOBAL, "LOAD_DEREF"):
            named_at[start] = step.argval
        elif step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR") and start in named_at:
            yield named_at[start]


def _iterated(steps: Iterable[dis.Instruction]) -> Iterator[str]:
    """Yield the name of each value that is looped over, or is the last argument of a call that keeps its order."""
    named_at: dict[object, str] = {}  # By where an expression starts in the source, which is also where its call does.
    sets, value = {"set"}, None
    for step in steps:
        operation, start = step.opname, step.positions and step.positions[::2]
        callee = named_at.get(start) if operation in ("CALL", "CALL_KW") else None
        if value and (operation in ("GET_ITER", "UNPACK_SEQUENCE", "LIST_EXTEND") or callee in _KEEP_ORDER):
            yield "set" if value in sets else value
        if operation in (*_ATTRIBUTE, *_GLOBAL, "LOAD_DEREF") or "LOAD_FAST" in operation:
            value = named_at[start] = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
        elif operation in ("STORE_FAST", "STORE_DEREF") and value in sets:
            sets.add(step.argval)
        elif operation == "LOAD_CONST" and getattr(step.argval, "co_name", None) == "<setcomp>":
            named_at[start] = "set"
        elif operation not in ("PRECALL", "BINARY_OP", "SET_UPDATE"):
            value = "set" if callee in _MAKE_SETS or operation == "BUILD_SET" else None
