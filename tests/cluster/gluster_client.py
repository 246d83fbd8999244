"""Stands for one machine: does each write that it is sent on a line of its input, and answers on a line."""

import functools
import json
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

import numpy as np

import headrace as hr
from headrace.checkpoint.output import Output
from tests.support import wait_until

ITEMS = 24


def meet(meeting, value=None):
    """Holds each machine at its first write until the other has reached its own."""
    if meeting:
        Path(meeting[0]).touch()
        wait_until(Path(meeting[1]).exists)
    return value


def foreign(path):
    """A step that stays with SpikeInterface. Its tasks are seconds, and so not whole pages."""
    from spikeinterface.core import BinaryRecordingExtractor

    class Negated(BinaryRecordingExtractor):
        def get_traces(self, **span):
            return -super().get_traces(**span)

    return Negated(path, 30000, np.int16, num_channels=5)


def save(value, path):
    path.write_text(str(value**2))


def write(kind, source, output, meeting=None, **options):
    options, real = {"progress": False, "cpus": 1, **options}, Output.write
    if kind == "copy":  # Out of the volume.
        return hr.recording(output).write(source, **options)
    if kind == "each":
        items = hr.items(range(ITEMS)).map(functools.partial(meet, meeting), version=1, executor="thread")
        return items.write_each(f"{output}/{{index}}/square.txt", save, **options)
    with patch.object(Output, "write", lambda *arguments: real(*meet(meeting, arguments))):
        if kind == "records":
            return hr.records(source).write(output, tasks=8, **options)
        return hr.recording(foreign(source) if kind == "foreign" else source).write(output, **options)


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            report = write(**json.loads(line))
            answer = {"done": report.done, "finished": report.finished, "notes": report.notes}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
