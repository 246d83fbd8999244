"""Gets a Neuropixels probe's geometry and ADC timing from probeinterface."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from headrace.recordings.facts import probe_document


def read_probe(read: Callable[[Path], Any], name: str, text: str) -> Any:
    """probeinterface reads only files, and only clean ones. So it gets a copy of the text that we have decoded."""
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        copy = Path(folder, name)
        copy.write_bytes(text.encode("ascii", errors="xmlcharrefreplace"))
        return read(copy)


def probe_facts(probe: Any) -> dict[str, Any]:
    """The fields of `Facts` that a probe with one contact for each channel gives."""
    shanks = np.zeros(probe.get_contact_count()) if probe.shank_ids is None else probe.shank_ids.astype(int)
    facts = {"positions": probe.contact_positions, "shanks": shanks, "probe": probe_document(probe)}
    notes, order = probe.annotations, probe.contact_annotations.get("adc_sample_order")
    if order is not None and notes.get("num_channels_per_adc") and notes.get("ap_sample_frequency_hz"):
        # Each ADC visits its channels in turn within one sample. Where there is an LF band, that takes turns too.
        turns = notes["num_channels_per_adc"] * (1 + notes["lf_sample_frequency_hz"] / notes["ap_sample_frequency_hz"])
        facts["sample_shifts"] = order / round(turns)
    return facts
