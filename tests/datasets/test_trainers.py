"""Each framework resumes from its checkpoints with exactly the batches that were left, and evaluates each row once."""

import importlib.util
import itertools

import pytest

from tests.datasets.test_ranks import run

TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")


@pytest.mark.parametrize("launcher", [(), TORCHRUN], ids=["one rank", "two ranks"])
@pytest.mark.parametrize("framework", ["transformers", "lightning", "accelerate"])
def test_a_resumed_run_has_the_batches_that_were_left(tmp_path, framework, launcher):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"it needs {framework}")
    ranks = run("resuming_job.py", tmp_path, launcher, FRAMEWORK=framework, HF_HUB_OFFLINE="1")
    assert len(ranks) == 1 + bool(launcher)
    for name, found in itertools.chain.from_iterable(rank.items() for rank in ranks):
        whole = found["epochs"][:10]
        assert found["runs"] == [whole[start:] for start in range(10)], name
        assert list(itertools.chain(*found.get("extended", [whole]))) == whole, name
        if runs := found.get("accumulated"):  # An epoch's last update may be of one batch.
            assert runs[0] == whole[: len(runs[0])], name
            assert all(after == before[1:] or after == before[2:] for before, after in itertools.pairwise(runs)), name
            assert len(runs[-1]) in (1, 2)
        counted = (
            [row for rank in ranks for row in rank[name]["counted"]] if framework == "lightning" else found["counted"]
        )
        assert sorted(counted) == list(range(13))
