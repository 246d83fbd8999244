"""Small files in vendors' formats, laid out byte by byte as their specifications say."""

import struct

import numpy as np

from tests.recordings.made import RATE

INTAN_BLOCK = 128
NEURALYNX_RECORD = 512


def _text(text):
    return struct.pack("<I", 2 * len(text)) + text.encode("utf-16-le")


def intan_header(channels, inputs=()):
    """RHD 3.0, with one auxiliary channel and these digital inputs."""
    listed = [*((f"A-{n:03}", n, 0) for n in range(channels)), ("A-AUX1", 0, 1)]
    listed += [(f"DIGITAL-IN-{n:02}", n, 4) for n in inputs]
    header = struct.pack("<Ihhfh6fh2f", 0xC6912702, 3, 0, RATE, 0, *[1.0] * 6, 0, 1000, 1000) + _text("") * 3
    header += struct.pack("<hh", 0, 13) + _text("Hardware") + struct.pack("<h", 1)
    header += _text("Port A") + _text("A") + struct.pack("<hhh", 1, len(listed), channels)
    for name, order, kind in listed:
        header += _text(name) * 2 + struct.pack("<10h2f", order, order, kind, 1, order, *[0] * 5, 1e5, 0)
    return header


def intan(path, rows, ticks, words=None, inputs=()):
    """`rows` are offset binary, in whole blocks."""
    with path.open("wb") as file:
        file.write(intan_header(rows.shape[1], inputs))
        for block in (slice(at, at + INTAN_BLOCK) for at in range(0, len(rows), INTAN_BLOCK)):
            file.write(ticks[block].astype("<i4").tobytes() + rows[block].T.tobytes())
            file.write(np.full(INTAN_BLOCK // 4, 7, "<u2").tobytes())
            file.write(words[block].astype("<u2").tobytes() if inputs else b"")
    return path


def blackrock(path, blocks, names):
    """NSx 2.3. `blocks` maps each first timestamp to its rows. Electrodes have 0.25 µV per bit, and inputs ±5 V."""
    size, origin = 314 + 66 * len(names), (2024, 1, 1, 1, 0, 0, 0, 0)
    content = struct.pack("<8sBBI16s256sII8HI", b"NEURALCD", 2, 3, size, b"raw", b"", 1, RATE, *origin, len(names))
    for number, name in enumerate(names, 1):
        most, units = (5000, b"mV") if name.startswith("ainp") else (8191, b"uV")
        scales = (-32764, 32764, -most, most, units)
        content += struct.pack("<2sH16sBB4h16sIIHIIH", b"CC", number, name.encode(), 1, number, *scales, *[0] * 6)
    for first, rows in blocks.items():
        content += struct.pack("<BII", 1, first, len(rows)) + rows.tobytes()
    path.write_bytes(content)
    return path


def neuralynx(folder, rows, microseconds):
    """A file for each channel at 32 kHz and 0.5 µV per bit. `microseconds` is when each record starts."""
    kind = [
        ("time", "<u8"),
        ("channel", "<u4"),
        ("rate", "<u4"),
        ("valid", "<u4"),
        ("samples", "<i2", NEURALYNX_RECORD),
    ]
    for channel, samples in enumerate(rows.T):
        header = (
            "######## Neuralynx Data File Header\r\n-FileType NCS\r\n-FileVersion 3.4\r\n-RecordSize 1044\r\n"
            "-TimeCreated 2024/01/01 10:00:00\r\n-TimeClosed 2024/01/01 10:01:00\r\n"
            '-ApplicationName Cheetah "6.3.2"\r\n-AcquisitionSystem AcqSystem1 DigitalLynxSX\r\n'
            f"-SamplingFrequency 32000\r\n-ADMaxValue 32767\r\n-ADBitVolts 0.0000005\r\n"
            f"-AcqEntName CSC{channel + 1}\r\n"
            f"-NumADChannels 1\r\n-ADChannel {channel}\r\n-InputRange 16384\r\n-InputInverted False\r\n"
            "-DSPLowCutFilterEnabled True\r\n-DspLowCutFrequency 0.1\r\n-DspLowCutNumTaps 0\r\n"
            "-DspLowCutFilterType DCO\r\n-DSPHighCutFilterEnabled True\r\n-DspHighCutFrequency 9000\r\n"
            "-DspHighCutNumTaps 32\r\n-DspHighCutFilterType FIR\r\n-DspDelayCompensation Enabled\r\n"
        )
        records = np.zeros(len(microseconds), kind)
        records["time"], records["channel"], records["rate"] = microseconds, channel, 32000
        records["valid"], records["samples"] = NEURALYNX_RECORD, samples.reshape(-1, NEURALYNX_RECORD)
        (folder / f"CSC{channel + 1}.ncs").write_bytes(header.encode().ljust(16384, b"\0") + records.tobytes())
    return folder


def plexon(path, rows):
    """PLX 107, with ±5,000 mV over 16 bits and a gain of 1,000."""
    channels, block = rows.shape[1], 100
    counts, date = (40000, 0, 0, channels, 32, 8), (2024, 1, 1, 0, 0, 0)
    header = struct.pack("<4si128s14id", b"PLEX", 107, b"", *counts, *date, 0, 40000, len(rows))
    content = (header + struct.pack("<4B3H", 1, 1, 16, 16, 3000, 5000, 1000)).ljust(7504, b"\0")
    for channel in range(channels):
        content += struct.pack("<32s6i", b"WB%02d" % (channel + 1), channel, 40000, 1, 1, 1000, 0).ljust(296, b"\0")
    for at in range(0, len(rows), block):
        for channel, samples in enumerate(rows[at : at + block].T):
            content += struct.pack("<HHI4H", 5, 0, at, channel, 0, 1, len(samples)) + samples.tobytes()
    path.write_bytes(content)
    return path
