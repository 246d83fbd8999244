"""Writes a diagnosis as text for people, and as JSON for programs."""

import dataclasses
import shutil
import signal
import textwrap
from typing import Any

from headrace.diagnostics.diagnosis import SHORTEST_SECONDS, Diagnosis
from headrace.diagnostics.history import FOLDED, History
from headrace.diagnostics.interval import label
from headrace.diagnostics.launch import CommandRun
from headrace.engine.causes.verdict import Cause, Verdict
from headrace.engine.pages.saving import visible
from headrace.units import count, format_seconds, format_size

SCHEMA = "headrace.explain/1"
_FRAMES_SHOWN = 12


def outcome(run: CommandRun) -> str:
    if run.timed_out:
        return "ended by --for"
    if run.status >= 0:
        return f"exit code {run.status}"
    return f"ended by signal {-run.status} ({signal.strsignal(-run.status)})"


def facts(run: CommandRun, diagnosis: Diagnosis) -> dict[str, str]:
    history = run.history
    return {
        "Time": format_seconds(history.seconds),
        "CPUs": f"{diagnosis.whole.busy:.1f} of {count(history.cpus, 'CPU')} busy",
        "Processes": count(1 + diagnosis.whole.births, "process"),
        "Peak memory": format_size(_peak_memory(history)),
        "End": outcome(run),
    }


def notes(run: CommandRun) -> list[str]:
    processes = run.history.processes.values()
    if run.history.seconds < SHORTEST_SECONDS or any(process.probed for process in processes):
        return []
    if any(process.python for process in processes):
        return [
            "There are no stacks, so no line is named and fewer causes can be told apart. The probe needs Python 3.7 "
            "or later (but not 3.11.0, nor one without a GIL), started without -I, -E or -S, and with the PYTHONPATH "
            "that it was given."
        ]
    return ["No Python process was seen, so there are no stacks: this is from the kernel's figures alone."]


def last_stacks(history: History) -> list[dict[str, Any]]:
    """Of each thread that was there at the end, innermost frame first."""
    return [
        {
            "pid": history.processes[thread.process].pid,
            "process": history.processes[thread.process].name,
            "thread": thread.name,
            "stack": [label(frame) for frame in history.stacks[thread.stack or 0]],
        }
        for number, thread in history.threads.items()
        if number != FOLDED and (thread.stack or thread.first) and (thread.ended or 1e18) > history.seconds - 0.5
    ]


def stall_notes(history: History, diagnosis: Diagnosis) -> list[str]:
    if all(finding.verdict.cause != Cause.STALL for finding in diagnosis.findings):
        return []
    owners: dict[tuple[str, ...], list[str]] = {}
    for each in last_stacks(history):
        owners.setdefault(tuple(each["stack"]), []).append(f"{each['pid']} ({each['process']}) {each['thread']}")
    return [
        "\n    ".join(
            [
                f"Process {', '.join(map(_one_line, names))}:",
                *map(_one_line, stack[:_FRAMES_SHOWN] or ["no Python stack"]),
                *(["..."] if len(stack) > _FRAMES_SHOWN else []),
            ]
        )
        for stack, names in owners.items()
    ]


def to_json(run: CommandRun, diagnosis: Diagnosis) -> dict[str, Any]:
    history = run.history
    return {
        "schema": SCHEMA,
        "command": run.title,
        "exit_code": run.exit_code,
        "timed_out": run.timed_out,
        "seconds": round(history.seconds, 3),
        "cpus": history.cpus,
        "busy_cpus": round(diagnosis.whole.busy, 2),
        "processes": 1 + diagnosis.whole.births,
        "peak_memory": _peak_memory(history),
        "verdict": dataclasses.asdict(diagnosis.verdict),
        "findings": [dataclasses.asdict(v) | {"share": round(share or 0, 3)} for v, share in diagnosis.findings],
        "phases": [
            {"start": round(phase.start, 2), "stop": round(phase.stop, 2), "verdict": dataclasses.asdict(phase.verdict)}
            for phase in diagnosis.phases
        ],
        "stacks": last_stacks(history),
        "notes": notes(run),
    }


def to_text(run: CommandRun, diagnosis: Diagnosis) -> str:
    width = min(max(shutil.get_terminal_size().columns, 60), 120)

    def paragraph(text: str, indent: str = "  ") -> str:
        options = {"initial_indent": indent, "subsequent_indent": indent}
        return textwrap.fill(_one_line(text), width, break_long_words=False, break_on_hyphens=False, **options)  # type: ignore[arg-type]

    verdict = diagnosis.verdict
    lines = ["", _one_line(f"headrace explain: {run.title}: {', '.join(facts(run, diagnosis).values())}"), ""]
    lines += [f"Verdict: {_heading(verdict)}", paragraph(verdict.evidence), paragraph(verdict.advice)]
    if verdict.gains:
        lines.append(f"  Predicted speed-up: {verdict.speedup:.1f}x")
    if len(diagnosis.findings) > 1:
        lines += ["", "Also:"]
        for other, share in diagnosis.findings[1:4]:
            gain = f" Predicted speed-up: {other.speedup:.1f}x." if other.gains else ""
            lines.append(f"  {_heading(other)} ({share or 0:.0%} of the run)")
            lines.append(paragraph(f"{other.evidence} {other.advice}{gain}", "    "))
    if len(diagnosis.phases) > 1:
        lines += ["", "Phases:"]
        lines += [f"  {each.start:6.1f} to {each.stop:6.1f} s  {_heading(each.verdict)}" for each in diagnosis.phases]
    for note in [*stall_notes(run.history, diagnosis), *(paragraph(note, "") for note in notes(run))]:
        lines += ["", note]
    return "\n".join(lines)


def _heading(verdict: Verdict) -> str:
    return _one_line(f"{verdict.cause}, at {verdict.where}" if verdict.where else verdict.cause)


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def _peak_memory(history: History) -> int:
    return max((piece.memory for piece in history.slices), default=0)
