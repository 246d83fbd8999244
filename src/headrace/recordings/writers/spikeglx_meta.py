"""The `.meta` of a `.cbin` archive: the raw file's own, with its sizes changed where only a part is kept."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.recordings.facts import INT16, Facts
from headrace.recordings.filling import Filled
from headrace.recordings.source import Concatenation, Relabelled, Source
from headrace.recordings.steps import Slicing

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain


def archived_meta(chain: "Chain") -> tuple[Path, bytes] | None:
    """Return the raw `.meta` and the archive's. Return None unless the chain holds SpikeGLX's own rows, unchanged."""
    facts, raw = chain.facts, [source for source in chain.walk() if not source.parts]
    if not all(map(_keeps_rows, chain.walk())) or facts.dtype != INT16:
        return None
    if (facts.channels, facts.sync_ids) != (raw[0].facts.channels, raw[0].facts.sync_ids):
        return None
    assert raw[0].spikeglx_meta
    content = raw[0].spikeglx_meta.read_bytes()
    size = facts.samples * (facts.channels + len(facts.sync_ids)) * INT16.itemsize
    if len(raw) == 1 and re.search(rb"(?m)^fileSizeBytes=%d\s*$" % size, content):
        return raw[0].spikeglx_meta, content
    return raw[0].spikeglx_meta, _resized(content, size, facts)


def _keeps_rows(source: Source) -> bool:
    if not source.parts:
        return source.spikeglx_meta is not None
    if (steps := getattr(source, "steps", None)) is not None:
        return all(isinstance(step, Slicing) for step in steps)
    return isinstance(source, (Concatenation, Filled, Relabelled))


def _resized(content: bytes, size: int, facts: Facts) -> bytes:
    fields: dict[str, object] = {"fileSizeBytes": size, "fileTimeSecs": facts.samples / facts.rate, "fileSHA1": 0}
    if facts.start_time is not None and b"firstSample=" in content:
        fields["firstSample"] = round(facts.start_time * facts.rate)
    for key, value in fields.items():
        line = f"{key}={value}".encode()
        content, found = re.subn(rb"(?m)^%b=[^\r\n]*" % key.encode(), line, content)
        content = content if found else content.rstrip() + b"\n" + line + b"\n"
    return content
