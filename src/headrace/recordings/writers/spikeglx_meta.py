"""The `.meta` of a `.cbin` archive: the raw file's own, with its sizes changed where only a part is kept."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.recordings.gap_filling import Filled
from headrace.recordings.metadata import INT16, Metadata
from headrace.recordings.readers.files import spikeglx_meta_of
from headrace.recordings.source import Concatenation, Relabelled, SignalNode
from headrace.recordings.steps.selection import Slice

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain


def archived_meta(chain: "Chain") -> tuple[Path, bytes] | None:
    """Return the raw `.meta` and the archive's. Return None unless the chain holds SpikeGLX's own rows, unchanged."""
    metadata, raw = chain.metadata, [source for source in chain.walk() if not source.parts]
    if not all(map(_keeps_rows, chain.walk())) or metadata.dtype != INT16:
        return None
    if (metadata.channels, metadata.sync_ids) != (raw[0].metadata.channels, raw[0].metadata.sync_ids):
        return None
    path = spikeglx_meta_of(raw[0])
    assert path
    content = path.read_bytes()
    size = metadata.samples * (metadata.channels + len(metadata.sync_ids)) * INT16.itemsize
    if len(raw) == 1 and re.search(rb"(?m)^fileSizeBytes=%d\s*$" % size, content):
        return path, content
    return path, _resized(content, size, metadata)


def _keeps_rows(source: SignalNode) -> bool:
    if not source.parts:
        return spikeglx_meta_of(source) is not None
    if (steps := getattr(source, "steps", None)) is not None:
        return all(isinstance(step, Slice) for step in steps)
    return isinstance(source, (Concatenation, Filled, Relabelled))


def _resized(content: bytes, size: int, metadata: Metadata) -> bytes:
    fields: dict[str, object] = {"fileSizeBytes": size, "fileTimeSecs": metadata.samples / metadata.rate, "fileSHA1": 0}
    if metadata.start_time is not None and b"firstSample=" in content:
        fields["firstSample"] = round(metadata.start_time * metadata.rate)
    for key, value in fields.items():
        line = f"{key}={value}".encode()
        content, found = re.subn(rb"(?m)^%b=[^\r\n]*" % key.encode(), line, content)
        content = content if found else content.rstrip() + b"\n" + line + b"\n"
    return content
