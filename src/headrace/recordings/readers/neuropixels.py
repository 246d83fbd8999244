"""What SpikeGLX and Open Ephys share: a Neuropixels probe's contacts, and when its ADCs convert each channel."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.metadata import probe_document
from headrace.storage.documents import Misfit

AP_RATE = 30000
_OPEN_EPHYS_EDGE_MICROMETRES = 8  # From a 2.0 shank's edge to its first column. SpikeGLX and the catalogue say 27.


class Multiplexing(NamedTuple):
    """The order in which a probe's ADCs visit its channels. Each array has an entry for each hardware channel."""

    adcs: NDArray[np.int64]
    turns: NDArray[np.int64]
    adc_count: int
    turn_count: int

    @classmethod
    def from_table(cls, table: str, channels: int) -> "Multiplexing":
        """Parse a `muxTbl`, which has a row for each turn and a column for each ADC."""
        rows = [row.split() for row in table_entries(table)[1:]]
        if len({*map(len, rows)}) != 1 or not all(re.fullmatch("[0-9]{1,5}", each) for row in rows for each in row):
            raise Misfit("its muxTbl is not a table of channels")
        grid = np.array(rows, np.int64)
        listed, first = np.unique(grid, return_index=True)  # An idle turn holds a number past the last channel.
        if not np.array_equal(listed[:channels], np.arange(channels)):
            raise Misfit(f"its muxTbl does not list each of the {channels} channels")
        turns, adcs = np.divmod(first[:channels], grid.shape[1])
        return cls(adcs, turns, grid.shape[1], len(grid))

    def shifts(self, *, has_lf: bool, is_lf: bool, rate: float) -> NDArray[np.float64]:
        """Return each channel's delay in samples of `rate`, as CatGT reckons it."""
        if has_lf and is_lf:
            return self.turns / self.turn_count
        # An LF band takes one more turn in each AP sample. A band that was decimated from AP keeps AP's delays.
        return self.turns / (self.turn_count + has_lf) / max(1, round(AP_RATE / rate))


def table_entries(table: str) -> list[str]:
    """Return what each pair of parentheses in one of SpikeGLX's tables holds. The first is the header."""
    return re.findall(r"\(([^()]*+)\)", table)


@functools.lru_cache(4)
def catalogued(part: str) -> Any:
    """Return every contact of a part in probeinterface's catalogue, or None. The caller must not change it."""
    from probeinterface.neuropixels_tools import build_neuropixels_probe

    try:
        return build_neuropixels_probe(part)
    except KeyError:
        return None


def has_lf_band(probe: Any) -> bool:
    return bool(probe.annotations.get("lf_sample_frequency_hz"))


def contacts_at(part: str, positions: NDArray[np.float64], shanks: NDArray[np.int64]) -> Any:
    """Return a probe with a contact at each of a file's positions.

    Files count x from the shank's edge, and the catalogue from its first column, as the result does. Where the
    catalogue has all these contacts, they come with its ids, shapes and outline.
    """
    from probeinterface import Probe

    if not np.isfinite(positions).all() or len(np.unique(positions, axis=0)) < len(positions):
        raise Misfit("it does not give each channel a position of its own")
    edge = 0.0
    if (whole := catalogued(part)) is not None:
        edge = -whole.probe_planar_contour[:, 0].min()
        labels = np.zeros(whole.get_contact_count()) if whole.shank_ids is None else whole.shank_ids.astype(int)
        known = {site: index for index, site in enumerate(_sites(whole.contact_positions, labels))}
        for origin in (edge, _OPEN_EPHYS_EDGE_MICROMETRES, positions[:, 0].min()):
            found = [known.get(site) for site in _sites(positions - [origin, 0], shanks)]
            if None not in found and len(set(found)) == len(found):
                return sliced(whole, np.array(found))
    probe = Probe(ndim=2, si_units="um", model_name=part, manufacturer="imec")
    labels = shanks if shanks.any() else None
    probe.set_contacts(positions - [edge, 0], shapes="square", shape_params={"width": 12}, shank_ids=labels)
    return probe


def sliced(probe: Any, contacts: NDArray[np.int64]) -> Any:
    """Return these contacts as a probe whose annotations are its own."""
    some = probe.get_slice(contacts)
    some.annotations = dict(some.annotations)
    return some


def _sites(positions: NDArray[np.float64], shanks: NDArray[Any]) -> list[tuple[float, ...]]:
    return list(map(tuple, np.column_stack([positions.round(2), shanks]).tolist()))


def probe_metadata(probe: Any, channels: NDArray[np.int64], multiplexing: Multiplexing | None) -> dict[str, Any]:
    """Return the positions, shanks and probe of `Metadata`, from a probe with a contact for each of these channels."""
    if multiplexing:
        probe.annotate(num_adcs=multiplexing.adc_count, num_channels_per_adc=multiplexing.turn_count)
        probe.annotate_contacts(adc_group=multiplexing.adcs[channels], adc_sample_order=multiplexing.turns[channels])
    shanks = np.zeros(len(channels)) if probe.shank_ids is None else probe.shank_ids.astype(int)
    return {"positions": probe.contact_positions, "shanks": shanks, "probe": probe_document(probe)}
