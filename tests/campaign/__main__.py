"""Runs a campaign, or a slice of one. docs/testing.md describes them."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.campaign import disks, shim

SEEDS = {"faults": "0:500", "budgets": "0:200", "loops": "0:1000", "reruns": "0:1000"}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.campaign", description=__doc__)
    parser.add_argument("campaign", nargs="?", choices=[*SEEDS, "endurance", "scaling"], help="default: all in turn")
    parser.add_argument("seeds", nargs="*", help="each a number, or FIRST:STOP")
    parser.add_argument("--quick", action="store_true", help="endurance and scaling, as the tests run them")
    parser.add_argument("--verbose", action="store_true", help="describe the cases that pass too")
    given = parser.parse_intermixed_args()
    if "CAMPAIGN_CONTROL" in os.environ:
        return _run(given, Path(os.environ["CAMPAIGN_CONTROL"]).with_name("root"))
    if given.campaign == "endurance" and given.quick:
        # New threads inherit old threads' heaps by chance, and each heap keeps what was freed at its end. That levels
        # off in a minute, but in a run of seconds it looks like a leak. A single heap can be made to give it all back.
        os.environ["MALLOC_ARENA_MAX"] = "1"
    failed = False
    for campaign in [[]] if given.campaign else [[name] for name in (*SEEDS, "scaling", "endurance")]:
        with tempfile.TemporaryDirectory(prefix="campaign-") as folder:
            command = [sys.executable, "-m", "tests.campaign", *campaign, *sys.argv[1:]]
            failed |= bool(subprocess.call(command, env={**os.environ, **shim.build(Path(folder).resolve())}))
    return int(failed)


def _run(given, root):
    can_mount = disks.own_mounts()  # Before the imports start any thread.
    root.mkdir()
    if given.campaign == "endurance":
        from tests.campaign import endurance

        print(endurance.run(root, seconds=0 if given.quick else 1200, rounds=6, pause=0 if given.quick else 0.015))
        return 0
    if given.campaign == "scaling":
        from tests.campaign import scaling

        return scaling.run(root, timed=not given.quick)
    if given.campaign == "faults" and not can_mount:
        print("Without root there is no real small disk, so every full disk is injected.")
    kind = getattr(importlib.import_module(f"tests.campaign.{given.campaign}"), given.campaign.title())
    campaign = kind(root, can_mount=can_mount) if given.campaign == "faults" else kind(root)
    ranges = [list(map(int, text.split(":"))) for text in given.seeds or [SEEDS[given.campaign]]]
    seeds = [seed for each in ranges for seed in (range(*each) if len(each) > 1 else each)]
    failed = [seed for seed in seeds if not _passes(campaign, seed, given)]
    for name, count in sorted(campaign.tally.items()):
        print(f"{count:7,} {name}")
    print(f"{len(seeds) - len(failed)} of {len(seeds)} cases passed.", *(["Failed:", *failed] if failed else []))
    return int(bool(failed))


def _passes(campaign, seed, given):
    story = []
    try:
        campaign.case(seed, story.append)
    except Exception as error:
        story.append(error if isinstance(error, AssertionError) and str(error) else traceback.format_exc())
        print(f"Seed {seed} FAILED.", *story, sep="\n  ")
        print(f"To repeat it: python -m tests.campaign {given.campaign} {seed}\n", flush=True)
        return False
    if given.verbose:
        print(f"Seed {seed} passed.", *story, sep="\n  ", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
