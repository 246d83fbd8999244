"""`headrace status`."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.units import printable

SUMMARY = "Say whether an output is finished, being written, or waiting to be resumed."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="OUTPUT")


def run(given: argparse.Namespace) -> int:
    from headrace.engine.staging import SUFFIX
    from headrace.engine.status import unfinished_work
    from headrace.recordings.readers.outputs import find_output
    from headrace.recordings.sidecar import find_damage

    path = Path(os.path.realpath(os.path.expanduser(given.path)))
    path = path.with_suffix("") if path.suffix == SUFFIX else path
    status: dict[str, Any] = {"path": str(path)}
    if work := unfinished_work(path):
        owners = [{"host": owner.host, "pid": owner.pid} for owner in work.owners]
        status |= {
            "state": "running" if owners else "unfinished",
            "done": work.done,
            "tasks": work.tasks,
            "owners": owners,
        }
        who = ", ".join(f"process {owner.pid} on {owner.host}" for owner in work.owners)
        text = f"being written by {who}" if who else "not finished"
        text += f": {work.done:,} of {work.tasks:,} tasks are done." + (
            "" if who else " Its command resumes it, without --overwrite."
        )
        if path.exists():
            text += " What has that name now is from an earlier run."
    elif path.exists() and (output := find_output(path)):
        damage, sidecar = find_damage(*output), output[1]
        status |= {"state": "damaged" if damage else "finished", "damage": damage, **sidecar.provenance._asdict()}
        status["clipped"] = sidecar.stored.counts.get("clipped", 0)
        made = f"{', '.join(sidecar.provenance.steps) or 'a copy'} of {', '.join(sidecar.provenance.inputs)}"
        text = f"damaged: {damage}. Write it again with --overwrite." if damage else f"finished: {made}."
    else:
        problem = "is not an output of Headrace" if path.exists() else "does not exist, and no job has begun it"
        raise InputError(f"{path} {problem}.")
    print(json.dumps(status, indent=2) if given.json else printable(f"{path} is {text}"))
    return 0
