"""The decisions of a cluster's driver, and the arithmetic of parts."""

from hypothesis import given
from hypothesis import strategies as st

from headrace.cluster.backlog import Backlog, next_group
from headrace.engine.parts import Missing, numbers_in, overlap


@given(st.integers(0, 200), st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9), st.booleans())), st.booleans())
def test_every_position_is_done_once_whichever_workers_come_and_go(length, moves, in_order):
    backlog, done = Backlog(length, in_order=in_order), []
    for worker, most, dies in moves:
        group = backlog.take(worker, most)
        assert len(group) <= most
        if dies:
            backlog.give_back(worker, [group])
        else:
            done += group
        assert backlog.left == length - len(done)
    for worker in range(4):
        while group := backlog.take(worker, 7):
            done += group
    assert (done if in_order else sorted(done)) == list(range(length))


def test_each_worker_keeps_to_a_stretch_of_its_own():
    backlog = Backlog(102)
    assert [backlog.take(worker, 2) for worker in "abab"] == [range(2), range(52, 54), range(2, 4), range(54, 56)]


def test_the_window_is_seconds_of_work_and_shrinks_to_the_cpus_at_the_end():
    def filled(**state):
        held = 0
        while size := next_group(held=held, cpus=4, memory_estimate=6, **state):
            held += size
        return held

    assert [filled(rate=100, fair=1e6), filled(rate=0.01, fair=1e6), filled(rate=100, fair=3)] == [300, 12, 5]


@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 9), st.data())
def test_parts_cover_the_tasks_once_and_those_that_lack_any_are_named(tasks, n, m, data):
    parts = [numbers_in((i, n), tasks) for i in range(n)]
    assert [number for part in parts for number in part] == list(range(tasks))
    for i, j in ((i, j) for i in range(n) for j in range(m)):
        assert overlap((i, n), (j, m)) or set(parts[i]).isdisjoint(numbers_in((j, m), tasks))
    done = data.draw(st.sets(st.integers(0, tasks - 1)))
    missing = Missing.among(done, tasks, n)
    assert {at for first, last in missing.tasks for at in range(first, last + 1)} == set(range(tasks)) - done
    named = {i for first, last in missing.parts for i in range(first, last + 1) if parts[i]}
    assert named == {i for i, part in enumerate(parts) if not done.issuperset(part)}
