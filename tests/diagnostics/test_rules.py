"""The rules, on built observations: so also for machines that are far larger than this one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.diagnostics.explain import output
from headrace.diagnostics.explain.diagnosis import diagnose
from headrace.diagnostics.explain.history import Frame, History, MountPoint, Process, Thread, ThreadUsage
from headrace.diagnostics.explain.launch import CommandRun
from headrace.diagnostics.explain.output import to_page

MINE = Frame("/home/ada/job.py", 12, "work")


def library(path, function):
    return Frame(f"/opt/env/lib/python3.12/site-packages/{path}", 5, function)


POOL = (library("multiprocessing/pool.py", "worker"), library("multiprocessing/process.py", "run"))
WORK = (MINE, *POOL)
NO_TASK = (library("multiprocessing/queues.py", "get"), *POOL)
JOIN = (library("threading.py", "wait"), MINE)
LOCK = (library("multiprocessing/synchronize.py", "__enter__"), *WORK)
IMPORT = (Frame("<frozen importlib._bootstrap>", 1, "_find_and_load"), MINE)


class Built:
    """A run of ten seconds. Each amount is for one second."""

    def __init__(self, cpus, machine=None):
        self.history = History(cpus, "CPU affinity", frozenset(range(cpus)), machine or cpus)
        self.history.places["/data"] = MountPoint("/data", "nfs4", "/data/out.bin")
        for index in range(100):
            self.history.at(index / 10 + 0.05).seconds = 0.1

    def thread(self, process=None):
        number = len(self.history.threads)
        if process is None:
            self.history.processes[number] = Process(number, 1 if number > 1 else None, "python", True, True)
        self.history.threads[number] = Thread(process or number, number, "worker", process is None, 0)
        return number

    def does(self, thread, stack, wait="lock", during=(0, 10), mapped=None, affinity=None, **amounts):
        self.history.threads[thread].stack = index = self.history.index_of(stack)
        for piece in self.history.slices[round(during[0] * 10) : round(during[1] * 10)]:
            cell = ThreadUsage(alive=0.1, mapped=mapped, **{name: amount / 10 for name, amount in amounts.items()})
            cell.waits[wait, "/data" if wait in ("file", "sync") else ""] = 1
            running = cell.cpu if stack is LOCK else 0  # Whoever has the lock is elsewhere.
            cell.stacks = {self.history.index_of(WORK): running, index: 0.1 - running} if running else {index: 0.1}
            cell.affinity = frozenset(affinity or self.history.affinity)
            piece.cells[thread] = cell
        return self

    def alone(self, stack=(MINE,), **how):
        return self.does(self.thread(), stack, **how)

    def workers(self, number, stack=WORK, process=None, **how):
        if len(self.history.threads) == 1:
            self.alone(JOIN)
        for _ in range(number):
            self.does(self.thread(process), stack, **how)
        return self

    @property
    def verdict(self):
        return diagnose(self.history).verdict


@pytest.mark.parametrize("cpus", [2, 8, 64])
@pytest.mark.parametrize(
    ("cause", "speedup", "build"),
    [
        ("compute", None, lambda run, n: run.workers(n, cpu=1)),
        ("compute", None, lambda run, n: run.workers(2, cpu=1)),
        ("compute", None, lambda run, n: run.workers(2 * n, cpu=0.5, queued=0.5)),
        ("compute", None, lambda run, n: run.workers(n, cpu=0.3, queued=0.7)),  # Beside other programs.
        ("compute", None, lambda run, n: run.workers(n, process=1, wait="gil", cpu=0.95)),
        ("serial", lambda n: n, lambda run, n: run.alone(cpu=1)),
        ("gil", lambda n: min(n, 4), lambda run, n: run.workers(4, process=1, wait="gil", cpu=0.25)),
        ("lock", lambda n: min(n, 4), lambda run, n: run.workers(4, LOCK, cpu=0.25)),
        ("oversubscribed", None, lambda run, n: run.workers(4 * n, cpu=0.25, queued=0.75)),
        ("cpu_limit", lambda n: min(n, 4), lambda run, n: run.workers(4, affinity={0}, cpu=0.25, queued=0.75)),
        ("storage", None, lambda run, n: run.alone(wait="file", cpu=0.1, read=1e8, read_calls=10)),
        ("mmap_io", ..., lambda run, n: run.workers(n, wait="fault", mapped="/data", cpu=0.1, major_faults=500)),
        ("per_record", ..., lambda run, n: run.workers(n, (library("grain/_src/a.py", "get"), *WORK), cpu=1)),
        ("per_record", ..., lambda run, n: run.alone(cpu=1, system=0.4, read=4e6, read_calls=2e5)),
        ("serialization", ..., lambda run, n: run.alone((library("pickle.py", "dump"), MINE), cpu=1)),
        ("startup", ..., lambda run, n: run.alone(IMPORT, cpu=1)),
        ("memory", lambda n: 1 / (1 - 0.75 * 0.6), lambda run, n: run.alone(cpu=1, system=0.6, faults=2e5)),
        ("memory", ..., lambda run, n: run.alone(wait="memory", cpu=0.2)),
        ("gc", lambda n: 2, lambda run, n: run.alone(cpu=1, collecting=0.5)),
        ("busy_wait", None, lambda run, n: run.alone(wait="sleep", cpu=0.1, turns=9000)),
        ("waiting", lambda n: 8, lambda run, n: run.alone(wait="socket", turns=5)),
        ("stall", None, lambda run, n: run.workers(2, LOCK)),
        ("consumer", None, lambda run, n: run.alone(cpu=1).workers(1, (library("queue.py", "put"), MINE), 1)),
        ("unknown", None, lambda run, n: run.alone(wait="other", cpu=0.4)),
    ],
)
def test_each_cause_is_named_on_a_machine_of_any_size(cpus, cause, speedup, build):
    verdict = build(Built(cpus), cpus).verdict
    assert verdict.cause == cause
    assert verdict.where.startswith("/home/ada/job.py:12 work")
    if speedup is not ...:
        assert verdict.speedup == (speedup and pytest.approx(speedup(cpus), rel=0.01))


@pytest.mark.parametrize("cpus", [2, 64])
def test_a_straggler_is_predicted_to_gain_what_even_shares_would(cpus):
    run = Built(cpus).workers(1, cpu=1).workers(cpus - 1, during=(0, 3), cpu=1)
    for thread in range(3, cpus + 2):
        run.does(thread, NO_TASK, during=(3, 10))
    diagnosis = diagnose(run.history)
    assert [(round(phase.stop), phase.verdict.cause) for phase in diagnosis.phases] == [
        (3, "compute"),
        (10, "straggler"),
    ]
    assert diagnosis.verdict.cause == "straggler"
    assert diagnosis.verdict.speedup == pytest.approx(10 / (3 + 7 / cpus), rel=0.01)


def test_threads_that_share_the_gil_on_a_busy_machine_are_no_stragglers():
    run = Built(2).workers(4, process=1, wait="gil", cpu=0.1, queued=0.25)
    assert [finding.verdict.cause for finding in diagnose(run.history).findings] == ["gil"]


def test_a_worker_that_is_late_because_of_a_lock_is_no_straggler():
    run = Built(2).workers(1, during=(0, 5), cpu=1).workers(1, LOCK, during=(0, 5))
    run.does(2, NO_TASK, during=(5, 10)).does(3, WORK, during=(5, 10), cpu=1)
    assert (run.verdict.cause, run.verdict.speedup) == ("lock", 2)


def test_one_thread_on_its_one_cpu_is_healthy_and_eight_are_confined():
    assert Built(1, machine=64).alone(cpu=1).verdict.cause == "compute"
    confined = Built(1, machine=64).workers(8, cpu=1 / 8, queued=7 / 8).verdict
    assert (confined.cause, confined.speedup) == ("cpu_limit", 8)


def test_a_quota_is_named_before_the_queue_that_it_causes():
    run = Built(2, machine=64).workers(16, affinity=range(64), cpu=1 / 8, queued=7 / 8)
    for piece in run.history.slices:
        piece.quota, piece.throttled = 2, 0.1
    assert (run.verdict.cause, run.verdict.speedup) == ("cpu_limit", 8)


def test_imports_come_first_only_when_there_is_little_else():
    for imports, cause in ((6, "gc"), (9.2, "startup")):
        run = Built(2).alone(IMPORT, during=(0, imports), cpu=1)
        assert run.does(1, (MINE,), during=(imports, 10), cpu=1, collecting=0.6).verdict.cause == cause


def test_storage_is_named_by_its_file_system():
    assert "nfs4 (mounted at /data" in Built(2).alone(wait="sync", cpu=0.1).verdict.evidence


def test_the_names_in_a_users_code_decide_nothing():
    stack = (Frame("/home/ada/pickle.py", 1, "dump"), Frame("/home/ada/grain/datasets.py", 1, "__getitem__"))
    assert Built(2).alone(stack, cpu=1).verdict.cause == "serial"


_AMOUNTS = st.dictionaries(
    st.sampled_from(["cpu", "queued", "system", "collecting"]), st.sampled_from([0, 1e-9, 0.3, 1])
) | st.dictionaries(
    st.sampled_from(["cpu", "turns", "faults", "read", "read_calls", "dirtied"]), st.sampled_from([0, 1, 1e5])
)
_THREADS = st.tuples(
    st.sampled_from([(), WORK, NO_TASK, JOIN, LOCK, IMPORT]),
    st.sampled_from(["lock", "gil", "futex", "sleep", "fault", "msync", "file", "child", "pipe", "stopped"]),
    st.sampled_from([(0, 10), (0, 0.1), (4, 10), (0, 0)]),
    st.booleans(),
    _AMOUNTS,
)


@settings(max_examples=60)
@given(st.sampled_from([1, 2, 64]), st.lists(_THREADS, max_size=4))
def test_any_observations_give_a_report(cpus, threads):
    run = Built(cpus)
    for index, (stack, wait, during, joins, amounts) in enumerate(threads):
        run.does(run.thread(1 if joins and index else None), stack, wait, during, **amounts)
    diagnosis, watched = diagnose(run.history), CommandRun("job", run.history, 0, False)
    assert all(0 <= share <= 1 and (verdict.speedup or 1) >= 1 for verdict, share in diagnosis.findings)
    assert diagnosis.phases[-1].stop == pytest.approx(10)
    assert diagnosis.verdict.cause in output.to_text(watched, diagnosis)
    assert to_page(watched, diagnosis).verdict.cause == output.to_json(watched, diagnosis)["verdict"]["cause"]


def typed(code):
    run = Built(2)
    run.history.code = code
    return run


@pytest.mark.parametrize(("body", "cause"), [("pass", "busy_wait"), ("work()", "serial")])
def test_a_function_that_only_reports_takes_part_in_its_callers_polling(body, cause):
    run = typed(f"def over():\n return job.result\nwhile not over():\n {body}")
    assert run.alone((Frame("<string>", 2, "over"), Frame("<string>", 3, "<module>")), cpu=1).verdict.cause == cause


@pytest.mark.parametrize(("body", "cause"), [("pass", "busy_wait"), ("work()", "serial")])
def test_an_event_loop_polls_when_a_coroutine_does(body, cause):
    run = typed(f"async def main():\n while not task.done():\n  {body}\n  await asyncio.sleep(0)\nasyncio.run(main())")
    loop = library("selectors.py", "select"), library("asyncio/base_events.py", "_run_once")
    assert run.alone((*loop, Frame("<string>", 5, "<module>")), cpu=1).verdict.cause == cause


@pytest.mark.parametrize(("wait", "cause"), [("lock", "lock"), ("sleep", "waiting")])
def test_a_lock_and_a_sleep_on_one_line_are_told_apart(wait, cause):
    stack = Frame("<string>", 1, "fetch"), *POOL
    run = typed("with lock: time.sleep(1)").workers(1, stack, wait="sleep", turns=50)
    assert run.workers(3, stack, wait=wait, turns=50).verdict.cause == cause


def test_a_function_sent_to_a_joblib_worker_is_the_users():
    stack = Frame("<dynamic-code>", 2, "simulate"), library("joblib/parallel.py", "__call__")
    assert Built(2).workers(2, stack, cpu=1).verdict.where == "<dynamic-code>:2 simulate"


def test_a_module_that_is_run_does_not_hide_its_hottest_function():
    stack = library("tool/core.py", "crunch"), library("tool/__main__.py", "<module>")
    assert Built(2).alone(stack, cpu=1).verdict.where == "tool/core.py:5 crunch"


def test_keeping_workers_is_not_predicted_to_save_the_first_imports():
    run = Built(2).alone(IMPORT, during=(0, 5), cpu=1).does(1, JOIN, during=(5, 10))
    for second in range(5, 10):
        worker = run.thread()
        run.does(worker, IMPORT, during=(second, second + 1), cpu=1)
        run.history.threads[worker].born = second
        run.history.slices[10 * second].spawned = 1
    assert (run.verdict.cause, run.verdict.speedup) == ("startup", pytest.approx(10 / (5 + 1), rel=0.01))


def test_keeping_workers_is_not_predicted_to_save_the_tasks_of_those_that_were_never_found():
    run = Built(2).alone(JOIN)
    for piece in run.history.slices:
        piece.spawned, piece.cpu = 2, 0.1
        piece.short_lived.add_stack(run.history.index_of(WORK), 0.04)
    assert (run.verdict.cause, run.verdict.speedup) == ("startup", pytest.approx(10 / (4 + 6 / 200), rel=0.01))


def test_collections_are_predicted_to_be_saved_at_shutdown_too():
    run = Built(2).alone(during=(0, 7), cpu=1, collecting=0.8).does(1, (), during=(7, 10), cpu=1)
    run.history.processes[1].exiting = 7
    for piece in run.history.slices[70:]:
        piece.cells[1].stacks = {}
    assert (run.verdict.cause, run.verdict.speedup) == ("gc", pytest.approx(5, rel=0.01))


def test_without_pickling_the_workers_own_work_is_the_limit():
    run = Built(8).alone((library("pickle.py", "dump"), MINE), cpu=1).workers(4, cpu=0.25)
    assert (run.verdict.cause, run.verdict.speedup) == ("serialization", pytest.approx(4, rel=0.01))
