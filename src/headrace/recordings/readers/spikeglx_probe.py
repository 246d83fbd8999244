"""The channels of a probe's stream in SpikeGLX: which they are, where they lie, their gains and their delays.

The file's own `snsGeomMap` and `muxTbl` come first. Files from before 2023 lack them, and the catalogue then stands in.
"""

import functools
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.metadata import MOST_CHANNELS
from headrace.recordings.readers import neuropixels
from headrace.recordings.readers.neuropixels import Multiplexing, table_entries
from headrace.recordings.readers.spikeglx_meta import Meta
from headrace.storage.documents import Misfit

_PROBE_KEYS = ("imroTbl", "imProbeOpt", "imDatPrb_sn", "imProbeSN", "imDatPrb_port", "imDatPrb_slot")
_PHASE_3A_PART = "NP1010"  # It has the same layout.
_FIRST_PARTS = {"0": "NP1000", "21": "NP2000", "24": "NP2010"}  # By type, for files that give no part number.
_FIXED_GAINS = {8192.0: 80, 2048.0: 100}  # Of 2.0 probes, by their ADCs' largest value.
_OPTION_4_CHANNELS = 276
_NP1110_GROUPS, _NP1110_CHANNELS = 24, 384
_OLD_CATGT = re.compile(r"\s-(ap|lf)(hi|lo)pass=")  # Options that version 2.2 retired.


class _Saved(NamedTuple):
    """The hardware channel of each of a file's columns, short of the sync words."""

    channels: NDArray[np.int64]
    acquired: int  # How many channels the probe has.
    map_rows: NDArray[np.int64] | None = None  # Each column's entry in the maps, where they describe a larger file.


def probe_stream(meta: Meta, columns: int, name: str, notes: list[str]) -> dict[str, Any]:
    """Return the fields of `Metadata`, with the `names` of all columns in place of their ids."""
    try:
        return _probe_stream(meta, columns, name, notes)
    except Misfit as misfit:
        raise meta.damaged(str(misfit)) from None


def _probe_stream(meta: Meta, columns: int, name: str, notes: list[str]) -> dict[str, Any]:
    (ap, lf, sync), acquired = meta.counts("snsApLfSy", 3), meta.counts("acqApLfSy", 3)
    band, listed = "ap" if ap else "lf", meta.channels("snsSaveChanSubset", columns)
    if len(listed) < ap + lf or ap + lf + sync != columns or (ap and lf) or not ap + lf:
        raise Misfit(f"snsApLfSy ({ap},{lf},{sync}) and snsSaveChanSubset do not fit nSavedChans ({columns})")
    header, imro = _imro(meta)
    saved = _saved(meta, listed[: ap + lf], _NP1110_CHANNELS if _is_np1110(header, imro) else len(imro), acquired[0])
    part, rate = _part(meta), meta.number("imSampRate")
    known = neuropixels.catalogued(part)
    specs = known.annotations if known else {}
    has_lf = neuropixels.has_lf_band(known) if known else bool(acquired[0] and acquired[1])

    table = meta.fields.get("muxTbl") or specs.get("adc_sampling_table")
    multiplexing = Multiplexing.from_table(table, saved.acquired) if table else None
    fields = neuropixels.probe_metadata(_contacts(meta, part, imro, saved), saved.channels, multiplexing)
    if _delays_are_undone(meta):
        fields["sample_shifts"] = np.zeros(ap + lf)
    elif "catGTCmdline" in meta.fields and "catGTCmdline0" not in meta.fields:
        notes.append(
            f"The ADC shifts of {name} are unknown. CatGT's supercat does not record whether the runs that it joins "
            "had theirs undone. They had, unless the first pass had -no_tshift."
        )
    elif multiplexing:
        fields["sample_shifts"] = multiplexing.shifts(has_lf=has_lf, is_lf=band == "lf", rate=rate)[saved.channels]
    else:
        notes.append(f"The ADC shifts of {name} are unknown: it has no muxTbl, and no catalogue lists {part!r:.40}.")

    bits = specs.get("adc_bit_depth", 10 if has_lf else None)
    largest = meta.number("imMaxInt", bits and 2 ** (bits - 1))
    # A probe with no LF band has one gain, also for an LF file that was made from its AP file.
    amplification = _amplification(meta, header, imro, band if has_lf else "ap", largest)
    volts = meta.number("imAiRangeMax") / largest
    words = [index - acquired[0] - acquired[1] for index in listed[ap + lf :]]
    if len(words) != sync or not all(0 <= word < acquired[2] for word in words):
        words = list(range(sync))  # Only a probe with a sync word for each shank has any but the first.
    return fields | {
        "rate": rate,
        "names": [*(f"{band.upper()}{number}" for number in saved.channels), *(f"SY{number}" for number in words)],
        "gains": volts / np.broadcast_to(amplification, saved.acquired)[saved.channels] * 1e6,
        "used": _used(meta, saved),
    }


def _part(meta: Meta) -> str:
    if "imProbeOpt" in meta.fields:
        return _PHASE_3A_PART
    return meta.fields.get("imDatPrb_pn") or _FIRST_PARTS.get(meta.fields.get("imDatPrb_type", ""), "")


def _imro(meta: Meta) -> tuple[list[str], NDArray[np.int64]]:
    """Return the fields of the readout table's header, and its rows."""
    header, *entries = table_entries(meta.text("imroTbl")) or [""]
    fields, rows = [field.strip() for field in header.split(",")], [entry.split() for entry in entries]
    if len({*map(len, rows)}) == 1 and all(re.fullmatch("[0-9]{1,9}", each) for row in rows for each in row):
        imro = np.array(rows, np.int64)
        if imro.shape[1] >= 3 and (fields[-1] == str(len(imro)) or _is_np1110(fields, imro)):
            return fields, imro
    raise Misfit("its imroTbl is cut, or is not a table of numbers")


def _is_np1110(header: list[str], imro: NDArray[np.int64]) -> bool:
    """Whether the table has a row for each group of channels, and the gains in its header."""
    return len(header) == 6 and len(imro) == _NP1110_GROUPS


def _saved(meta: Meta, indices: list[int], count: int, acquired: int) -> _Saved:
    rows = None
    if "snsSaveChanSubset_orig" in meta.fields:  # It lists columns of the file that was split, which may be a subset.
        rows = np.array(meta.channels("snsSaveChanSubset_orig", count)[: len(indices)], np.int64)
        original = [*map(int, re.findall(r";([0-9]{1,5}):", meta.fields.get("snsChanMap", "")))]
        if len(original) <= len(rows) + 1:  # The map has been cut to this file, or is absent.
            original = list(range(count))
        if len(rows) != len(indices) or rows[-1] >= len(original):
            raise Misfit(f"its snsSaveChanSubset_orig does not name {len(indices)} of the probe's channels")
        indices = [original[row] for row in rows]
    elif count != acquired and not meta.is_derived:
        raise Misfit(f"its imroTbl has {count} channels, and acqApLfSy says {acquired}")
    channels = np.array(indices) % count  # LF channels are numbered after the AP channels.
    if len(np.unique(channels)) < len(channels):
        raise Misfit(f"its snsSaveChanSubset does not name {len(channels)} of the probe's {count} channels")
    return _Saved(channels, count, rows)


def _map(meta: Meta, key: str, saved: _Saved) -> NDArray[np.float64] | None:
    """Return each column's entry in `snsGeomMap` or `snsShankMap`: a shank, two coordinates, and whether it is used."""
    if not (entries := table_entries(meta.fields.get(key, ""))[1:]):
        return None
    if not all(re.fullmatch(r"[0-9]{1,4}(:-?[0-9]{1,9}(\.[0-9]+)?){2}:[01]", entry) for entry in entries):
        raise Misfit(f"its {key} is not a table of shanks, coordinates and flags")
    table = np.array([entry.split(":") for entry in entries], np.float64)
    if len(table) == len(saved.channels):
        return table
    if len(table) == saved.acquired:
        return table[saved.channels]
    if saved.map_rows is not None and saved.map_rows[-1] < len(table):
        return table[saved.map_rows]
    if key == "snsShankMap":  # Only its flags are wanted, and programs that cut a file often leave it as it was.
        return None
    raise Misfit(f"its {key} has {len(table)} entries for {len(saved.channels)} channels")


def _used(meta: Meta, saved: _Saved) -> NDArray[np.bool_]:
    used = np.ones(len(saved.channels), bool)
    for key in ("snsGeomMap", "snsShankMap"):
        if (table := _map(meta, key, saved)) is not None:
            used &= table[:, 3] != 0
    if meta.fields.get("imStdby"):  # These channels were switched off.
        used &= ~np.isin(saved.channels, meta.channels("imStdby", saved.acquired))
    return used


def _contacts(meta: Meta, part: str, imro: NDArray[np.int64], saved: _Saved) -> Any:
    """Return a probeinterface probe with a contact for each column."""
    listed, problem = None, f"it has no snsGeomMap, and probeinterface does not know the probe {part!r:.40}"
    is_option_4 = "imProbeOpt" in meta.fields and saved.acquired == _OPTION_4_CHANNELS
    if neuropixels.catalogued(part) and not is_option_4:
        lines = [f"imDatPrb_pn={part}", *(f"{key}={meta.fields[key]}" for key in _PROBE_KEYS if key in meta.fields)]
        try:
            listed = neuropixels.sliced(_read_by_catalogue("\n".join(lines)), saved.channels)
        except OSError:
            raise
        except Exception as error:  # It has no errors of its own, and fails wherever the text first surprises it.
            problem = f"its imroTbl does not fit the probe {part!r} ({type(error).__name__}: {error})"
    if (table := _map(meta, "snsGeomMap", saved)) is not None:
        pitch = table_entries(meta.fields["snsGeomMap"])[0].split(",")[2:3]
        if not pitch or not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", pitch[0].strip()):
            raise Misfit("its snsGeomMap does not say how far apart the shanks are")
        shanks = table[:, 0].astype(np.int64)
        positions = np.column_stack([table[:, 1] + shanks * float(pitch[0]), table[:, 2]])
        if listed:
            x, y = (positions - listed.contact_positions).T
            if np.allclose(x, x[0]) and np.allclose(y, 0):
                return listed
    elif is_option_4:  # Its banks are as long as it has channels, and its shank is three rows longer than the others'.
        electrodes = saved.channels + _OPTION_4_CHANNELS * imro[saved.channels, 1]
        positions = np.column_stack([np.take([27.0, 59, 11, 43], electrodes % 4), electrodes // 2 * 20])
        shanks = np.zeros_like(electrodes)
    elif listed:
        return listed
    else:
        raise Misfit(problem)
    probe = neuropixels.contacts_at(part, positions, shanks)
    probe.annotate(part_number=part, serial_number=meta.fields.get("imDatPrb_sn") or meta.fields.get("imProbeSN"))
    return probe


@functools.lru_cache(8)  # The files of one run share it, and it takes far more time and memory than the rest.
def _read_by_catalogue(text: str) -> Any:
    """Return a contact for each of the probe's channels. probeinterface reads only files, and only clean ones."""
    import probeinterface

    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        copy = Path(folder, "probe.meta")
        copy.write_bytes(f"{text}\nsnsSaveChanSubset=all\nnSavedChans={MOST_CHANNELS}".encode("ascii", "replace"))
        return probeinterface.read_spikeglx(copy)


def _amplification(meta: Meta, header: list[str], imro: NDArray[np.int64], band: str, largest: float) -> Any:
    """Return the amplifiers' gain, or that of each hardware channel where they may differ."""
    field = 3 + (band == "lf")
    if _is_np1110(header, imro):
        gains = np.array(int(header[field]) if re.fullmatch("[0-9]{1,9}", header[field]) else 0)
    elif imro.shape[1] == 6 or (imro.shape[1] == 5 and len(header) == 3):  # Version 1.0, and phase 3A.
        gains = imro[:, field]
    else:
        return meta.number(f"imChan0{band}Gain", _FIXED_GAINS.get(largest))
    if not gains.all():
        raise Misfit("its imroTbl holds a gain of zero")
    return gains


def _delays_are_undone(meta: Meta) -> bool:
    """Whether CatGT has undone the ADC delays, as it does unless it is told not to."""
    passes = [line for key, line in meta.fields.items() if re.fullmatch("catGTCmdline[0-9]+", key)]
    return any(" -tshift" in line or not (" -no_tshift" in line or _OLD_CATGT.search(line)) for line in passes)
