"""The training examples, run as a user would."""

import contextlib
import os
import re
import socket
import sys

import pytest

from tests.support import ROOT, started, wait_until

pytest.importorskip("torch")


def run(script, *arguments, ranks=None, killed_at=None):
    """What the first rank prints. Ranks get torchrun's variables, meet on loopback, and die once a path exists."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] if ranks else [{}]
    with contextlib.ExitStack() as stack:
        processes = []
        for place in places:
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
            environment |= {name: str(value) for name, value in place.items()} | {"CUDA_VISIBLE_DEVICES": ""}
            command = [sys.executable, ROOT / "examples" / "training" / script, *arguments]
            processes.append(stack.enter_context(started(*command, env=environment)))
        if killed_at:
            wait_until(lambda: killed_at.exists() or processes[0].poll(), 300)
            assert processes[0].poll() is None, processes[0].communicate()
            return None
        results = [process.communicate() for process in processes]
        assert [process.returncode for process in processes] == [0] * len(places), results
    return results[0][0]


def test_a_plain_loop_learns_and_a_resumed_one_ends_with_the_same_loss(tmp_path):
    whole = run("plain_loop.py", tmp_path)
    assert run("plain_loop.py", tmp_path, 90) + run("plain_loop.py", tmp_path) == whole
    assert float(whole.split()[-1]) < 0.05


@pytest.mark.parametrize("script", ["ddp.py", "trainer.py"])
def test_two_ranks_learn_and_see_each_row_once_in_each_epoch(tmp_path, script):
    if script == "trainer.py":
        pytest.importorskip("accelerate")
    loss, seen = re.search(r"loss ([\d.]+), each row seen (.*) times", run(script, tmp_path, ranks=2)).groups()
    assert (float(loss) < 0.3, seen) == (True, "3 to 3")


def test_pretraining_that_is_killed_while_it_saves_resumes_and_reaches_the_same_loss(tmp_path):
    pytest.importorskip("accelerate")
    whole = run("pretrain.py", tmp_path / "whole", ranks=2).splitlines()
    run("pretrain.py", tmp_path / "killed", ranks=2, killed_at=tmp_path / "killed" / "model" / "checkpoint-60")
    resumed = run("pretrain.py", tmp_path / "killed", ranks=2).splitlines()
    assert (resumed[-1], len(resumed) < len(whole)) == (whole[-1], True)
    assert float(whole[-1].split()[-1]) < 1.5  # A guess among the 320 tokens has a loss of 5.8.
