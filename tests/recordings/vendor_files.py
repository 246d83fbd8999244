"""Small files in vendors' formats, laid out byte by byte as their specifications say."""

import struct

import h5py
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


def rhs(path, rows, words):
    """RHS 3.0 with digital input 3, and no stimulation."""
    listed = [*((f"A-{n:03}", n, 0) for n in range(rows.shape[1])), ("DIGITAL-IN-03", 3, 5)]
    header = struct.pack("<Ihhfh8fh2f2h3f", 0xD69127AC, 3, 0, RATE, 0, *[1.0] * 8, 0, 1000, 1000, 0, 0, 1e-6, 0, 0)
    header += _text("") * 3 + struct.pack("<hh", 0, 14) + _text("Hardware") + struct.pack("<h", 1)
    header += _text("Port A") + _text("A") + struct.pack("<hhh", 1, len(listed), rows.shape[1])
    for name, order, kind in listed:
        header += _text(name) * 2 + struct.pack("<11h2f", order, order, kind, 1, order, *[0] * 6, 1e5, 0)
    for at in range(0, len(rows), INTAN_BLOCK):
        block = rows[at : at + INTAN_BLOCK].T
        header += np.arange(at, at + INTAN_BLOCK, dtype="<i4").tobytes() + block.tobytes() + bytes(block.nbytes)
        header += words[at : at + INTAN_BLOCK].astype("<u2").tobytes()
    path.write_bytes(header)
    return path


def tdt(block, volts):
    """A block with one store of floats, Wav1, whose samples lie in the .tev in pieces of 256."""
    block.mkdir(parents=True)
    stem, points, event = block / f"{block.parent.name}_{block.name}", 256, struct.Struct("<ii4sHHdqif")
    store = {"StoreName": "Wav1", "HeadName": "Wav1", "Enabled": 1, "CircType": 0, "NumChan": volts.shape[1]}
    store |= {"StrobeMode": 0, "TankEvType": 0x8101, "NumPoints": points, "DataFormat": 0, "SampleFreq": RATE}
    fields = "".join(f"NAME={name};TYPE=L;VALUE={value};\n" for name, value in store.items())
    index, data = bytes(event.size) + event.pack(10, 0x8801, b"\1", 0, 0, 1.7e9, 0, 0, 0), b""
    for at in range(0, len(volts), points):
        for channel, samples in enumerate(volts[at : at + points].T, 1):
            index += event.pack(10 + points, 0x8101, b"Wav1", channel, 0, 1.7e9 + at / RATE, len(data), 0, RATE)
            data += samples.astype("<f4").tobytes()
    index += event.pack(10, 0x8801, b"\2", 0, 0, 1.7e9 + len(volts) / RATE, 0, 0, 0)
    described = f"{fields}[STOREHDRITEM][USERNOTEDELIMITER]".encode()
    for suffix, content in {".Tbk": described, ".Tdx": b"", ".tev": data, ".tsq": index}.items():
        stem.with_suffix(suffix).write_bytes(content)
    return stem.with_suffix(".tev")


def spikegadgets(path, rows, ticks):
    """Each packet is a marker, a sample number and the samples."""
    channels = "".join(f'<SpikeChannel hwChan="{n}"/>' for n in range(rows.shape[1]))
    header = (
        '<?xml version="1.0"?>\n<Configuration><GlobalConfiguration/>'
        f'<HardwareConfiguration numChannels="{rows.shape[1]}" samplingRate="{RATE}"/>'
        f'<SpikeConfiguration chanPerChip="4"><SpikeNTrode id="1" spikeScalingToUv="0.195">{channels}</SpikeNTrode>'
        "</SpikeConfiguration></Configuration>\n"
    )
    packets = (struct.pack("<BI", 0x55, tick) + row.tobytes() for tick, row in zip(ticks, rows, strict=True))
    path.write_bytes(header.encode() + b"".join(packets))
    return path


def maxwell(path, recordings):
    """One well, at 6.3 µV per bit. `recordings` maps each name to its rows."""
    with h5py.File(path, "w") as file:
        file["version"] = [b"20190530"]
        for name, rows in recordings.items():
            group, wiring = file.create_group(f"wells/well000/{name}"), [("channel", "i4"), ("electrode", "i4")]
            group["settings/sampling"], group["settings/lsb"], group["groups/routed/raw"] = [2e4], [6.3e-6], rows.T
            group["settings/mapping"] = np.array([(n, 9 * n) for n in range(rows.shape[1])], wiring)
    return path


def bci2000(path, rows):
    """Version 1.1, with an offset of 100 bits and 0.5 µV per bit."""
    count = rows.shape[1]
    rest = (
        "[ State Vector Definition ]\r\nRunning 8 0 0 0\r\n[ Parameter Definition ]\r\n"
        "Source int SamplingRate= 256 128 1 4000 // Hz\r\n"
        "Storage string StorageTime= 2024-01-01T10:00:00 % % % // Start\r\n"
        f"Source floatlist SourceChGain= {count} {'0.5 ' * count}1 0 9 // muV\r\n"
        f"Source floatlist SourceChOffset= {count} {'100 ' * count}0 0 999 // Bits\r\n\r\n"
    )
    first = f"BCI2000V= 1.1 HeaderLen= %05d SourceCh= {count} StatevectorLen= 1 DataFormat= int16\r\n"
    header = first % (len(first % 0) + len(rest)) + rest
    path.write_bytes(header.encode() + b"".join(row.tobytes() + b"\1" for row in rows))
    return path
