"""One case: functions are built from random parts, with state and without, and run under the default settings.

They must give what a plain loop gives, and leave the source as it was.
"""

import contextlib
import copy
import importlib
import json
import os
import random
import shutil
import sys
import types
import warnings
from collections import Counter
from pathlib import Path

import headrace as hr
from tests.campaign.forks import in_fork
from tests.campaign.parts import LOADS, PARTS, RESULTS, STATEFUL, STATELESS

_TOP = """\
import collections, functools, hashlib, io, itertools, json, logging, queue, random, re, sqlite3, threading, time, types
from pathlib import Path
import numpy as np
BLOCK = bytes(600_000)
def pause(): time.sleep(0.00005)
"""
_ENDINGS = {
    "filter": "return sum(map(ord, repr(values))) % 4",
    "flat_map": "return ({'n': n, 'log': item['log'] + values + [i]} for i in range(n % 3))",
    "collate": "return [[each['n'], *each['log']] for each in batch] + values",
    "save": "path.write_text(json.dumps(item['log'] + values))",
}
_ARGUMENTS = {"collate": "batch", "save": "item, path"}


class Loops:
    def __init__(self, root):
        self._folder, self.tally = root / "loop", Counter()
        (root / "numbers.txt").write_text("".join(f"{number:04}\n" for number in range(9999)))
        for module in ("headrace.api.pipeline", "headrace.filesets.job", "numpy.random"):  # Or else each fork would.
            importlib.import_module(module)

    def case(self, seed, say):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        script = _RandomScript(random.Random(seed))
        say(str(script))
        with contextlib.chdir(self._folder):
            for name, way in ("loop", script.in_a_loop), ("default", script.by_default):
                ending = in_fork(lambda: Path(f"{name}.json").write_text(json.dumps(way())))  # noqa: B023
                assert ending.returned, str(ending)
            expected, (given, places) = (json.loads(Path(f"{name}.json").read_text()) for name in ("loop", "default"))
        say(f"Its stages ended in: {', '.join(places)}.")
        wrong = [at for at, pair in enumerate(zip(given, expected, strict=False)) if pair[0] != pair[1]]
        assert not wrong, f"{len(wrong)} differ. Result {wrong[0]} is {given[wrong[0]]}, not {expected[wrong[0]]}."
        assert len(given) == len(expected), f"It gave {len(given)} results, not {len(expected)}."
        self.tally.update([*(f"stages ended in: {place}" for place in places), f"cases of {script.output}"])


class _RandomScript:
    def __init__(self, draw):
        self.output = draw.choice(["a loader"] * 6 + ["batches"] * 2 + ["write_each"])
        self._in_module, self._cpus = draw.random() < 0.5, draw.choice([1, 2, 2, 4, 4])
        self._epochs = 1 if self.output == "write_each" else draw.choice([1, 1, 2])
        self._length = draw.randint(30, 60) if self.output == "write_each" else draw.randint(80, 240)
        self._kinds = draw.choices(["map", "map", "filter", "flat_map"], k=draw.randint(1, 2))
        if self.output == "write_each":
            self._kinds = [kind.replace("flat_map", "map") for kind in self._kinds]
        self._kinds += {"batches": ["collate"], "write_each": ["save"]}.get(self.output, [])
        self._source, self._edits, self._story, self._used = _TOP, "", [], []
        for number, kind in enumerate(self._kinds):
            self._add_function(f"f{number}", kind, draw)

    def __str__(self):
        where = "its own module" if self._in_module else "the script"
        return f"{self._epochs} x {self._length} items to {self.output}, on {self._cpus} CPUs, from {where}. " + (
            " ".join(self._story)
        )

    def _add_function(self, name, kind, draw):
        chosen = draw.sample(list(STATELESS), draw.choice([0, 1, 1, 2]))
        chosen += draw.sample(list(STATEFUL), draw.random() < 0.4)
        parts = [(each, f"{name}_{number}", draw.randrange(self._length)) for number, each in enumerate(chosen)]
        (load,) = draw.choices(list(LOADS), [15, 60, 23, 2])
        result = draw.choice(list(RESULTS))
        lines = ["item = batch[0]"] * (kind == "collate") + ["n, values = item['n'], []", LOADS[load]]
        for part, variable, _ in parts:
            self._source += PARTS[part].setup.replace("X", variable) + "\n"
            self._edits += PARTS[part].script.replace("X", variable) + "\n"
        # A loop takes an item through both stages before the next. Pieces and batches leave that order open.
        if self._used and kind in ("map", "filter", "save") and "flat_map" not in self._kinds and draw.random() < 0.2:
            parts.append(draw.choice(self._used))
        self._used += parts
        for part, variable, late in parts:
            lines += [PARTS[part].body.replace("X", variable).replace("LATE", str(late)), "values.append(v)"]
        setup, ending = (each.replace("X", f"{name}_result") for each in RESULTS[result])
        body = "\n    ".join([*lines, _ENDINGS.get(kind, ending)])
        self._source += f"{setup}\ndef {name}({_ARGUMENTS.get(kind, 'item')}):\n    {body}\n"
        story = [f"{part} ({variable})" for part, variable, _ in parts] + [f"returning {result}"] * (kind == "map")
        self._story.append(f"{kind} ({load}): {', '.join(story)}.")

    def _load(self):
        """Return the functions, as a script has them after it has imported or defined them and made its changes."""
        if self._in_module:
            Path("mine.py").write_text(self._source)
            sys.path.insert(0, os.getcwd())
            module = importlib.import_module("mine")
        else:
            module = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(compile(self._source, "script.py", "exec"), vars(module))
        exec(self._edits, {"m": module, "__name__": "__main__"})
        return [getattr(module, f"f{number}") for number in range(len(self._kinds))]

    def _items(self):
        return [{"n": number, "log": []} for number in range(self._length)]

    def in_a_loop(self):
        functions, results = self._load(), []
        for _ in range(self._epochs):
            values = iter(self._items())
            for kind, function in zip(self._kinds, functions, strict=True):
                values = _looped(kind, function, values)
            results += values
        return results

    def by_default(self):
        warnings.filterwarnings("ignore", "cpus=")
        functions, pipeline = self._load(), hr.items(items := self._items())
        for kind, function in zip(self._kinds, functions, strict=True):
            if kind == "collate":
                pipeline = pipeline.batch(8, collate=function)
            elif kind != "save":
                pipeline = getattr(pipeline, kind)(function)
        if self.output == "write_each":
            report = pipeline.write_each("out/{index}", functions[-1], cpus=self._cpus, progress=False)
            paths = sorted(Path("out").glob("[0-9]*"), key=lambda path: int(path.name))
            results = [json.loads(path.read_text()) for path in paths]
        else:
            with pipeline.loader(cpus=self._cpus) as loader:
                results, report = [value for _ in range(self._epochs) for value in loader], loader.report()
        assert items == self._items(), "The source has changed."
        return results, [stage.executor for stage in report.stages if stage.name[0] == "f" or stage.name == "collate"]


def _looped(kind, function, values):
    """Yield what a plain loop gives. Each result is copied at once, as if the loop had used it there and then."""
    if kind == "collate":
        values = list(values)
        values = [values[start : start + 8] for start in range(0, len(values), 8)]
    for value in values:
        if kind == "save":
            function(value, path := Path("one.json"))
            yield json.loads(path.read_text())
        elif kind == "filter":
            yield from [value] if function(value) else []
        else:
            yield from map(copy.deepcopy, function(value) if kind == "flat_map" else [function(value)])
