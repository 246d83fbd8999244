"""Answers questions about a piece of code from its bytecode, such as which names it uses.

Instructions are private to each version of Python, so no other file reads them. Each function here has a test of its
own name in tests/system/test_bytecode.py. "The code" includes the functions and comprehensions that are nested in it.
"""

import bisect
import dis
import functools
import glob
import itertools
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_FIELD = re.compile(r"\{[^{}]*\}|%(\(\w*\))?[-+0-9.]*[sdif]")
WITH_SUFFIX = re.compile(r".*\.[A-Za-z]\w{0,11}")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
# A notebook compiles each statement alone, and then calls a module's function with other instructions.
_CALL_PLUMBING = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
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
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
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


def names_given_to(code: types.CodeType, *readers: str) -> Iterator[object]:
    """Yield the constant that each use of a name is first given, such as "A" in `environ.get("A")`, or else None."""
    steps = [step for step in _instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    steps = [step for step in steps if not (step.opname in _LOAD_ATTRIBUTE and step.argval == "get")]
    for step, following in itertools.pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", *_LOAD_ATTRIBUTE) and step.argval in readers:
            yield following.argval if following.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else None


def keys_looked_up(code: types.CodeType) -> Iterator[str]:
    """Yield the texts that a function looks up in any mapping, as in `values["A"]` or `values.get("A")`."""
    steps = list(_instructions(code))
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            if before.argval == "get" or after.opname == "BINARY_SUBSCR" or after.argrepr == "[]":
                yield step.argval


def packages_imported(code: types.CodeType) -> set[str]:
    """Return the top-level names of the modules that a function imports in its body."""
    return {step.argval.partition(".")[0] for step in _instructions(code) if step.opname == "IMPORT_NAME"} - {""}


def imports_in(code: types.CodeType) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """Yield the module, the level and the names of each import statement."""
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield step.argval, level.argval, names.argval or ()


def globals_loaded(code: types.CodeType) -> set[str]:
    """Return the globals and the built-ins that the code reads."""
    return {step.argval for step in _instructions(code) if step.opname in _GLOBAL}


def attributes_loaded(code: types.CodeType) -> set[str]:
    """Return the attributes that the code reads of any object, and the names that it imports from any module."""
    return {step.argval for step in _instructions(code) if step.opname in (*_LOAD_ATTRIBUTE, "IMPORT_FROM")}


def modules_used_whole(
    code: types.CodeType, scope: Mapping[str, object], counts: Callable[[types.ModuleType], bool]
) -> Iterator[types.ModuleType]:
    """Yield each module that `counts` and is used other than for one attribute, as in `getattr(steps, name)`."""
    value = None
    for step in _instructions(code):
        if step.opname in ("EXTENDED_ARG", "PUSH_NULL"):
            continue
        module = value if isinstance(value, types.ModuleType) and counts(value) else None
        if module and step.opname in _LOAD_ATTRIBUTE and step.argval != "__dict__":
            value = vars(module).get(step.argval)
            continue
        if module and step.opname != "STORE_ATTR":
            yield module
        value = scope.get(step.argval) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None


def texts_in(code: types.CodeType) -> Iterator[tuple[str, bool]]:
    """Yield each name and each string that the code spells out, with whether it is a string."""
    for step in _instructions(code):
        for value in step.argval if isinstance(step.argval, tuple) else [step.argval]:
            if isinstance(value, str):
                yield value, step.opname == "LOAD_CONST"


def path_templates_in(code: types.CodeType) -> Iterator[tuple[str | None, str]]:
    """Yield the paths that the code puts together by an f-string, `+`, `%` or `format`, with "*" for each field.

    One that starts with a field is given from its first "/", with the variable or the attribute in that field.
    """
    steps, holder, pieces = list(_instructions(code)), None, list[str]()
    for at, (step, following) in enumerate(itertools.pairwise(steps)):
        is_key_or_format = following.opname.startswith(("FORMAT", "BINARY_SUBSCR")) or following.argrepr == "[]"
        is_piece = step.opname == "LOAD_CONST" and isinstance(step.argval, str) and not is_key_or_format
        if (
            is_piece
            and (pieces or "/" in step.argval)
            and not re.search(r"[\s:]", text := _FIELD.sub("\0", step.argval))
        ):
            if not pieces:
                before = (each for each in reversed(steps[max(0, at - 2) : at]) if each.opname in _LOADS)
                holder, text = next((each.argval for each in before), None), text.removeprefix("\0")
            pieces.append(glob.escape(text).replace("\0", "*"))
        if pieces and (WITH_SUFFIX.fullmatch(pieces[-1]) or step.opname == "BUILD_STRING" or following.starts_line):
            is_open = not WITH_SUFFIX.fullmatch(pieces[-1]) and not is_piece
            yield holder, re.sub(r"\*+", "*", "*".join(pieces) + "*" * is_open)
            pieces = []


def operations_of(code: types.CodeType) -> list[tuple[str, object]]:
    """Return the name and the operand of each instruction. They differ from one version of Python to the next."""
    return [(step.opname, step.argval) for step in _instructions(code)]


def bytecode_of(code: types.CodeType) -> str:
    """Return a text that stands for `code` under this version of Python."""
    return repr([(name, _constant(operand)) for name, operand in operations_of(code)])


def shape_of(code: types.CodeType) -> list[object]:
    """Return what the code does, without where in its file it stands."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _CALL_PLUMBING]
    offsets = [step.offset for step in steps]
    shape: list[object] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if step.opcode in dis.hasjrel:
            operand: object = bisect.bisect_left(offsets, step.argval)
        elif isinstance(step.argval, types.CodeType):
            operand = shape_of(step.argval)
        else:
            operand = following.argval != "__firstlineno__" and repr(_constant(step.argval))
        shape.append((step.opname.replace("METHOD", "ATTR"), operand))
    return shape


def _constant(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value.co_name if isinstance(value, types.CodeType) else value


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of the code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
