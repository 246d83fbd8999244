"""Names each item's output."""

import functools
import os
import re
import string
from collections.abc import Sequence
from typing import Any

from headrace.errors import UsageError
from headrace.filesets.listing import FileList, path_text
from headrace.storage.documents import is_path
from headrace.storage.urls import is_url, shown

_OF_PATHS = ("stem", "name", "parent")
_FIELDS = (*_OF_PATHS, "index", "piece")


class ItemKey(int):
    """An index, as a key that also carries to the worker what the output's name is made of."""

    file = parent = ""


class NameTemplate:
    """A template for the outputs' names. They are relative to `root`, the fixed folder at its start."""

    def __init__(self, template: Any, *, fans_out: bool) -> None:
        if not (text := path_text(template)):
            raise UsageError(f'The template is {template!r}. Give a path with fields, such as "out/{{stem}}.h5".')
        try:
            parts = list(string.Formatter().parse(text))
            self.fields = {field for _, field, _, _ in parts if field is not None}
            if unknown := self.fields.difference(_FIELDS):
                raise ValueError(f"there is no field {{{min(unknown)}}}")
            if not is_path(text) or any(re.search(r"\d{4}|{", spec or "") for _, _, spec, _ in parts):
                raise ValueError("it is no path of under 4,096 bytes, or a field's width is not a number below 1,000")
            example = text.format(stem="a", name="a", parent="a", index=0, piece=_TemplatePart((0,)))
            if not is_path(example) or max(map(len, os.fsencode(example).split(os.fsencode(os.sep)))) > 255:
                raise ValueError("it gives a name that no file can have, such as one of over 255 bytes")
        except (ValueError, KeyError, IndexError) as error:
            raise UsageError(
                f"The template {text:.300} cannot be used: {error}. The fields are "
                f"{', '.join(f'{{{field}}}' for field in _FIELDS)}. Double a brace that is part of the name."
            ) from None
        if fans_out != ("piece" in self.fields):
            raise UsageError(
                f"flat_map makes several outputs of one item, which {text} would give one name. Add {{piece}} to it."
                if fans_out
                else f"The template {text} has {{piece}}, but no flat_map makes pieces. Leave it out."
            )
        if is_url(text):
            raise UsageError(f"{shown(text)} is an address, and outputs can be made atomic only on mounted storage.")
        first = next((at for at, part in enumerate(parts) if part[1] is not None), len(parts))
        fixed = "".join(literal for literal, *_ in parts[: first + 1])
        head = fixed[: len(fixed) - len(os.path.basename(fixed))]
        self.text, self.root = text, os.path.realpath(head)
        self.rest = text[len(head) + head.count("{") + head.count("}") :].rstrip("/" + os.sep)
        self._beside_inputs = not head and self.rest.replace(os.sep, "/").startswith("{parent}/")
        if not self.rest:
            raise UsageError(f'The template {text} is only a folder. Name each output, as in "{text}{{stem}}.h5".')

    @property
    def needs_paths(self) -> bool:
        return not self.fields.isdisjoint(_OF_PATHS)

    def anchor(self, files: FileList) -> None:
        """Have a template that starts with `{parent}/` write beside the inputs."""
        if self._beside_inputs:
            self.root = os.path.realpath(files.folder or files.base)
            self.rest = self.rest[len("{parent}/") :] if files.folder else self.rest

    def name(self, item: ItemKey, piece: Sequence[int] | None = None) -> str:
        """Return an output's name.

        Without a piece, `{piece}` stays in it, and that is the item's key in the journal.
        """
        dot = item.file.rfind(".")
        stem = item.file[:dot] if 0 < dot < len(item.file) - 1 else item.file
        text = self.rest.format(
            stem=stem, name=item.file, parent=item.parent, index=int(item), piece=_TemplatePart(piece)
        )
        return os.path.normpath(f".{os.sep}{text}")


class _TemplatePart:
    def __init__(self, places: Sequence[int] | None) -> None:
        self._places = places

    def __format__(self, spec: str) -> str:
        return "{piece}" if self._places is None else "-".join(format(place, spec) for place in self._places)


class ItemKeys:
    """Makes the key of each index."""

    def __init__(self, files: FileList | None) -> None:
        self.files = files
        self._parent_of = functools.lru_cache(1024)(self._relative)

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemKeys, (self.files,)

    def __getitem__(self, index: int) -> ItemKey:
        item = ItemKey(index)
        if self.files is not None:
            folder, item.file = os.path.split(self.files.text(index).rstrip(os.sep))
            item.parent = self._parent_of(folder)
        return item

    def _relative(self, folder: str) -> str:
        assert self.files is not None
        relative = os.path.relpath(folder or os.curdir, self.files.base)
        return "" if relative == os.curdir else relative
