"""The one way to read a small document, ours or another program's: within limits, and checked against its shape.

A shape is written like the value that it describes:

    str, bool, None, object    that type; `object` is anything
    COUNT, NUMBER, NAME        a `Rule`
    [shape]                    a list of those
    (shape, shape)             either
    {str: shape}               an object with any keys; a `Rule` in place of `str` limits them
    {"a": shape, "b?": shape}  an object with "a", and perhaps "b" and others
"""

import contextlib
import json
import os
import reprlib
import stat
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.units import format_size

LARGEST = 64_000_000  # Bytes of another program's metadata.
LARGEST_OURS = 1_000_000_000  # A whitening matrix of 4,096 channels takes 400 MB.
DEEPEST = 100

Shape = Any


class Misfit(ValueError):
    """What is wrong with a document, as a phrase. Whoever knows the way out makes an `InputError` of it."""


class Damaged(InputError):
    """The error for a document that cannot be used, with its problem and the way out."""

    def __init__(self, path: object, problem: object, way_out: str) -> None:
        super().__init__(path, str(problem), way_out)
        self.path, self.problem, self._way_out = path, str(problem), way_out

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.problem}. {self._way_out}"


@dataclass(frozen=True)
class Rule:
    """A condition on a value, with the words for it in an error."""

    words: str
    holds: Callable[[Any], object]


def is_path(text: Any) -> bool:
    """Return whether a value is text that the system accepts as a path."""
    with contextlib.suppress(UnicodeError):
        return isinstance(text, str) and b"\0" not in (raw := os.fsencode(text)) and 0 < len(raw) < 4096
    return False


def _is_name(text: Any) -> bool:
    return is_path(text) and text != os.pardir and Path(text).name == text and len(os.fsencode(text)) < 256


def whole(least: int, most: int) -> Rule:
    return Rule(f"a whole number from {least:,} to {most:,}", lambda it: type(it) is int and least <= it <= most)


def one_of(*choices: str) -> Rule:
    return Rule(" or ".join(map(json.dumps, choices)), lambda it: isinstance(it, str) and it in choices)


INTEGER = Rule("a whole number", lambda it: type(it) is int and abs(it) < 1 << 63)
COUNT = Rule("a whole number from 0", lambda it: type(it) is int and 0 <= it < 1 << 63)
NUMBER = Rule("a number", lambda it: type(it) in (int, float) and abs(it) <= sys.float_info.max)
PATH = Rule("a path", is_path)
NAME = Rule("the name of a file", _is_name)
_WORDS = {str: "text", bool: "true or false", None: "null", list: "a list", dict: "an object"}


def read_text(path: Path, largest: int = LARGEST) -> str:
    """Read a file as people's tools save it. Bytes that are not text, as from another code page, become U+FFFD."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # A pipe would be waited for, and a device has no end.
        raise Misfit("it is not an ordinary file")
    if status.st_size > largest:
        raise Misfit(f"it holds {format_size(status.st_size)}, and the most for such a file is {format_size(largest)}")
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content), errors="replace")


def parse_json(text: str | bytes, shape: Shape = object) -> Any:
    try:
        document = json.loads(text)
    except RecursionError:
        raise Misfit(f"it is nested more than {DEEPEST} deep") from None
    except ValueError as error:
        raise Misfit(f"it is not JSON ({error})") from None
    check_depth(document)
    return checked(document, shape)


def read_json(path: Path, shape: Shape = object, largest: int = LARGEST) -> Any:
    """Return a file's JSON, or None where the file is absent or is something else."""
    try:
        return parse_json(read_text(path, largest), shape)
    except (FileNotFoundError, NotADirectoryError, Misfit):
        return None


def check_depth(document: Any) -> None:
    level = [[document]]
    for _ in range(DEEPEST + 1):
        inside = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        if not (level := [value for value in inside if isinstance(value, (dict, list))]):  # type: ignore[misc]
            return
    raise Misfit(f"it is nested more than {DEEPEST} deep")


def checked(value: Any, shape: Shape, place: str = "") -> Any:
    """Return the value if it has that shape, and otherwise raise `Misfit`. `place` names it in its document."""
    for choice in shape if isinstance(shape, tuple) else (shape,):
        if isinstance(choice, list) and isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                checked(item, choice[0], f"{place}[{index}]")
        elif isinstance(choice, dict) and isinstance(value, Mapping):
            _check_fields(value, choice, place)
        elif not _is(value, choice):
            continue
        return value
    raise Misfit(f"{f'its {place}' if place else 'it'} is {reprlib.repr(value):.40}, which is not {_words(shape)}")


def _is(value: Any, shape: Shape) -> bool:
    if isinstance(shape, Rule):
        return bool(shape.holds(value))
    return isinstance(value, shape) if isinstance(shape, type) else value is None and shape is None


def _check_fields(fields: Mapping[str, Any], shape: dict[Any, Shape], place: str) -> None:
    within = f"{place}." if place else ""
    for key, inner in shape.items():
        if not isinstance(key, str):
            for name, value in fields.items():
                checked(value, inner, f"{within}{checked(name, key, f'key in {place}'):.40}")
        elif (name := key.removesuffix("?")) in fields:
            checked(fields[name], inner, within + name)
        elif name == key:
            raise Misfit(f"it lacks {within + name!r}")


def _words(shape: Shape) -> str:
    if isinstance(shape, tuple):
        return " or ".join(map(_words, shape))
    return shape.words if isinstance(shape, Rule) else _WORDS[type(shape) if type(shape) in (list, dict) else shape]


def encoded(fields: Mapping[str, Any]) -> bytes:
    """Return one line of JSON that ends in its own checksum, for what no person edits."""
    body = json.dumps(fields, separators=(",", ":")).encode()[:-1] + b"," * bool(fields)
    return b'%s"crc":"%08x"}' % (body, zlib.crc32(body))


def is_intact(line: bytes) -> bool:
    """Return whether a line from `encoded` passes its checksum."""
    line = line.rstrip()
    return line[-17:] == b'"crc":"%08x"}' % zlib.crc32(line[:-17])


def decoded(line: bytes, shape: Shape = dict) -> dict[str, Any]:
    """Return what `encoded` was given, or raise `Misfit`."""
    fields: dict[str, Any] = parse_json(line, dict)
    if fields.pop("crc", None) is None or not is_intact(line):
        raise Misfit("it fails its checksum")
    checked(fields, shape)
    return fields


@dataclass(frozen=True)
class Format:
    """A kind of document that Headrace stores. tests/compatibility has a fixture for each version of each."""

    name: str
    version: int
    shape: Shape = object
    way_out: str = "Restore it, or make it again."  # From damage.

    def stamped(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def opened(self, document: Any, where: object) -> dict[str, Any] | None:
        """Return a document's fields, or None unless it has this format. A later version or wrong shape is refused."""
        if not isinstance(document, Mapping) or document.get("format") != self.name:
            return None
        if isinstance(version := document.get("version"), int) and version > self.version:
            raise InputError(
                f"{where} is version {version} of the format {self.name}, and this Headrace reads up to "
                f"version {self.version}. Upgrade Headrace."
            )
        try:
            checked(document, {"version": whole(1, self.version)})
            return dict(checked(document, self.shape))
        except Misfit as misfit:
            raise Damaged(where, misfit, self.way_out) from None

    def read(self, path: Path) -> dict[str, Any] | None:
        """Return a file's fields, or None where the file is absent or is something else."""
        return self.opened(read_json(path, largest=LARGEST_OURS), path)

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        return encoded(self.stamped(fields))

    def recall(self, path: Path, line: bytes | None = None) -> dict[str, Any] | None:
        """Return what `encode` was given, from a file or a line of it, or None for damage, which only costs work."""
        try:
            line = read_text(path, LARGEST_OURS).encode() if line is None else line
            self.opened(parse_json(line), path)  # A later version may have another kind of checksum.
            return self.opened(decoded(line), path)
        except (FileNotFoundError, NotADirectoryError, Misfit, Damaged):
            return None
