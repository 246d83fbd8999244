"""Works out the values that a file of Python assigns, without running it.

Labs write probe files with ranges, loops and comprehensions, so `ast.literal_eval` is too little. This walks the syntax
tree instead. It knows only numbers, containers and the functions listed here, and does a bounded amount of work.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.storage.documents import Misfit
from headrace.system.syntax import parse_safely

_MOST_STEPS = 1_000_000  # A probe of 5,000 channels takes a fifth of them.
_LARGEST_NUMBER = 1e15
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: math.pow},
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items},
}


def _array(values: Any) -> Any:
    array = np.array(values, np.float64)
    return array.astype(np.int64) if (array == array.round()).all() else array


_BUILTINS = (abs, dict, enumerate, float, int, len, list, max, min, range, reversed, set, sorted, sum, tuple, zip)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _BUILTINS},
    **dict.fromkeys(("np.int32", "np.int64"), int),
    **dict.fromkeys(("np.float32", "np.float64"), float),
    "np.floor": math.floor,
    "np.arange": range,
    "np.array": _array,
    "xrange": range,
}
_METHODS = {
    list: ("append", "extend", "insert", "remove", "pop", "index", "reverse", "sort"),
    dict: ("update", "pop", "items", "keys", "values"),
    np.ndarray: ("tolist",),
}

Names = dict[str, Any]


@dataclass(frozen=True)
class _Unknown:
    """Stands for a value that cannot be worked out, which matters only if it is used."""

    problem: Misfit


def assigned_value(text: str, name: str, *, ignored_keys: Sequence[str] = ()) -> tuple[Any, Names]:
    """Return the value that `text` assigns to `name`, and all of its names. `ignored_keys` get None in any dict."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = parse_safely(lambda: ast.parse(text))
    except SyntaxError as error:
        raise Misfit(f"line {error.lineno or 1} is not Python ({error.msg})") from None
    except (ValueError, RecursionError, MemoryError):
        raise Misfit("it is not Python, or is nested too deeply") from None
    names, reader = Names(__name__=""), _Reader(ignored_keys)
    reader.follow(tree.body, names)
    if name not in names:
        raise Misfit(f"it does not set {name}")
    return reader.weighed(_known(names[name])), names


def _known(value: Any) -> Any:
    if isinstance(value, _Unknown):
        raise value.problem
    return value


class _NeedsRunning(Misfit):
    def __init__(self, node: ast.stmt | ast.expr) -> None:
        code = ast.unparse(node).partition("\n")[0]
        super().__init__(f"line {node.lineno} has `{code:.60}`, and a probe file is never run")


class _Reader:
    def __init__(self, ignored_keys: Sequence[str]) -> None:
        self._ignored_keys, self._steps = ignored_keys, 0

    def follow(self, statements: Sequence[ast.stmt], names: Names) -> None:
        for statement in statements:
            try:
                with np.errstate(all="raise"):
                    self._follow(statement, names)
            except Misfit:
                raise
            except (ArithmeticError, LookupError, TypeError, ValueError, RuntimeError) as error:
                raise Misfit(f"line {statement.lineno} fails ({type(error).__name__}: {error!s:.80})") from None

    def _follow(self, statement: ast.stmt, names: Names) -> None:
        self._spend(1)
        match statement:
            case ast.Assign([ast.Name(name)], value):
                try:
                    names[name] = self._value(value, names)
                except _NeedsRunning as problem:
                    names[name] = _Unknown(problem)
            case ast.Assign(targets, value):
                result = self._value(value, names)
                for target in targets:
                    self._bind(target, result, names)
            case ast.AugAssign(target, op, value):
                left, right = self._value(target, names), self._value(value, names)
                if isinstance(left, list) and isinstance(op, ast.Add):  # Other names for the list see it too.
                    left += self.weighed(right)
                else:
                    self._bind(target, self._apply(statement, op, left, right), names)
            case ast.For(target, items, body, []):
                for item in list(self._value(items, names)):
                    self._bind(target, item, names)
                    self.follow(body, names)
            case ast.If(test, body, otherwise):
                self.follow(body if self._value(test, names) else otherwise, names)
            case ast.FunctionDef(name):
                names[name] = _Unknown(_NeedsRunning(statement))
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Expr(ast.Call(ast.Name("print"))):
                pass
            case ast.Expr(value):
                self._value(value, names)
            case _:
                raise _NeedsRunning(statement)

    def _bind(self, target: ast.expr, value: Any, names: Names) -> None:
        match target:
            case ast.Name(name):
                names[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, value, strict=True):
                    self._bind(each, item, names)
            case ast.Subscript(container, key):
                self._value(container, names)[self.weighed(self._value(key, names))] = self.weighed(value)
            case _:
                raise _NeedsRunning(target)

    def _value(self, node: ast.expr | None, names: Names) -> Any:
        self._spend(1)
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if name in names:
                return _known(names[name])
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                kind = {ast.List: list, ast.Tuple: tuple, ast.Set: set}[type(node)]
                return kind(self.weighed(self._values(items, names)))
            case ast.Dict(keys, values):
                return dict(
                    pair for key, value in zip(keys, values, strict=True) for pair in self._pairs(key, value, names)
                )
            case ast.ListComp(item, loops) | ast.GeneratorExp(item, loops):
                return [self._value(item, inner) for inner in self._scopes(loops, dict(names))]
            case ast.DictComp(key, value, loops):
                return dict(
                    pair for inner in self._scopes(loops, dict(names)) for pair in self._pairs(key, value, inner)
                )
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._apply(node, op, self._value(left, names), self._value(right, names))
            case ast.UnaryOp(op, operand):
                return self._apply(node, op, self._value(operand, names))
            case ast.BoolOp(op, operands):
                for operand in operands:
                    if bool(result := self._value(operand, names)) == isinstance(op, ast.Or):
                        break
                return result
            case ast.IfExp(test, chosen, otherwise):
                return self._value(chosen if self._value(test, names) else otherwise, names)
            case ast.Subscript(container, key):
                return self.weighed(self._value(container, names)[self.weighed(self._value(key, names))], deep=False)
            case ast.Slice(lower, upper, step):
                return slice(*(self._value(each, names) for each in (lower, upper, step)))
            case ast.Call():
                return self._call(node, names)
        raise _NeedsRunning(node)

    def _values(self, nodes: Sequence[ast.expr], names: Names) -> list[Any]:
        values = []
        for node in nodes:
            values += (
                list(self._value(node.value, names)) if isinstance(node, ast.Starred) else [self._value(node, names)]
            )
        return values

    def _pairs(self, key: ast.expr | None, value: ast.expr, names: Names) -> list[tuple[Any, Any]]:
        if key is None:
            return list(dict(self.weighed(self._value(value, names))).items())
        known = self.weighed(self._value(key, names))
        return [(known, None if known in self._ignored_keys else self._value(value, names))]

    def _scopes(self, loops: Sequence[ast.comprehension], names: Names) -> Iterator[Names]:
        if not loops:
            yield names
            return
        for item in list(self._value(loops[0].iter, names)):
            self._spend(1)
            self._bind(loops[0].target, item, names)
            if all(self._value(test, names) for test in loops[0].ifs):
                yield from self._scopes(loops[1:], names)

    def _apply(self, node: ast.stmt | ast.expr, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in _OPERATORS or (isinstance(op, ast.Mod) and isinstance(operands[0], (str, bytes))):
            raise _NeedsRunning(node)
        sizes = [len(it) if hasattr(it, "__len__") else None for it in self.weighed(operands)]
        if any(isinstance(each, np.ndarray) for each in operands):
            self._spend(math.prod(np.broadcast_shapes(*map(np.shape, operands))))
        elif isinstance(op, ast.Mult) and sizes.count(None) == 1:  # It repeats a list.
            self._spend(
                max(0, math.prod(it if size is None else size for it, size in zip(operands, sizes, strict=True)))
            )
        return self.weighed(_OPERATORS[type(op)](*operands), deep=False)

    def _call(self, call: ast.Call, names: Names) -> Any:
        name, function = ast.unparse(call.func).replace("numpy.", "np."), None
        if name not in names:
            function = _FUNCTIONS.get(name)
        if function is None and isinstance(call.func, ast.Attribute) and not name.startswith("np."):
            owner = self._value(call.func.value, names)
            function = getattr(owner, call.func.attr) if call.func.attr in _METHODS.get(type(owner), ()) else None
        if function is None:
            raise _NeedsRunning(call)
        arguments = self._values(call.args, names)
        keys = (None if each.arg is None else ast.Constant(each.arg) for each in call.keywords)
        named = dict(
            pair for key, each in zip(keys, call.keywords, strict=True) for pair in self._pairs(key, each.value, names)
        )
        if function is not len:
            self.weighed([arguments, named])
        if isinstance(result := function(*arguments, **named), range):
            self._spend(len(result))
        if name == "np.arange":
            return np.array(result)
        # A range is a list, as in Python 2, in which many such files are written.
        return (
            list(result)
            if isinstance(result, (range, Iterator)) or name.endswith(("items", "keys", "values"))
            else result
        )

    def weighed(self, value: Any, *, deep: bool = True) -> Any:
        """Return a value, after counting all that it holds as work. Lists that share lists can hold a great deal."""
        pending = [value]
        while pending:
            each = pending.pop()
            if isinstance(each, (int, float)) and abs(each) > _LARGEST_NUMBER:
                raise Misfit(f"it holds a number above {_LARGEST_NUMBER:g}")
            if isinstance(each, (list, tuple, set, dict, str, bytes, np.ndarray)):
                self._spend(each.size if isinstance(each, np.ndarray) else len(each) if deep else 1)
            if deep and isinstance(each, (list, tuple, set, dict)):
                pending += [*each, *each.values()] if isinstance(each, dict) else each
        return value

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise Misfit(f"working out its values takes more than {_MOST_STEPS:,} steps")
