"""A task's part, from the variables that each scheduler documents."""

import pytest

from headrace.errors import HeadraceWarning, UsageError
from headrace.system.batch_schedulers import array_part


def slurm(index, first, last, step, count, **more):
    numbers = {"ID": index, "MIN": first, "MAX": last, "STEP": step, "COUNT": count}
    return {f"SLURM_ARRAY_TASK_{name}": str(number) for name, number in numbers.items()} | more


def sge(index, first, last, step, **more):
    numbers = {"ID": index, "FIRST": first, "LAST": last, "STEPSIZE": step}
    return {f"SGE_TASK_{name}": str(number) for name, number in numbers.items()} | more


def lsf(index, last, step, **more):
    return {"LSB_JOBINDEX": str(index), "LSB_JOBINDEX_END": str(last), "LSB_JOBINDEX_STEP": str(step)} | more


@pytest.mark.parametrize(("first", "last", "step"), [(1, 1, 1), (1, 20, 1), (5, 9, 1), (2, 10, 2), (3, 20, 7)])
def test_every_scheduler_numbers_each_task_of_an_array_once_from_zero(first, last, step):
    indices, stated = range(first, last + 1, step), f"{first}-{last}:{step}"
    for environment in (
        lambda index: slurm(index, first, indices[-1], step, len(indices)),
        lambda index: sge(index, first, last, step),
        lambda index: {"PBS_ARRAY_INDEX": str(index), "HEADRACE_ARRAY": stated},
        lambda index: {"PBS_ARRAYID": str(index), "HEADRACE_ARRAY": f"{stated}%4"},
        lambda index: lsf(index, last, step, HEADRACE_ARRAY=stated),
        lambda index: lsf(index, last, step, LSB_JOBNAME=f"clean[{stated}]%4"),
    ):
        assert [array_part(environment(index)) for index in indices] == [(i, len(indices)) for i in range(len(indices))]


@pytest.mark.parametrize(
    "environment",
    [{}, {"SLURM_JOB_ID": "7"}, sge(*["undefined"] * 4), lsf(0, 0, 0), {"PBS_ARRAYID": ""}, {"HEADRACE_ARRAY": "1-4"}],
)
def test_outside_an_array_there_is_no_part(environment):
    assert array_part(environment) is None


@pytest.mark.parametrize(
    ("environment", "part"),
    [
        (slurm(0, 0, 19, 1, 20), (0, 20)),
        (slurm(5, 1, 9, 1, 3, HEADRACE_ARRAY="1,5,9"), (1, 3)),
        (slurm(7, 0, 9, 1, 6, HEADRACE_ARRAY="0-2,5-9:2"), (4, 6)),
        ({"PBS_ARRAYID": "0", "HEADRACE_ARRAY": "0-4"}, (0, 5)),
        # A few tasks, submitted again, share all that is left, unless they are told of the whole array.
        (slurm(3, 3, 3, 1, 1), (0, 1)),
        (slurm(3, 3, 3, 1, 1, HEADRACE_ARRAY="0-19@8", SLURM_JOB_ID="8"), (3, 20)),
        (sge(3, 3, 3, 1, HEADRACE_ARRAY="1-20@8", JOB_ID="8"), (2, 20)),
        # An array that a task of ours has submitted.
        (slurm(3, 0, 4, 1, 5, HEADRACE_ARRAY="0-19@8", SLURM_JOB_ID="9"), (3, 5)),
        # Slurm, with SGE's and Torque's variables for old scripts.
        (slurm(3, 1, 4, 1, 4, PBS_ARRAYID="3", SGE_TASK_ID="3"), (2, 4)),
        (slurm(3, 1, 4, 1, 4, SGE_TASK_ID="undefined", LSB_JOBINDEX="0"), (2, 4)),
    ],
)
def test_lists_subsets_and_jobs_within_jobs_are_numbered(environment, part):
    assert array_part(environment) == part


def test_the_start_that_lsf_does_not_publish_is_assumed_aloud():
    with pytest.warns(HeadraceWarning, match="taken to be 2-10:2. Set HEADRACE_ARRAY"):
        assert array_part(lsf(6, 10, 2, LSB_JOBNAME="clean[6]")) == (2, 5)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (slurm(1, 1, 9, 1, 3), "3 tasks between 1 and 9, and Slurm does not say which. Set HEADRACE_ARRAY"),
        ({"PBS_ARRAY_INDEX": "3"}, r"PBS does not say how many.*HEADRACE_ARRAY=1-20.*part=\(i, n\)"),
        ({"PBS_ARRAYID": "3"}, "PBS does not say how many"),
        ({"LSB_JOBINDEX": "3"}, "LSB_JOBINDEX_END is not set"),
        ({"SLURM_ARRAY_TASK_ID": "3"}, "SLURM_ARRAY_TASK_MIN is not set"),
        (sge("x", 1, 4, 1), "SGE_TASK_ID is 'x'"),
        (sge(2, 1, 9, 2), "2, which is not among the indices of the array, 1-9:2"),
        (slurm(20, 0, 39, 1, 40, HEADRACE_ARRAY="0-19"), "20, which is not among the indices of HEADRACE_ARRAY=0-19"),
        (slurm(1, 1, 4, 1, 4) | sge(2, 1, 4, 1), "one comes from an outer job"),
        (sge(*["undefined"] * 4, HEADRACE_ARRAY="1-4@8", JOB_ID="8"), "Submit it as an array"),
        *[({"PBS_ARRAYID": "1", "HEADRACE_ARRAY": text}, "Give rising") for text in ("4-1", "1,1", "1-", "9" * 5000)],
    ],
)
def test_what_cannot_be_numbered_is_refused_with_the_way_out(environment, cause):
    with pytest.raises(UsageError, match=cause):
        array_part(environment)
