import pickle
import random

import pytest

from headrace.diagnostics.explain import history as bounds
from headrace.diagnostics.explain.history import Frame, History, Process, Thread, ThreadUsage
from headrace.diagnostics.explain.observer import inline_code, title


def test_a_day_of_new_processes_and_new_code_takes_no_more_room_than_an_hour_and_loses_no_time(monkeypatch):
    for name, bound in (("MAX_SLICES", 32), ("MAX_THREADS", 20), ("MAX_STACKS", 100)):
        monkeypatch.setattr(bounds, name, bound)
    history, sizes = History(2, "", frozenset(), 2), {}
    for number in range(1, 24 * 360 + 1):
        now = number * 10
        history.processes[number] = Process(number, None, "python")
        history.threads[number] = Thread(number, number, "main", True, now - 10, now)
        stack = history.index_of((Frame("/job.py", number, "step"),))
        for piece, share in history.spread(now, 10):
            piece.seconds += 10 * share
            piece.cells[number].cpu += 4 * share
            piece.cells[number].add_stack(stack, 10 * share)
        history.tidy()
        if number % 360 == 0:
            sizes[number // 360] = len(pickle.dumps(history))
    cells = [cell for piece in history.slices for cell in piece.cells.values()]
    assert max(sizes.values()) < 2 * sizes[1]
    assert history.seconds == pytest.approx(86_400)
    assert sum(cell.cpu for cell in cells) == pytest.approx(0.4 * 86_400)
    assert sum(sum(cell.stacks.values()) for cell in cells) == pytest.approx(86_400)


def test_dropping_rare_stacks_favours_no_kind_of_stack():
    rng, even = random.Random(0), 0
    for _ in range(200):
        cell = ThreadUsage()
        for _ in range(100):  # A quarter of the time is in one stack, and the rest in many that are each rare.
            cell.add_stack(1 if rng.random() < 0.25 else 2 * rng.randrange(10**6), 1)
        even += sum(seconds for stack, seconds in cell.stacks.items() if stack % 2 == 0)
    assert even / 20_000 == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("/usr/bin/python3 -u -W error src/train.py --token abc", "python3 train.py"),
        ("env KEY=python python -m pkg.cli abc", "python -m pkg.cli"),
        ("python -uc secret()", "python -c"),
        ("bash run.sh abc", "bash"),
    ],
)
def test_a_command_is_shown_without_its_arguments(command, shown):
    assert title(command.split()) == shown


@pytest.mark.parametrize(
    ("command", "code"),
    [("python -uc go()", "go()"), ("taskset -c 0 python -c go()", "go()"), ("python a.py -c x", ""), ("sh -c ls", "")],
)
def test_only_the_interpreters_own_option_gives_code(command, code):
    assert inline_code(command.split()) == code
