"""SpikeGLX: a `.bin` of interleaved int16, or its `.cbin`, described by a `.meta` of `key=value` lines."""

import contextlib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from headrace.errors import InputError
from headrace.recordings.metadata import INT16, MOST_CHANNELS, Metadata
from headrace.recordings.readers import cbin, outputs
from headrace.recordings.readers.candidate import Candidate, natural_order
from headrace.recordings.readers.companions import companion, plain_stem
from headrace.recordings.readers.neuropixels import AP_RATE
from headrace.recordings.readers.spikeglx_meta import Meta
from headrace.recordings.readers.spikeglx_probe import probe_stream
from headrace.recordings.source import Clock, FileSource, SampleTable, SignalSource

_STREAM = re.compile(r"\.(imec\d*\.(?:ap|lf)|nidq|obx\d*)(?:\.obx)?$")
_RECORDED = re.compile(r"_g[0-9]+_t[0-9]+\..*\.c?bin$")


def candidates(files: Sequence[Path]) -> list[Candidate]:
    """Return the recordings among a folder's files, with a note for each data file that has lost its `.meta`."""
    metas = sorted((file for file in files if file.suffix.lower() == ".meta"), key=natural_order)
    described, notes = Counter(map(plain_stem, metas)), defaultdict[str, list[str]](list)
    for file in files:
        if _RECORDED.search(file.name) and plain_stem(file) not in described and not outputs.find_output(file):
            notes[_stream(file)].append(f"{file.name} is left out, because it has no .meta. Restore that to read it.")
    found = [candidate(meta, None, notes.pop(_stream(meta), ())) for meta in metas]
    # The shanks that IBL splits off keep the probe's name, each in a folder of its own. They are not segments.
    return [
        each._replace(stream=f"{meta.parent.name}#{each.stream}")
        if described[plain_stem(meta)] > 1 and _is_one_shank(meta)
        else each
        for meta, each in zip(metas, found, strict=True)
        if not outputs.is_archive_of_another(each.data, files)
    ]


def _is_one_shank(meta: Path) -> bool:
    with contextlib.suppress(InputError, OSError):  # Opening it gives the message.
        return "snsSaveChanSubset_orig" in Meta(meta).fields
    return False


def candidate(meta: Path, data: Path | None = None, notes: Sequence[str] = ()) -> Candidate:
    if data is None:
        plain, packed = companion(meta, ".bin"), companion(meta, ".cbin")
        data = packed if packed.is_file() and not plain.is_file() else plain
    if output := outputs.find_output(data):  # It has taken the raw file's name, and its own sidecar says what it holds.
        return Candidate(_stream(meta), data, functools.partial(_open_output, meta, outputs.candidate(*output), notes))
    return Candidate(_stream(meta), data, functools.partial(_open, meta, data, notes))


def _stream(file: Path) -> str:
    return named[1] if (named := _STREAM.search(plain_stem(file))) else plain_stem(file)


def _open(path: Path, data: Path, noted: Sequence[str]) -> SignalSource:
    if not data.is_file():
        raise InputError(f"{path} describes {data.name}, which is not beside it. Keep the two together.")
    meta = Meta(path)
    (columns,) = meta.counts("nSavedChans", 1)
    if not 0 < columns <= MOST_CHANNELS:
        raise meta.damaged(f"nSavedChans is {columns}")
    noted = [*noted, *_remarks(meta, data.name)]
    if meta.fields.get("typeThis", "imec") == "imec":
        fields = probe_stream(meta, columns, data.name, noted)
    else:
        fields = _auxiliary_stream(meta, columns)
    named = _STREAM.search(PureWindowsPath(meta.fields.get("fileName", "")).stem) or _STREAM.search(plain_stem(path))
    names, prefix = fields.pop("names"), f"{named[1]}#" if named else ""
    if meta.is_derived and names and names[0].startswith("LF"):  # Its fileName is still the AP file's.
        prefix = prefix.replace(".ap#", ".lf#")
    ids = tuple(prefix + name for name in names)
    channels = len(fields["gains"])
    if len(ids) != columns or not channels:
        raise meta.damaged(
            f"nSavedChans is {columns}, and it lists {len(ids)} channels, {len(ids) - channels} for sync"
        )
    table = cbin.open_table(data) if data.suffix.lower() == ".cbin" else SampleTable(data, columns, INT16)
    if (table.columns, table.dtype) != (columns, INT16):
        raise InputError(
            f"{data} holds {table.columns} channels of {table.dtype}, and {path.name} says {columns} of int16. "
            "They are not a pair: copy both again, or move the .meta away to read the samples without it."
        )
    samples, notes = _count_samples(meta, table)
    if (first := _first_sample(meta)) is not None:
        fields["start_time"] = first / fields["rate"]
    metadata = Metadata(samples=samples, dtype=INT16, channel_ids=ids[:channels], sync_ids=ids[channels:], **fields)
    metadata_files = [path, companion(data, ".ch")] if table.compressed else [path]
    return FileSource(metadata, table, metadata_files, [*noted, *notes], clock=_clock(meta), spikeglx_meta=path)


def _remarks(meta: Meta, name: str) -> Iterator[str]:
    if meta.fields.get("imIsSvyRun") == "true":
        yield f"{name} is a survey, which moves from bank to bank. Its channels' positions hold for one bank at most."
    for key, value in meta.fields.items():
        if key.startswith("imErrFlags") and value.startswith("1"):
            yield f"The probe reported errors while {name} was recorded ({key:.60}={value:.60}). Check those stretches."


def _open_output(path: Path, output: Candidate, noted: Sequence[str]) -> SignalSource:
    """It keeps the raw file's place in the run, if it has as many samples."""
    meta, source = Meta(path), output.open()
    assert isinstance(source, FileSource)
    size, clock = 2 * source.metadata.samples * meta.counts("nSavedChans", 1)[0], _clock(meta)
    whole = meta.fields.get("fileSizeBytes") == str(size)
    return replace(source, notes=noted, clock=clock if whole else Clock(clock.run, None))


def _clock(meta: Meta) -> Clock:
    """Samples are counted from the start of the run, through all of its gates and triggers."""
    name = PureWindowsPath(meta.fields.get("fileName") or meta.path.name).name
    first = _first_sample(meta)
    return Clock(re.sub(r"_g[0-9]+_t([0-9]+|cat)\.", ".", name), None if first is None else round(first))


def _first_sample(meta: Meta) -> float | None:
    if not re.fullmatch("[0-9]{1,18}", first := meta.fields.get("firstSample", "")):
        return None
    # In an LF file that IBL has made, it still counts the AP file's samples.
    return int(first) / max(1, round(AP_RATE / meta.number("imSampRate"))) if meta.is_derived else int(first)


def _auxiliary_stream(meta: Meta, columns: int) -> dict[str, Any]:
    """A National Instruments card, or a OneBox's own inputs. Digital words count as channels, as in SpikeInterface."""
    if meta.text("typeThis") == "obx":
        device, (analogue, digital, sync) = "ob", meta.counts("snsXaDwSy", 3)
        kinds = [(analogue + digital, 1.0)]
    else:
        device, sync, (neural, muxed, analogue, digital) = "ni", 0, meta.counts("snsMnMaXaDw", 4)
        kinds = [(neural, meta.number("niMNGain", 1)), (muxed, meta.number("niMAGain", 1)), (analogue + digital, 1.0)]
    if sum(count for count, _ in kinds) + sync != columns:
        raise meta.damaged(f"its counts of each kind of channel do not add up to nSavedChans ({columns})")
    volts = meta.number(f"{device}AiRangeMax") / meta.number(f"{device}MaxInt", 32768)
    return {
        "rate": meta.number(f"{device}SampRate"),
        "names": re.findall(r"\(([^;()]++);", meta.text("snsChanMap")),
        "gains": np.concatenate([np.full(count, volts / gain * 1e6) for count, gain in kinds]),
    }


def _count_samples(meta: Meta, table: SampleTable) -> tuple[int, list[str]]:
    data, columns = table.path, table.columns
    size = 2 * columns * table.bounds[-1] if table.compressed else data.stat().st_size
    samples, extra = divmod(size, 2 * columns)
    if "fileSizeBytes" not in meta.fields:  # It is written when a recording is stopped.
        dropped = f", and the {extra} bytes of a last, partial one are not" if extra else ""
        return samples, [
            f"{data.name} was interrupted or is still being recorded. Its {samples:,} samples are read{dropped}."
        ]
    (expected,) = meta.counts("fileSizeBytes", 1)
    sizes = f"{data.name} holds {size:,} bytes, and its metadata says {expected:,}"
    if extra and size != expected:
        raise InputError(
            f"{sizes}: it is cut in the middle of a sample. Copy it again. To use its {samples:,} whole samples "
            f"instead, delete the fileSizeBytes line from {meta.path.name}."
        )
    if extra:
        raise meta.damaged(f"its {size:,} bytes are not a whole number of samples of nSavedChans ({columns})")
    if size != expected:  # An accident rarely cuts exactly between two samples, so this is usually an excerpt.
        return samples, [f"{sizes}. Its {samples:,} samples are read. If it was not cut on purpose, copy it again."]
    return samples, []
