"""Renders a page in Chrome's trace format, which Perfetto opens. A group becomes a process, and a lane a thread."""

import gzip
import json
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.engine.causes.verdict import Verdict
from headrace.engine.pages.model import Lane, Page, TimeSpan, save, visible

FORMAT_VERSION = 1
_SUMMARY = 1  # The process that holds the verdicts and the counters.

Event = dict[str, Any]


def save_trace(page: Page, path: str | os.PathLike[str]) -> None:
    """Write the page's trace, compressed if the name ends in ".gz"."""
    save(path, compressed_trace(page) if os.fspath(path).endswith(".gz") else render_trace(page).encode())


def compressed_trace(page: Page) -> bytes:
    return gzip.compress(render_trace(page).encode(), compresslevel=5, mtime=0)


def render_trace(page: Page) -> str:
    events = [*_summary(page), *_lanes(page.lanes)]
    about = {"format": "headrace-trace", "version": FORMAT_VERSION}
    trace = {"traceEvents": events, "otherData": about}
    # Perfetto would show the escape of a letter beyond ASCII, not the letter.
    return json.dumps(trace, separators=(",", ":"), allow_nan=False, ensure_ascii=False)


def _summary(page: Page) -> Iterator[Event]:
    yield _name("process", _SUMMARY, _SUMMARY, page.title)
    yield _name("thread", _SUMMARY, _SUMMARY, "Verdict")
    yield _verdict(0, page.seconds, page.verdict)
    for phase in page.phases:  # They nest inside the verdict on the whole.
        yield _verdict(phase.start, min(phase.stop, page.seconds), phase.verdict)
    for series in page.series:
        name, key = visible(f"{series.plot}: {series.name}"), f"({series.unit})"
        points = [point for point in series.points if math.isfinite(point[1])]
        # A counter is drawn only as far as its last point.
        for time, value in [*points, (max(page.seconds, points[-1][0]), points[-1][1])] if points else ():
            yield {"ph": "C", "pid": _SUMMARY, "ts": _microseconds(time), "name": name, "args": {key: value}}


def _lanes(lanes: Sequence[Lane]) -> Iterator[Event]:
    groups = {group: pid for pid, group in enumerate(dict.fromkeys(lane.group for lane in lanes), _SUMMARY + 1)}
    for group, pid in groups.items():
        yield _name("process", pid, pid, group)
    # Perfetto takes a thread whose id is a process's for that process's main thread.
    for tid, lane in enumerate(lanes, _SUMMARY + 1 + len(groups)):
        yield _name("thread", groups[lane.group], tid, lane.name)
        free = 0
        for span in lane.spans:
            start, stop = max(free, _microseconds(span.start)), _microseconds(span.stop)
            if stop > start:  # It drops slices that overlap.
                yield _slice(groups[lane.group], tid, start, stop, span.state, _details(span))
                free = stop


def _details(span: TimeSpan) -> dict[str, Any]:
    shares = {visible(state): round(share, 3) for state, share in (span.mix or {}).items() if share > 0}
    return shares | ({"detail": visible(span.detail)} if span.detail else {})


def _verdict(start: float, stop: float, verdict: Verdict) -> Event:
    said = {name: visible(getattr(verdict, name) or "") for name in ("where", "evidence", "advice")}
    return _slice(_SUMMARY, _SUMMARY, _microseconds(start), _microseconds(stop), verdict.cause, said)


def _slice(pid: int, tid: int, start: int, stop: int, name: str, details: dict[str, Any]) -> Event:
    where = {"ph": "X", "pid": pid, "tid": tid, "ts": start, "dur": max(0, stop - start)}
    return where | {"name": visible(name), "args": details}


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_name", "args": {"name": visible(name)}}


def _microseconds(seconds: float) -> int:
    return max(0, round(seconds * 1e6))
