"""`headrace info`."""

import argparse
import json
from pathlib import Path
from typing import Any

from headrace.cli.arguments import add_input_arguments, add_record_arguments, input_options, record_options
from headrace.errors import HeadraceError, InputError
from headrace.units import count, format_seconds, format_size, printable

SUMMARY = "Describe records, a recording, or every stream and segment in a folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="INPUT", help="a data file, its metadata, its folder, or a pattern for records")
    add_input_arguments(parser)
    add_record_arguments(parser)


def run(given: argparse.Namespace) -> int:
    from headrace.storage.objects.paths import locate, pinned

    options, path = input_options(given), pinned(locate(given.path))
    choices = _choices(path, given.stream, given.segment)
    may_be_records = not choices and all(value is None for value in options.values())
    if (stated := record_options(given)) or (may_be_records and _holds_records(path)):
        from headrace.formats.discovery import find
        from headrace.formats.info import describe, in_words
        from headrace.tables.read_options import ReadOptions

        choice = {name: stated.pop(name, None) for name in ("split", "config", "format")}
        described = describe(path.name, find([path], **choice, options=ReadOptions.parse(**stated)))
        print(json.dumps(described, indent=2) if given.json else printable(in_words(described)))
        return 0
    if len(choices) <= 1:
        described = _describe(path, options)
        print(json.dumps(described, indent=2) if given.json else printable(_text(described)))
        return 0
    entries = []
    for choice in choices:
        try:
            entries.append(choice | _describe(path, options | choice))
        except InputError as error:  # One damaged stream must not hide the others.
            entries.append(choice | {"error": str(error)})
    text = "\n\n".join(map(_text, entries))
    print(json.dumps({"recordings": entries}, indent=2) if given.json else printable(text))
    return int(any("error" in entry for entry in entries))


def _holds_records(path: Path) -> bool:
    from headrace.formats.discovery import looks_like_records
    from headrace.recordings.readers.outputs import find_output

    return looks_like_records(path) and not (path.exists() and find_output(path))


def _choices(path: Path, stream: str | None, segment: int | None) -> list[dict[str, Any]]:
    from headrace.recordings.opening import find
    from headrace.recordings.readers.segments import by_stream, matching_streams

    try:
        streams = by_stream(find(path))
    except (HeadraceError, OSError):  # Opening it gives the message, or finds a way.
        return []
    return [
        {"stream": name, "segment": index}
        for name in matching_streams(list(streams), stream)
        for index in range(len(streams[name]))
        if segment in (None, index)
    ]


def _describe(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    from headrace.api.recording import recording
    from headrace.recordings.readers.outputs import find_output

    opened = recording(path, **options)
    described = {"name": opened._source.name, "seconds": opened.samples / opened.rate, **opened._metadata.to_json()}
    probe, described["gaps"] = described["probe"], opened._metadata.gaps
    described["probe"] = probe and probe.get("annotations", {}).get("model_name")
    if output := find_output(path):
        described |= output[1].provenance._asdict()
    return described


def _text(entry: dict[str, Any]) -> str:
    import numpy as np

    def spread(values: list[float]) -> str:
        return f"{min(values):.4g}" + (f" to {max(values):.4g}" if max(values) > min(values) else "")

    heading = f"stream {entry['stream']}, segment {entry['segment']}" if "stream" in entry else entry["name"]
    if "error" in entry:
        return f"{heading}\n  error: {entry['error']}"
    size = entry["samples"] * entry["channels"] * np.dtype(entry["dtype"]).itemsize
    shanks = entry["shanks"] and count(len(set(entry["shanks"])), "shank")
    rows = {
        "channels": f"{entry['channels']:,}"
        + (f", and {len(entry['sync_ids'])} for sync" if entry["sync_ids"] else ""),
        "samples": f"{entry['samples']:,} at {entry['rate']:.12g} Hz ({format_seconds(entry['seconds'])})",
        "type": f"{entry['dtype']} ({format_size(size)})",
        "gain": entry["gains"] and f"{spread(entry['gains'])} µV per bit",
        "probe": shanks and f"{entry['probe'] or 'unnamed'}, {shanks}",
        "ADC shifts": entry["sample_shifts"] and f"{spread(entry['sample_shifts'])} samples",
        "unused": entry.get("used") and count(entry["used"].count(False), "channel"),
        "starts at": entry.get("start_time") is not None and f"{entry['start_time']:.6f} s",
        "gaps": entry["gaps"] and f"{len(entry['gaps']):,}, the first at {entry['gaps'][0][0]:.6f} s",
        "made from": ", ".join(entry.get("inputs", ())),
        "steps": ", ".join(entry.get("steps", ())),
    }
    return "\n".join([heading, *(f"  {name:<11}{value}" for name, value in rows.items() if value)])
