"""Finds the source of a function as it was loaded, in a form that comments, layout and Python's version leave alone."""

import ast
import copy
import functools
import linecache
import types
import warnings
from collections.abc import Iterator

from headrace.engine.code import is_standard
from headrace.system.bytecode import shape_of
from headrace.system.syntax import parse_safely

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def source_of(code: types.CodeType, *, portable: bool = True) -> str | None:
    """Return the normalised source of `code`, or None if its file is unreadable or no longer holds that code.

    Without `portable`, f-strings are spelled as this version of Python spells them.
    """
    if (node := _definition(code, code.co_filename)) is None:
        return None
    node = copy.deepcopy(node)
    if not isinstance(node, ast.Lambda):
        node.name, node.body = "_", node.body[ast.get_docstring(node) is not None :] or [ast.Pass()]
    return ast.unparse(_PortableStrings().visit(node) if portable else node)


@functools.lru_cache(maxsize=4096)  # What was found before an edit of the file still holds after it.
def _definition(code: types.CodeType, file: str) -> _Definition | None:
    if node := _find(code, "".join(linecache.getlines(file))):
        return node
    linecache.checkcache(file)  # The module may have been reloaded.
    return _find(code, "".join(linecache.getlines(file)))


def _find(code: types.CodeType, text: str) -> _Definition | None:
    try:
        tree = _parsed(text)
        # An import hook, such as pytest's, leaves names that no source could hold, and code that none compiles to.
        if is_standard(code.co_filename) or any(name.startswith("@") for name in code.co_names):
            return _node_of(code, tree)
        alike = [each for each in _compiled(text) if each.co_name == code.co_name and shape_of(each) == shape_of(code)]
    except (SyntaxError, ValueError):
        return None
    place = list(code.co_positions())
    alike.sort(key=lambda each: (list(each.co_positions()) != place, each.co_qualname != code.co_qualname))
    return _node_of(alike[0], tree) if alike else None


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> ast.Module:
    return parse_safely(lambda: ast.parse(text))


@functools.lru_cache(maxsize=4)
def _compiled(text: str) -> list[types.CodeType]:
    def within(code: types.CodeType) -> Iterator[types.CodeType]:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from within(constant)

    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # The import has given them.
        return list(within(compile(text, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)))


def _node_of(code: types.CodeType, tree: ast.Module) -> _Definition | None:
    places = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    candidates = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            body = node.body  # Several lambdas may share a line. Ours is the innermost that holds our instructions.
            first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
            candidates.append((sum(first <= place < last for place in places), first, node))
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) and node.name == code.co_name:
            if min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) == code.co_firstlineno:
                return node
    return max(candidates, key=lambda found: found[:2])[2] if candidates else None


class _PortableStrings(ast.NodeTransformer):
    """Spells as calls the f-strings that hold quotes, for which each Python picks other quotes."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        fields = [each.value for each in ast.walk(node) if isinstance(each, ast.FormattedValue)]
        texts = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
        has_quotes = any(mark in str(text) for text in [*texts, *map(ast.unparse, fields)] for mark in "'\"")
        return self._as_call(node) if has_quotes else node

    def _as_call(self, node: ast.expr | None) -> ast.expr:
        if isinstance(node, ast.JoinedStr):
            parts = [self._as_call(part) for part in node.values if getattr(part, "value", None) != ""]
            return ast.Call(ast.Name("<f-string>"), parts, [])
        if isinstance(node, ast.FormattedValue):
            parts = [self.visit(node.value), ast.Constant(node.conversion), self._as_call(node.format_spec)]
            return ast.Tuple(parts)
        return node or ast.Constant(None)
