"""Fitted statistics as a journal keeps them. What comes back goes to kernels that check nothing, so it is checked."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.recordings.spatial_steps import LABELS
from headrace.recordings.steps import Step
from headrace.storage.documents import COUNT, NUMBER, Misfit, Rule, Shape, checked, one_of

_LARGEST = float(np.finfo(np.float32).max)
_REAL = Rule("a number that float32 holds", lambda it: NUMBER.holds(it) and abs(it) <= _LARGEST)
_QUANTUM = Rule("a number above zero", lambda it: _REAL.holds(it) and it > 0)
_SHAPES: dict[str, dict[str, Shape]] = {
    "whitening": {
        "quantum": (_QUANTUM, None),
        "silent_channels": [str],
        "mean": [_REAL],
        "matrix": {"rows": COUNT, "float64": str},
    },
    "bad_channels": {"bad_channels": {str: one_of(*LABELS)}, "noise_limit_is_relative": bool},
}


def packed(fitted: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For the journal, which no person reads. As text, a matrix takes about as long to write as to fit."""

    def pack(matrix: Any) -> dict[str, Any]:
        return {"rows": len(matrix), "float64": base64.b64encode(np.asarray(matrix, "<f8").data).decode()}

    return [{name: pack(value) if name == "matrix" else value for name, value in found.items()} for found in fitted]


def recalled(stored: Any, steps: Sequence[Step]) -> list[dict[str, Any]]:
    """What `packed` was given for each of these steps. It raises `Misfit` for anything else."""
    if len(checked(stored, [dict], "value")) != len(steps):
        raise Misfit(f"it has statistics for {len(stored)} steps, and the job fits {len(steps)}")
    return [_found(found, step, f"value[{at}]") for at, (found, step) in enumerate(zip(stored, steps, strict=True))]


def _found(stored: dict[str, Any], step: Step, place: str) -> dict[str, Any]:
    assert step.fit
    assert step.fit.kind
    checked(stored, {"excerpts": [[COUNT]], **_SHAPES[step.fit.kind]}, place)
    found = {name: value for name, value in stored.items() if name != "step"}
    if any(found.get(name) != value for name, value in step.fit.settings.items()):
        raise Misfit(f"its {place} was not fitted with the settings of {step.text}")
    if step.fit.kind == "whitening":
        found["matrix"], named = _matrix(found, step.after.channels, place), found["silent_channels"]
    else:
        named = found["bad_channels"]
    if not set(named) <= set(step.after.channel_ids):
        raise Misfit(f"its {place} names a channel that the recording lacks")
    return found


def _matrix(found: dict[str, Any], channels: int, place: str) -> Any:
    try:
        matrix = np.frombuffer(base64.b64decode(found["matrix"]["float64"], validate=True), "<f8")
    except ValueError:
        raise Misfit(f"its {place}.matrix is not float64 in base64") from None
    if (found["matrix"]["rows"], matrix.size, len(found["mean"])) != (channels, channels**2, channels):
        raise Misfit(f"its {place} has a matrix or a mean that is not for {channels} channels")
    if not np.isfinite(matrix).all() or np.abs(matrix).max() > _LARGEST:
        raise Misfit(f"its {place}.matrix has a number that float32 does not hold")
    matrix = matrix.reshape(channels, channels)
    if found["quantum"] and np.abs(matrix - np.diag(matrix.diagonal())).max() >= 32767.5 * found["quantum"]:
        raise Misfit(f"its {place}.quantum is too small for its matrix")
    return matrix.tolist()
