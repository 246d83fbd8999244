"""Tells whether an output is still up to date: by a stamp of its item, and a digest of the code that made it."""

import os
import stat
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import CodeIdentity, digest
from headrace.checkpoint.inputs import sample_of, tree_of
from headrace.engine.item_paths import paths_in
from headrace.engine.plan import Stage
from headrace.engine.reads import Reads
from headrace.engine.trace import Trace

_UNIDENTIFIED = "?"

# A label, and then for each file that the item names: its size and time, when its inode last changed, and a sample.
Stamp = list[Any]


def stamp_of(item: Any, place: int | None, known: Stamp | None = None, outputs: Collection[str] = ()) -> Stamp:
    """Return an item's stamp. A file is sampled only if `known` cannot vouch for it.

    `place` is its index, where results depend on that. Its own `outputs` are no part of it, though it may name them or
    be a folder that holds them.
    """
    earlier = iter(known[1:] if known else ())
    paths = [path for path in paths_in(item) if not outputs or os.path.abspath(path) not in outputs]
    files = [_file_stamp(path, next(earlier, None), outputs) for path in paths]
    label = _label(item, _label_in(known) if known else None)
    return [label if place is None else [label, place], *filter(None, files)]


def is_same(one: Stamp, other: Stamp) -> bool:
    """Return whether two stamps are of one item. An inode changes with a move or a copy, so the sample decides."""
    return one[0] == other[0] and [each[::2] for each in one[1:]] == [each[::2] for each in other[1:]]


def has_same_content(one: Stamp, other: Stamp) -> bool:
    """Return whether two items' files have the same sizes and samples, as after a copy that does not keep times."""

    def content(stamp: Stamp) -> list[tuple[str, Any]]:
        return [(str(each[0]).partition(" ")[0], each[2:]) for each in stamp[1:] if isinstance(each, list) and each]

    return content(one) == content(other)


def has_same_label(one: Stamp, other: Stamp) -> bool:
    return bool(_label_in(one) == _label_in(other))


def unidentified_in(stamp: Stamp) -> str | None:
    """Return the name of a value in the item that its stamp does not cover."""
    label = _label_in(stamp)
    return label.partition(" ")[2] if isinstance(label, str) and label.startswith(f"{_UNIDENTIFIED}{os.sep}") else None


def _label_in(stamp: Stamp) -> Any:
    label = stamp[0] if stamp else None
    return label[0] if isinstance(label, list) and label else label


def _label(item: Any, known: Any) -> str:
    if isinstance(item, os.PathLike):
        return os.path.basename(os.fsdecode(item))
    code = CodeIdentity(item)
    if code.unidentified:  # No file's name holds a separator.
        return f"{_UNIDENTIFIED}{os.sep}{code.digest} {code.unidentified[0]}"
    return code.former_digest if known == code.former_digest else code.digest


def _file_stamp(path: str, known: list[Any] | None, outputs: Collection[str]) -> list[Any] | None:
    """Return None where the file is not there. The stage that reads it will say why."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            real, ours = os.path.realpath(path), tuple(output + os.sep for output in outputs)
            tree = (entry for entry in tree_of(path) if not os.path.join(real, entry[0], "").startswith(ours))
            return [digest(sorted(tree)), 0, ""]
        facts = [f"{status.st_size} {status.st_mtime_ns}", status.st_ctime_ns ^ status.st_ino]
        if known and known[:2] == facts:
            return known
        return [*facts, sample_of(path, status.st_size) if stat.S_ISREG(status.st_mode) else ""]
    except (OSError, ValueError):
        return None


class ItemsCode(NamedTuple):
    """The identity of all the stages of a `write_each`, and of its `save`."""

    digest: str
    former_digest: str  # What an earlier Headrace gave the same code.
    functions: Sequence[CodeIdentity]  # Those that have no version.

    @property
    def reads(self) -> Reads:
        """The files, variables and packages that the code names."""
        return {key: seen for function in self.functions for key, seen in function.reads.items()}

    @property
    def patterns(self) -> list[str]:
        return [pattern for function in self.functions for pattern in function.patterns]

    @property
    def unidentified(self) -> str | None:
        return next((name for function in self.functions for name in function.unidentified), None)


def code_of(
    stages: Sequence[Stage], save: Callable[..., Any], version: str | None, seed: tuple[int, ...], trace: Trace
) -> ItemsCode:
    """Identify the stages and `save`, which `version` stands for."""
    functions: list[CodeIdentity] = []

    def identity(function: Any, version: str | None) -> tuple[Any, Any]:
        if version is not None:
            return (["version", version],) * 2
        functions.append(code := CodeIdentity(function))
        for name in code.without_source:
            trace.note(f"{name} has no source, so it is known by its bytecode, which an upgrade of Python changes.")
        return code.digest, code.former_digest

    of_stages, of_save = [identity(stage.function, stage.version) for stage in stages], identity(save, version)

    def whole(which: int) -> str:
        pairs = zip(stages, of_stages, strict=True)
        steps = [[stage.kind, both[which], stage.rng is not None and [*seed, stage.rng]] for stage, both in pairs]
        return digest([*steps, [of_save[which]]])

    return ItemsCode(whole(0), whole(1), functions)
