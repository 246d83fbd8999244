"""The `key=value` lines of a SpikeGLX `.meta` file."""

import math
import re
from pathlib import Path

from headrace.recordings.metadata import MOST_CHANNELS
from headrace.recordings.readers.candidate import DamagedMetadata
from headrace.storage.documents import Misfit, read_text


class Meta:
    """The fields of one file. A field that is missing or malformed raises `DamagedMetadata`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            lines = (line.partition("=") for line in re.split(r"[\r\n]+", read_text(path)))
        except Misfit as misfit:
            raise self.damaged(str(misfit)) from None
        self.fields = {key.strip().lstrip("~"): value.strip() for key, found, value in lines if found}

    @property
    def is_derived(self) -> bool:
        """Whether ibl-neuropixel made the file from another, whose tables and firstSample it then keeps."""
        return self.fields.get("original_meta") == "False" or "snsSaveChanSubset_orig" in self.fields

    def damaged(self, problem: str) -> DamagedMetadata:
        return DamagedMetadata(self.path, problem)

    def text(self, key: str) -> str:
        if not self.fields.get(key):
            raise self.damaged(f"it has no {key}")
        return self.fields[key]

    def number(self, key: str, default: float | None = None) -> float:
        if default and key not in self.fields:
            return default
        try:
            value = float(self.text(key))
        except ValueError:
            value = math.nan
        if not 1e-6 <= value <= 1e12:
            raise self.damaged(f"{key} is {self.fields[key][:40]!r}, which is not a number from 1e-6 to 1e12")
        return value

    def counts(self, key: str, how_many: int) -> list[int]:
        parts = [part.strip() for part in self.text(key).split(",")]
        if len(parts) != how_many or not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
            raise self.damaged(f"{key} is {self.fields[key][:40]!r}, which is not {how_many} whole numbers")
        return list(map(int, parts))

    def channels(self, key: str, total: int) -> list[int]:
        """Return the channels that a list such as `0:95,192` names, in order. `total` is how many "all" means."""
        text, indices = self.text(key), list[int]()
        if text.lower() in ("all", "*"):
            return list(range(total))
        for part in re.split("[,;]", text):
            if not (span := re.fullmatch(r"\s*([0-9]{1,5})(?:\s*:\s*([0-9]{1,5}))?\s*", part)):
                raise self.damaged(f"{key} holds {part[:40]!r}, which is not a channel or a range")
            indices += range(int(span[1]), int(span[2] or span[1]) + 1)
            if len(indices) > MOST_CHANNELS:
                raise self.damaged(f"{key} lists more than {MOST_CHANNELS:,} channels")
        return sorted(set(indices))
