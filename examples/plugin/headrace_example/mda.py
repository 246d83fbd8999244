"""A format of recordings: MountainSort's `.mda`, with the `params.json` and the `geom.csv` that lie beside it.

The file is a short header and then interleaved samples. With this module, `hr.recording("raw.mda")` takes every step
and output, and `headrace info` and `headrace preprocess` open the file or its folder.
"""

import functools
import json
import struct
from pathlib import Path

import numpy as np

import headrace as hr
from headrace.extend import Metadata, SignalFormat, SignalSource, StreamSegment, byte_source, register

TYPES = {-3: np.dtype("float32"), -4: np.dtype("int16"), -6: np.dtype("uint16")}
LONGEST_HEADER_BYTES = 28


@register
class MdaFormat(SignalFormat):
    """Finds the recording in a file. Headrace looks through folders itself, by the suffix."""

    suffixes = (".mda",)

    def find(self, path: Path) -> list[StreamSegment]:
        # A sorter's firings.mda has the same suffix, and holds float64.
        code = int.from_bytes(byte_source(path).read(0, 4), "little", signed=True)
        return [StreamSegment(path.stem, path, functools.partial(MdaSource, path))] if code in TYPES else []


class MdaSource(SignalSource):
    """The samples of one file. It holds nothing open, so threads can share it and it can be pickled."""

    def __init__(self, path: Path) -> None:
        self.file, params, geometry = byte_source(path), path.with_name("params.json"), path.with_name("geom.csv")
        if not params.exists():
            raise hr.InputError(
                f"{path} does not say its rate, and has no params.json beside it. Keep the two together."
            )
        header = self.file.read(0, LONGEST_HEADER_BYTES).ljust(LONGEST_HEADER_BYTES, b"\0")
        code, _, dimensions = struct.unpack_from("<3i", header)
        shape = "<2q" if dimensions < 0 else "<2i"  # A negative count says that the sizes have 64 bits.
        (channels, samples), dtype = struct.unpack_from(shape, header, 12), TYPES[code]
        self.offset, self.row_bytes = 12 + struct.calcsize(shape), channels * dtype.itemsize
        if abs(dimensions) != 2 or self.file.size != self.offset + samples * self.row_bytes:
            raise hr.InputError(f"{path} does not hold {samples:,} samples of {channels} channels. Copy it again.")

        # Headrace resumes a write only while these files are unchanged, and never writes over one of them.
        self.files = [each for each in (path, params, geometry) if each.exists()]
        self.metadata = Metadata(
            rate=float(json.loads(params.read_text())["samplerate"]),
            samples=samples,
            dtype=dtype,
            channel_ids=tuple(str(channel + 1) for channel in range(channels)),
            positions=np.loadtxt(geometry.read_text().splitlines(), delimiter=",", ndmin=2)
            if geometry.exists()
            else None,
        )

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        # The rows go straight into Headrace's buffer, so there is no scratch memory to declare.
        if self.file.read_into(out, self.offset + start * self.row_bytes) < out.nbytes:
            raise hr.InputError(f"{self.file} has become shorter since it was opened. Open it again.")

    def may_wait(self) -> bool:
        return self.file.may_wait(self.file.size // 2)
