"""The worker that calls the stages."""

from headrace.engine.plan import Chunk, Stage
from headrace.engine.workers.base import Limits
from headrace.engine.workers.local import LocalWorker


def test_a_job_finishes_although_its_stage_moves_elsewhere_meanwhile():
    def move_the_next_stage(x):
        worker.forget(1)
        return x

    worker = LocalWorker({0: Stage("first", move_the_next_stage), 1: Stage("second", str)}, skip=False)
    assert worker.run(range(2), Chunk([0], [7]), Limits(60, 10**6)).chunk.values == ["7"]
