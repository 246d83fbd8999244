"""`headrace doctor` says what this job may use, and how fast its transport and storage are."""

import argparse
import json
import os
from pathlib import Path

from headrace.errors import UsageError
from headrace.storage.urls import refuse_url

SUMMARY = "Say what CPUs, memory and GPUs this job really has, and how fast its transport and a folder's storage are."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="the folder to time (default: this one)")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each speed (default: 1); 0 measures none")


def run(given: argparse.Namespace) -> int:
    from headrace.diagnostics.doctor.report import check, describe

    if not 0 <= given.seconds <= 3600:
        raise UsageError(f"--seconds is {given.seconds}. Give a number from 0 to 3600.")
    refuse_url(given.folder, "doctor")
    found = check(Path(os.path.abspath(os.path.expanduser(given.folder))), given.seconds)
    print(json.dumps(found, indent=2) if given.json else describe(found))
    return 0
