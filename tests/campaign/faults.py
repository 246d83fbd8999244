"""One case: a write is broken up to three times, checked after each, run again, and compared with an unbroken one."""

import contextlib
import errno
import functools
import io
import json
import os
import random
import re
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

from headrace.checkpoint import writing
from headrace.cli.main import main
from tests.campaign import disks
from tests.campaign.forks import in_fork
from tests.campaign.outputs import KINDS, make_inputs
from tests.campaign.shim import Call, Fault, Shim
from tests.support import is_running, wait_until

_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGINT, signal.SIGHUP)
_TAKES_SPACE = ("create", "write", "resize", "mkdir", "rename", "sync")
_STYLES = {"kill": 5, "signal": 5, "error": 5, "input error": 2, "full": 2, "small disk": 2, "short": 1}


class Job(NamedTuple):
    kind: str
    executor: str | None
    cpus: int
    durable: bool
    replaces: bool  # Whether there is an old output.
    parts: int | None


class Unbroken(NamedTuple):
    tasks: int
    log: list


class Faults:
    def __init__(self, root, *, can_mount):
        self.root, self.out, self._can_mount, self._shim = root, root / "out", can_mount, Shim()
        self.tally = Counter()
        (root / "in").mkdir()
        make_inputs(root / "in")
        # A tiny job would otherwise end before it had recorded anything.
        assert writing._CHECKPOINT_SECONDS
        writing._CHECKPOINT_SECONDS = 0.001
        self._finished, self._unbroken = functools.cache(self._write_here), functools.cache(self._write_unbroken)

    def case(self, seed, say):
        draw = random.Random(seed)
        name = list(KINDS)[seed % len(KINDS)]
        parts = draw.choice([None, None, 2, 3])
        replaces = draw.random() < 0.5 and not parts
        job = Job(
            name, draw.choice(KINDS[name].executors), draw.choice([1, 2, 2]), draw.random() < 0.7, replaces, parts
        )
        styles = draw.choices(list(_STYLES), list(_STYLES.values()), k=draw.choice([1, 1, 1, 2, 3]))
        say(job)
        unbroken = self._unbroken(job)
        with self._fresh(job, small="small disk" in styles and self._can_mount):
            overwrite, status = job.replaces, None
            for turn, style in enumerate(styles):
                ending = self._break(job, style, random.Random(f"{seed} {turn}"), overwrite, not turn, say)
                status = self._check_what_shows(job)
                if ending.returned:
                    self._check_finished(job, tidy=False)
                    break
                overwrite = self._still_overwrites(job, overwrite, ending, status)
            rest = job._replace(parts=job.parts and draw.choice([None, *range(2, job.parts + 1)]))
            self._check_rerun(rest, overwrite and not ending.returned, status, unbroken)
        self.tally[f"cases of {name}"] += 1

    def _write(self, job, version="new", **options):
        """How many tasks it did, and how many it found done."""
        kind = KINDS[job.kind]
        options |= {"cpus": job.cpus, "durable": job.durable, "progress": False}
        options |= {"executor": job.executor} if job.executor else {}
        paths = [self.out / name for name in kind.names]
        parts = [{"part": (i, job.parts)} for i in reversed(range(job.parts))] if job.parts else [{}]
        reports = [kind.write(self.root / "in", paths, version, **options, **part) for part in parts]
        return sum(report.done for report in reports)

    def _attempt(self, job, fault, *, overwrite):
        def drive():
            self._shim.watch_me()
            try:
                return self._write(job, overwrite=overwrite)
            except Exception:
                self._check_let_go()
                raise

        self._shim.prepare(self.root, fault)
        ending = in_fork(drive)
        wait_until(lambda: not any(map(is_running, self._shim.workers)))
        return ending

    def _write_here(self, name, version):
        """In the campaign's own process, which thereby imports and compiles what its forks will need."""
        job = Job(name, KINDS[name].executors[0], 1, False, False, None)
        shutil.rmtree(self.out, ignore_errors=True)
        write = functools.partial(self._write, job, version)
        assert in_fork(write).returned if name == "array_record" else write()  # See `write_array_record`.
        kept = self.out.rename(self.root / f"{name} {version}")
        return kept, _files(kept)

    def _write_unbroken(self, job):
        with self._fresh(job):
            ending = self._attempt(job, Fault(), overwrite=job.replaces)
            assert ending.returned, f"The unbroken run failed.\n{ending}"
            self._check_finished(job)
        return Unbroken(ending.value, self._shim.log)

    @contextlib.contextmanager
    def _fresh(self, job, *, small=False):
        self._finished(job.kind, "new")
        old = self._finished(job.kind, "old")[0] if job.replaces else None
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()
        with disks.small_disk(self.out) if small else contextlib.nullcontext():
            if old:
                shutil.copytree(old, self.out, dirs_exist_ok=True)
            yield

    def _break(self, job, style, draw, overwrite, first, say):
        if style == "small disk" and self._can_mount:
            return self._fill_disk(job, draw, overwrite, say)
        fault = _choose(style, draw, self._unbroken(job).log, job.executor == "process", resumed=not first)
        ending = self._attempt(job, fault, overwrite=overwrite)
        hit = self._shim.hit
        say(f"{_described(fault)}: {f'struck {hit.kind} {hit.shape}' if hit else 'the run ended before that'}")
        if not hit:
            assert ending.returned, str(ending)
            self.tally["faults that came too late"] += 1
            return ending
        self.tally.update(["faults", f"faults: {style.replace('small disk', 'full')}"])
        _check_ending(fault, hit, ending)
        return ending

    def _fill_disk(self, job, draw, overwrite, say):
        log = self._unbroken(job).log
        if draw.random() < 0.7:
            files = self._finished(job.kind, "new")[1].values()
            room = {"pages": int(draw.uniform(0, 1.3) * sum(-(-len(content) // 4096) for content in files))}
        else:
            room = {"names": draw.randrange(len({each.call for each in log if each.call.kind in ("create", "mkdir")}))}
        with disks.leaving(self.out, **room):
            ending = self._attempt(job, Fault(), overwrite=overwrite)
        say(f"a real disk with room for {room}: {'it fitted' if ending.returned else 'it filled'}")
        self.tally.update(["faults that came too late"] if ending.returned else ["faults", "faults: small disk"])
        if not ending.returned:
            assert (ending.error, "Free some" in ending.message) == ("OutputError", True), str(ending)
        return ending

    def _check_let_go(self):
        """In the driver, while its error is still held, as a notebook holds it."""
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("headrace-")]
        for thread in threads:
            thread.join(10)
        assert not [thread.name for thread in threads if thread.is_alive()]
        assert not [file.path for file in psutil.Process().open_files() if Path(file.path).is_relative_to(self.out)]

    def _check_what_shows(self, job):
        """Whatever has an output's name is all of the new one or all of the old, and `status` agrees."""
        kind, shown = KINDS[job.kind], _files(self.out)
        new, old = self._finished(job.kind, "new")[1], self._finished(job.kind, "old")[1] if job.replaces else {}
        shown = {name: content for name, content in shown.items() if ".partial/" not in name}
        for name, content in shown.items():
            assert content in (new.get(name), old.get(name)), f"{name} is neither the old file nor the new one."
        ending = in_fork(lambda: [_status(self.out / name) for name in kind.names])
        assert ending.returned, f"`headrace status` failed.\n{ending}"
        if kind.by_item:
            _check_items(shown, new, old, ending.value[0], whole=job.kind != "each_piece")
        for name, status in zip(() if kind.by_item else kind.names, ending.value, strict=False):
            ours, news, olds = (_of_output(files, name) for files in (shown, new, old))
            if (self.out / name.replace("{shard}", "00000")).exists():
                assert ours in (news, olds), f"{name} is there, with only {sorted(ours)}."
                status["is_old"] = ours != news
            else:
                assert status.get("state") != "finished", f"{name} is missing, and its status is {status}."
                # Between two renames neither is in place. The new one is then complete.
                status["must_be_done"] = bool(olds or ours)
            assert status.get("state") in (None, "unfinished", "finished"), f"The status of {name} is {status}."
        return ending.value

    def _still_overwrites(self, job, overwrite, ending, statuses):
        """The error says so, or else `status` does: a job that has begun goes on without `overwrite`."""
        if not overwrite or "without overwrite" in ending.message or KINDS[job.kind].by_item:
            return False
        return any(status.get("is_old") and status["state"] == "finished" for status in statuses)

    def _check_rerun(self, job, overwrite, statuses, unbroken):
        ending = self._attempt(job, Fault(), overwrite=overwrite)
        assert ending.returned, f"The rerun failed, with overwrite={overwrite}.\n{ending}"
        assert not ending.warnings, f"The rerun warned: {ending.warnings}"
        self._check_finished(job)
        saved = unbroken.tasks - ending.value
        if KINDS[job.kind].by_item:
            recorded = 0 if job.replaces else statuses[0].get("done", 0)
        elif all(status.get("must_be_done") or status.get("is_old") is False for status in statuses):
            recorded = unbroken.tasks
        else:
            recorded = 0 if overwrite else min(unbroken.tasks, sum(status.get("done", 0) for status in statuses))
        assert saved >= recorded, f"{recorded} of {unbroken.tasks} tasks were done, and the rerun did {ending.value}."
        if effort := KINDS[job.kind].effort:  # The calls themselves must bear out the report.
            whole, again = (_count(effort, log) for log in (unbroken.log, self._shim.log))
            assert again <= whole - saved, f"With {saved} tasks done, {again} of {whole} calls like {effort} were made."
        self.tally["tasks that reruns did not repeat"] += saved

    def _check_finished(self, job, *, tidy=True):
        found, wanted = _files(self.out), self._finished(job.kind, "new")[1]
        found = {name: content for name, content in found.items() if tidy or ".partial/" not in name}
        assert not (wrong := [name for name in found | wanted if found.get(name) != wanted.get(name)]), (
            f"{wrong} differ."
        )
        names = {str(path.relative_to(self.out)) for path in self.out.rglob("*")}
        expected = {str(folder) for name in wanted for folder in (name, *Path(name).parents)}
        journal = re.compile(r"\.headrace(/\w+(/job\.json|/items-\w+\.jsonl)?)?")
        assert not (left := [name for name in names - expected if tidy and not journal.fullmatch(name)]), (
            f"{left} left."
        )


def _choose(style, draw, log, has_workers, *, resumed):
    """Rare calls, as in the first steps and the commit, are chosen as often as the many that move the data."""
    suits = {
        "error": lambda call: not call.shape.startswith("in/"),
        "input error": lambda call: call.shape.startswith("in/"),
        "short": lambda call: call.kind in ("write", "read"),
        "full": lambda call: call.kind in _TAKES_SPACE,
        "small disk": lambda call: call.kind in _TAKES_SPACE,
    }.get(style, lambda call: True)
    target = draw.choice(["driver", "worker", "worker", "everyone"]) if has_workers else "driver"
    on_worker = target == "worker" and style in ("kill", "signal")
    counts = Counter(each.call for each in log if suits(each.call) and (each.by_worker or not on_worker))
    # How often a journal is written depends on the clock, and a seed must not.
    counts = {call: min(count, 2) if _is_batched(call) else count for call, count in sorted(counts.items())}
    calls = list(counts)
    call = draw.choices(calls, None if draw.random() < 0.6 else list(counts.values()))[0]
    nth = 1 if resumed else 1 + int(draw.random() * counts[call])
    if style in ("kill", "signal"):
        if resumed and not on_worker:  # It makes calls that an unbroken run never does.
            call, nth = Call(), draw.randint(1, 40)
        action = draw.choice(["signal before", "signal after", "tear" if style == "kill" else "signal after"])
        return Fault(action, signal.SIGKILL if style == "kill" else draw.choice(_SIGNALS[1:]), target, call, nth)
    if style in ("error", "input error"):
        return Fault("fail", errno.EIO, call=call, nth=nth)
    if style == "short":
        return Fault("shorten", call=call, nth=nth)
    return Fault(draw.choice(["fill", "fill", "fail"]), draw.choice([errno.ENOSPC, errno.EDQUOT]), call=call, nth=nth)


def _count(pattern, log):
    return sum(bool(re.match(pattern, " ".join(each.call))) for each in log)


def _is_batched(call):
    return call.shape.endswith(".jsonl") or (call.kind in ("sync", "open") and call.shape.startswith("out"))


def _described(fault):
    what = fault.action
    if fault.action in ("fail", "fill"):
        what += f" with {errno.errorcode[fault.number]}"
    elif fault.action != "shorten":
        what += f" ({signal.Signals(fault.number).name} to {fault.target})"
    return f"{what} at call {fault.nth} of {' '.join(fault.call).strip()}"


def _check_ending(fault, hit, ending):
    if fault.action == "shorten" or fault.target == "worker":
        assert ending.returned, f"It should have gone on.\n{ending}"
    elif fault.action in ("fail", "fill") and ending.returned:
        assert hit.kind != "sync", "A sync failed, and the output counts as finished."
    elif fault.action in ("fail", "fill"):
        reading = hit.shape.startswith("in/")
        assert ending.error in (("InputError", "StageError") if reading else ("OutputError", "StageError")), str(ending)
        assert os.strerror(fault.number) in ending.message, f"The error does not name the cause.\n{ending}"
        assert fault.number == errno.EIO or "Free some" in ending.message, f"It names no way out.\n{ending}"
    elif fault.number == signal.SIGINT:
        # Python drops an exception that is raised in a finalizer, and says so.
        assert ending.error == "KeyboardInterrupt" or "Exception ignored" in ending.printed, str(ending)
    else:
        assert ending.signal == fault.number, str(ending)


def _check_items(shown, new, old, status, *, whole):
    """`whole` says that an item has one output, and not pieces, which appear one by one."""
    finished = Counter()
    for item in {re.match(r"\d+", name)[0] for name in new}:
        ours, news, olds = (_of_output(files, item) for files in (shown, new, old))
        finished.update(new=ours == news, old=ours == olds)
        # A folder cannot replace another in one step.
        assert not whole or ours in (news, olds) or (not ours and len(news) > 1), f"Item {item} has {sorted(ours)}."
        assert whole or not olds or ours.keys() >= news.keys(), f"Item {item} has lost old pieces."
    assert status.get("done", 0) <= max(finished["new"], finished["old"] * bool(old)), f"{status}, of {finished}."
    assert status.get("state") != "finished" or shown in (new, old), f"The status is {status}."


def _of_output(files, name):
    """With its companions, which begin as it does."""
    return {each: content for each, content in files.items() if each.lstrip(".")[0] == name[0]}


def _files(folder):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_bytes() for name in names if not name.startswith(".headrace/")}


def _status(path):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main(["status", str(path), "--json"])
    return json.loads(text.getvalue() or "{}")
