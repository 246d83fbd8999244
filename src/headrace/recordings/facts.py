"""Everything that is known of a recording, short of its samples."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headrace.errors import UsageError

INT16, UINT16, FLOAT32 = np.dtype("int16"), np.dtype("uint16"), np.dtype("float32")
_PROBE_FIELDS = {
    "ndim",
    "si_units",
    "contact_positions",
    "contact_plane_axes",
    "contact_shapes",
    "contact_shape_params",
}
_PER_CHANNEL = {"gains": "float64", "sample_shifts": "float64", "positions": "float64", "shanks": "int64"}


def sample_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        if dtype is not None and (kind := np.dtype(dtype)) in (INT16, UINT16, FLOAT32):
            return kind
    except (TypeError, ValueError):
        pass
    raise UsageError(f'dtype is {dtype!r}. Samples are "int16", "uint16" or "float32".')


@dataclass(frozen=True, eq=False)
class Facts:
    rate: float
    samples: int
    dtype: np.dtype[Any]
    channel_ids: tuple[str, ...]
    gains: NDArray[np.float64] | None = None
    sample_shifts: NDArray[np.float64] | None = None
    positions: NDArray[np.float64] | None = None
    shanks: NDArray[np.int64] | None = None
    probe: dict[str, Any] | None = None  # As probeinterface stores one, with a contact for each channel, in order.
    sync_ids: tuple[str, ...] = ()
    sync_dtype: np.dtype[Any] = INT16
    filtered: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.rate < np.inf or self.samples < 0 or not self.channel_ids:
            raise ValueError(f"it gives {self.channels} channels at {self.rate} Hz")
        for name, dtype in _PER_CHANNEL.items():
            if getattr(self, name) is not None:
                values = np.array(getattr(self, name), dtype)
                if values.shape[:1] != (self.channels,) or not np.isfinite(values).all():
                    raise ValueError(f"its {name} do not fit its {self.channels} channels")
                values.flags.writeable = False
                object.__setattr__(self, name, values)
        if self.probe is not None and not (isinstance(self.probe, dict) and self.probe.keys() >= _PROBE_FIELDS):
            raise ValueError("its probe is incomplete")

    @property
    def channels(self) -> int:
        return len(self.channel_ids)

    def select(self, indices: NDArray[np.int64]) -> "Facts":
        known = {name: values[indices] for name in _PER_CHANNEL if (values := getattr(self, name)) is not None}
        probe = None
        if self.probe:
            from probeinterface import Probe

            probe = probe_document(Probe.from_dict(self.probe).get_slice(indices))
        return replace(self, channel_ids=tuple(self.channel_ids[index] for index in indices), probe=probe, **known)

    def of_sync(self) -> "Facts":
        return Facts(self.rate, self.samples, self.sync_dtype, self.sync_ids)

    def to_json(self) -> dict[str, Any]:
        arrays = {name: None if (values := getattr(self, name)) is None else values.tolist() for name in _PER_CHANNEL}
        return {
            "rate": self.rate,
            "samples": self.samples,
            "channels": self.channels,
            "dtype": self.dtype.name,
            "filtered": self.filtered,
            "sync_ids": list(self.sync_ids),
            "sync_dtype": self.sync_dtype.name,
            "channel_ids": list(self.channel_ids),
            **arrays,
            "probe": self.probe,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Facts":
        return cls(
            float(fields["rate"]),
            int(fields["samples"]),
            sample_type(fields["dtype"]),
            tuple(map(str, fields["channel_ids"])),
            probe=fields["probe"],
            sync_ids=tuple(map(str, fields["sync_ids"])),
            sync_dtype=sample_type(fields["sync_dtype"]),
            filtered=bool(fields["filtered"]),
            **{name: fields[name] for name in _PER_CHANNEL},
        )


def numbered(channels: int) -> tuple[str, ...]:
    return tuple(map(str, range(channels)))


def probe_document(probe: Any) -> dict[str, Any]:
    """A probeinterface `Probe` as plain JSON types, wired to the channels in order."""
    probe.set_device_channel_indices(np.arange(probe.get_contact_count()))
    document: dict[str, Any] = json.loads(json.dumps(probe.to_dict(array_as_list=True), default=lambda x: x.tolist()))
    return document
