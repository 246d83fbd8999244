"""The steps that know of the probe, or that fit statistics: their arguments, checked, and the facts after them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.engine.checksums import array_identity
from headrace.engine.options import one_of, positive_number, whole_number
from headrace.errors import UsageError, warn
from headrace.recordings import geometry, scaling, steps
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.probes.placement import place
from headrace.recordings.steps import Fit, Step
from headrace.units import count

LABELS = ("dead", "noise", "out")
_IBL_SIGMA = 20.0  # µm.
_NAMED = 8  # Channels, in a message.
_RAIL = 0.96  # Of an ADC's range. Amplifiers saturate a little short of it.


@dataclass(frozen=True, eq=False)
class MatrixStep(Step):
    """Its fit holds a "matrix" and a "mean"."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Interpolating(Step):
    """Its fit holds "bad_channels", or else "bad" and "weights"."""

    sigma: float = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Destriping(Step):
    first: Sequence[Step]  # What comes before the filter along the probe.


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalReferencing(Step):
    median: bool
    neighbours: Sequence[NDArray[np.int64]]  # For each channel.


@dataclass(frozen=True, eq=False, kw_only=True)
class Blanking(Step):
    level: float
    jump: float
    proportion: float
    silence: float  # The sample that it fades to.


def with_probe(metadata: Metadata, probe: Any, shanks: ArrayLike | None) -> list[Step]:
    """Return the step that places the channels, after one that drops any to which the probe gives no position."""
    kept, fields = place(probe, shanks, metadata)
    chosen = [] if kept is None else [steps.select(metadata, kept)]
    after = replace(chosen[0].after if chosen else metadata, **fields)
    parameters = [np.asarray(after.positions).tolist(), np.asarray(after.shanks).tolist()]
    return [*chosen, steps.Placing("with_probe(probe)", after, parameters)]


def whiten(metadata: Metadata, radius: float | None, scale: float, seed: int) -> Step:
    if radius is not None:
        radius = positive_number(radius, "radius")
        geometry.positions_for(metadata, "whiten(radius=...)")
    settings = {"seed": whole_number(seed, "seed"), "radius": radius, "scale": positive_number(scale, "scale")}
    text = steps.call_text("whiten", radius=(radius, None), scale=(scale, 1), seed=(seed, 0))
    return MatrixStep(text, _unitless(metadata, settings["scale"]), settings, fit=Fit("whitening", settings))


def mix(metadata: Metadata, matrix: ArrayLike, mean: ArrayLike | None, text: str) -> Step:
    """`(x - mean) @ matrix`, with numbers that were fitted elsewhere."""
    matrix = np.asarray(matrix, FLOAT32)
    mean = np.zeros(metadata.channels, FLOAT32) if mean is None else np.asarray(mean, FLOAT32).ravel()
    if (matrix.shape, mean.shape) != ((metadata.channels,) * 2, (metadata.channels,)):
        raise UsageError(f"{text} has a matrix of {matrix.shape}, which does not fit {metadata.channels} channels.")
    given = Fit(found={"matrix": matrix, "mean": mean})
    return MatrixStep(text, _unitless(metadata), [array_identity(matrix), mean.tolist()], fit=given)


def bad_channels(metadata: Metadata, bad: Any, seed: int) -> Fit:
    """To be detected, unless `bad` names them: as `select` takes channels, or as a mapping to their labels."""
    seed = whole_number(seed, "seed")
    if bad is None:
        return Fit("bad_channels", {"seed": seed})
    named = list(bad) if isinstance(bad, (Mapping, set, frozenset)) else bad
    indices = steps.channel_indices(metadata, named, "bad", may_be_empty=True)
    labels = list(bad.values()) if isinstance(bad, Mapping) else ["dead"] * len(indices)
    found = {
        metadata.channel_ids[index]: str(one_of(label, "A bad channel's label", LABELS))
        for index, label in sorted(zip(indices, labels, strict=True))
    }
    if len(found) == metadata.channels:
        raise UsageError("bad names every channel, which leaves none to draw on.")
    return Fit(found={"bad_channels": found})


def interpolate_bad_channels(metadata: Metadata, bad: Any, sigma: float | None, seed: int) -> Step:
    positions, fit = geometry.positions_for(metadata, "interpolate_bad_channels"), bad_channels(metadata, bad, seed)
    text = steps.call_text("interpolate_bad_channels", *_count(fit), sigma=(sigma, None), seed=(seed, 0))
    sigma = geometry.usual_pitch(positions) if sigma is None else positive_number(sigma, "sigma")
    steps.warn_of_digital_channels(metadata)
    conversion = scaling.about_zero(metadata)  # The weights allow for the gains.
    return _checked(Interpolating(text, metadata, [fit.settings, fit.found, sigma], fit, conversion, sigma=sigma))


def interpolate(metadata: Metadata, weights: ArrayLike, bad: ArrayLike) -> Step:
    """With `weights` that were chosen elsewhere: a row for each bad channel, with zeros at the bad channels."""
    bad = np.asarray(bad, np.int64)
    weights = np.asarray(weights, FLOAT32).reshape(bad.size, metadata.channels)
    text, given = f"interpolate_bad_channels({bad.size} channels)", Fit(found={"bad": bad, "weights": weights})
    return Interpolating(text, metadata, [bad.tolist(), weights.tolist()], fit=given)


def destripe(metadata: Metadata, bad: Any, highpass: float, seed: int) -> Step:
    geometry.positions_for(metadata, "destripe")
    if (fewest := min(map(len, geometry.along_shanks(metadata)))) < geometry.SHORTEST_LINE:
        raise UsageError(
            f"destripe filters along each shank, and needs {geometry.SHORTEST_LINE} channels on each, but one has "
            f"{fewest}. select() the other shanks, or use reference()."
        )
    fit, first = bad_channels(metadata, bad, seed), [steps.butterworth(metadata, "highpass", (highpass,), 3)]
    if metadata.sample_shifts is not None and metadata.sample_shifts.any():
        first.append(steps.phase_shift(first[0].after, None))
    after = first[-1].after
    first.append(Interpolating("", after, fit=fit, sigma=_IBL_SIGMA))
    text = steps.call_text("destripe", *_count(fit), highpass=(highpass, 300), seed=(seed, 0))
    return _checked(Destriping(text, after, [fit.settings, fit.found, float(highpass)], fit=fit, first=first))


def out_of_reach(step: Step) -> str | None:
    """A warning of the bad channels that have no good one near enough to draw on, once they are known."""
    repair = step.first[-1] if isinstance(step, Destriping) else step
    if not isinstance(repair, Interpolating) or not step.fit or not step.fit.found:
        return None
    ids, labels = step.after.channel_ids, step.fit.found["bad_channels"]
    bad = [index for index, name in enumerate(ids) if labels.get(name) in ("dead", "noise")]
    weights = geometry.interpolation_weights(step.after, bad, repair.sigma)
    if not (names := [ids[index] for index, row in zip(bad, weights, strict=True) if not row.any()]):
        return None
    return (
        f"{step.text} sets {count(len(names), 'channel')} to zero ({listed(names)}), with no good one within "
        f"{3.6 * repair.sigma:.3g} µm. A larger sigma= for interpolate_bad_channels reaches further."
    )


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)


def _checked(step: Step) -> Step:
    if message := out_of_reach(step):
        warn(message)
    return step


def local_reference(metadata: Metadata, operator: str, by: str | ArrayLike | None, radius: Any) -> Step:
    groups, positions = steps.groups_of(metadata, by), geometry.positions_for(metadata, "reference(radius=...)")
    radius = radius.tolist() if isinstance(radius, np.ndarray) else radius
    ring = tuple(radius) if isinstance(radius, (tuple, list)) else (0, radius)
    if len(ring) != 2:
        raise UsageError(f"radius is {radius!r}. Give a distance in µm, or two: (inner, outer).")
    inner, outer = 0 if ring[0] == 0 else positive_number(ring[0], "radius"), positive_number(ring[1], "radius")
    if inner >= outer:
        raise UsageError(f"radius needs inner below outer, and got {inner:g} and {outer:g} µm. Swap them.")
    neighbours = geometry.ring_neighbours(positions, groups, inner, outer)
    if lonely := [name for name, each in zip(metadata.channel_ids, neighbours, strict=True) if not each.size]:
        raise UsageError(
            f"Channel {lonely[0]} has no other more than {inner:g} µm away to refer to. Give a smaller inner radius, "
            "or leave the channel out with select()."
        )
    shown = f"({inner:g}, {outer:g})" if inner else f"{outer:g}"
    return reference_to(metadata, operator, neighbours, f"reference({operator!r}{steps.by_text(by)}, radius={shown})")


def reference_to(metadata: Metadata, operator: str, neighbours: Sequence[ArrayLike], text: str) -> Step:
    """A channel with no neighbours is left as it is."""
    one_of(operator, "The reference", ("median", "mean"))
    lists = [np.sort(np.asarray(each, np.int64)) for each in neighbours]
    parameters = [operator, [each.tolist() for each in lists]]
    after = steps.centred(metadata)
    conversion = scaling.in_microvolts(metadata)
    return LocalReferencing(text, after, parameters, None, conversion, median=operator == "median", neighbours=lists)


def blank_saturation(
    raw: Metadata, before: Sequence[Step], level: float | None, jump: float | None, proportion: float
) -> Step:
    metadata = before[-1].after if before else raw
    if any(isinstance(step, steps.Decimating) for step in before):
        raise UsageError("blank_saturation looks at the samples as they were recorded. Put it before decimate.")
    if proportion != 0 and not positive_number(proportion, "proportion") < 1:
        raise UsageError(f"proportion is {proportion!r}. Give a share of the channels, from 0 to below 1.")
    text = steps.call_text("blank_saturation", level=(level, None), jump=(jump, None), proportion=(proportion, 0.2))
    level = _RAIL * _adc_range(raw) if level is None else positive_number(level, "level")
    jump = None if jump is None else positive_number(jump, "jump")
    steps.warn_of_digital_channels(metadata)
    parameters = [level, jump, float(proportion)]
    # Where the offsets put silence elsewhere than the type does, it fades samples that have had their level taken out.
    silence = float(scaling.silence(replace(metadata, offsets=None))[0])
    conversion = (
        None if np.allclose(scaling.silence(metadata), silence, rtol=0, atol=0.01) else scaling.about_zero(metadata)
    )
    limits = {"level": level, "jump": jump or np.inf, "proportion": proportion}
    return Blanking(text, metadata, parameters, None, conversion, **limits, silence=0.0 if conversion else silence)


def _adc_range(raw: Metadata) -> float:
    """From zero to either end, in the units of the samples."""
    notes = (raw.probe or {}).get("annotations", {})
    if not raw.filtered and raw.gains is not None and notes.keys() >= {"adc_bit_depth", "adc_range_vpp"}:
        if raw.channel_ids[0].startswith("imec"):  # SpikeGLX stores the ADC's own numbers. Open Ephys scales them.
            return float(2 ** (notes["adc_bit_depth"] - 1))
        if gain := notes.get("ap_gain" if raw.rate > 10_000 else "lf_gain"):
            return float(notes["adc_range_vpp"] / 2 / gain * 1e6 / raw.gains.max())
    raise UsageError(
        "blank_saturation needs the level at which samples saturate, and this recording does not say it. "
        "Pass blank_saturation(level) (--blank-saturation-at LEVEL), in the units of the stored samples."
    )


def _unitless(metadata: Metadata, noise_size: float | None = None) -> Metadata:
    properties = {name: values for name, values in metadata.properties.items() if "physical_unit" not in name}
    return replace(steps.centred(metadata), dtype=FLOAT32, gains=None, noise_size=noise_size, properties=properties)


def _count(fit: Fit) -> list[str]:
    return [] if fit.found is None else [f"{len(fit.found['bad_channels'])} bad"]
