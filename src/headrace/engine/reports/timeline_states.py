"""Divides the time of each stage's workers into states, bin by bin, from these tracks of worker-seconds:

    (stage, "workers")    that it had
    (stage, "inside")     in its function
    (stage, "moving")     for which its jobs were being handed to a worker and back
    "consumer"            for which the caller held results

The time that is left is spent waiting for whatever is busiest. If that comes earlier the stage is starved, and if
later it is blocked. Before its first job it is starved, unless nothing at all runs yet; after its last it is idle.
"""

from collections.abc import Sequence

from headrace.engine.reports.timeline import TimelineSnapshot

STATES = ("busy", "moving", "startup", "starved", "blocked", "idle")


def states(history: TimelineSnapshot, active: Sequence[tuple[float, float]]) -> list[dict[str, list[float]]]:
    """Each stage's seconds in each state and bin. `active` has when its first job began, and when its last ended."""
    stages, widths = range(len(active)), history.widths
    found = [{state: [0.0] * len(widths) for state in STATES} for _ in stages]
    tracks = [[history.track((stage, name)) for name in ("workers", "inside", "moving")] for stage in stages]
    consumer, causes = history.track("consumer"), ["starved" if stage else "blocked" for stage in stages]
    for at, (start, width) in enumerate(zip(history.edges, widths, strict=False)):
        # Jobs outlast a change to fewer workers.
        rooms = [max(workers[at], inside[at] + moving[at], 1e-12) for workers, inside, moving in tracks]
        loads = [(inside[at] + moving[at]) / room for (_, inside, moving), room in zip(tracks, rooms, strict=True)]
        loads.append(consumer[at] / width)
        for stage, (began, ended) in enumerate(active):
            (_, inside, moving), seconds, scale = tracks[stage], found[stage], width / rooms[stage]
            earlier, later = max(loads[:stage], default=0), max(loads[stage + 1 :])
            if earlier or later:
                causes[stage] = "starved" if earlier > later else "blocked"
            if start >= ended:
                state = "idle"
            elif start < began:
                state = "starved" if earlier > 0.1 else "startup"
            else:
                state = causes[stage]
            seconds["busy"][at], seconds["moving"][at] = inside[at] * scale, moving[at] * scale
            seconds[state][at] = width * (1 - loads[stage])
    return found
