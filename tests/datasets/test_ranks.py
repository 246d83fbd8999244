"""Ranks of real process groups take equally many steps, and neither hang nor lose rows."""

import importlib.util
import itertools
import json
import os
import random
import socket
import sys
from pathlib import Path

import pytest

import headrace as hr
from headrace.datasets.equal_steps import owners_of_step
from tests.support import started

torch = pytest.importorskip("torch")
SHARES = [list(range(0, 90, 3)), list(range(10, 90, 15)), list(range(2, 48, 3))]  # What each rank's filter keeps.
KEPT = set(itertools.chain(*SHARES))


def run(script, folder, launcher=(), **variables):
    """Return what each rank wrote."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PET_MASTER_PORT": port, **variables}
    with started(sys.executable, *launcher, Path(__file__).parent / "ranks" / script, folder, env=environment) as job:
        _, errors = job.communicate()
        assert job.returncode == 0, errors
    return [json.loads(file.read_text()) for file in sorted(folder.glob("?.json"))]


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    ranks = run("scenes.py", tmp_path_factory.mktemp("scenes"))
    return lambda name, part="result": [rank[name][part] for rank in ranks if name in rank]


def assert_shared_out(ranks, values):
    """Every rank has as many, none comes twice, and fewer than one for each rank are left out."""
    assert [len(taken) for taken in ranks] == [len(values) // len(ranks)] * len(ranks)
    taken = list(itertools.chain(*ranks))
    assert len(set(taken)) == len(taken)
    assert set(taken) <= set(values)


def test_ranks_take_equal_steps_after_a_filter_and_each_begins_with_its_own_rows(scene):
    first, second, on_one_cpu = zip(*scene("filter_"), strict=True)
    assert_shared_out(first, KEPT)
    assert first == second == on_one_cpu
    assert [taken[:6] for taken in first] == [share[:6] for share in SHARES]
    assert scene("filter_", "warnings") == [[], [], []]


def test_ranks_take_equal_steps_after_flat_map_pack_and_skipped_failures(scene):
    pieces = [(n, at) for n in range(9) for at in range(n * n)]
    assert_shared_out([list(map(tuple, taken)) for taken in scene("flat_map")], pieces)
    assert_shared_out(scene("skipped"), KEPT)
    tokens = [token for taken in scene("pack") for batch in taken for row in batch for token in row]
    assert [len(taken) for taken in scene("pack")] == [560 // 8 // 3] * 3
    assert len(set(tokens)) == len(tokens) == 560 - 8


def test_a_rank_with_no_rows_takes_those_of_another(scene):
    some, too_few = zip(*scene("one_rank_has_nothing"), strict=True)
    assert_shared_out(some, range(1, 30, 3))
    assert too_few == ([], [], [])
    assert all("fewer values than its 3 ranks" in said for (said,) in scene("one_rank_has_nothing", "warnings"))


def test_stated_ranks_agree_only_where_they_divide_the_groups(scene):
    ours, others = zip(*scene("stated_ranks"), strict=True)
    assert_shared_out(ours, KEPT)
    assert others == ([2, 4, 6, 8], [1, 3, 5, 7, 9], [2, 4, 6, 8])
    assert all("do not divide the process group's ranks" in said for (said,) in scene("stated_ranks", "warnings"))


def test_ranks_that_read_the_same_shard_take_the_same_values_in_step_with_the_others(scene):
    first, with_first, second, with_second = scene("tensor_parallel")
    assert (first, second) == (with_first, with_second)
    assert_shared_out([first, second], [*range(0, 40, 2), 5, 15, 25, 35])


def test_a_look_at_one_batch_on_one_rank_leaves_it_in_the_others_epoch(scene):
    seen, looks = zip(*scene("one_rank_looks"), strict=True)
    epochs, first, second, named_epochs, *named = zip(*seen, strict=True)
    assert (epochs, named_epochs, named) == ((0, 0, 0), (0, 0, 0), [first, second])
    for epoch in (first, second):
        assert_shared_out(epoch, range(30))
    assert [len(set(each)) for each in looks] == [3, 3, 3]


def test_the_first_ranks_state_resumes_every_rank_after_any_step(scene):
    for whole, rests in scene("resumed"):
        assert rests == [whole[step:] for step in range(1, len(KEPT) // 3 + 1)]


def test_ranks_with_uneven_splits_of_a_stream_keep_step_and_resume_from_one_state(scene):
    rows = [100 * split + row for split in (40, 3, 9, 1) for row in range(split)]
    assert_shared_out([first + rest for first, rest, _ in scene("stream")], rows)
    assert all(rest == resumed for _, rest, resumed in scene("stream"))


def test_each_rank_draws_its_own_random_numbers_again_after_a_resume(scene):
    for rest, resumed in scene("resumed_draws"):
        assert resumed == rest != []


def test_ranks_that_break_together_begin_the_next_epoch_together(scene):
    first, second = zip(*scene("all_break"), strict=True)
    assert_shared_out(second, KEPT)
    assert [taken[:8] for taken in second] == list(first)
    assert scene("all_break", "warnings") == [[], [], []]


def test_the_others_go_on_with_their_own_rows_when_a_rank_breaks_or_fails(scene):
    first, second = zip(*scene("one_breaks"), strict=True)
    assert list(first) == [SHARES[0], SHARES[1][:2], SHARES[2]]
    assert_shared_out(second, KEPT)
    assert "another rank left" in scene("one_breaks", "warnings")[0][0]
    assert scene("one_fails") == [[SHARES[0], "ended"], [SHARES[1], "ended"], [SHARES[2][:2], "failed"]]


def test_a_loop_that_one_rank_runs_alone_does_not_hang(scene):
    assert (scene("evaluation_on_rank_0")[0], scene("evaluation_on_rank_0", "warnings")[0]) == (SHARES[0], [])
    alone, together = zip(*scene("rank_0_alone"), strict=True)
    assert alone[0] == SHARES[0]
    assert 'shard(mode="eval")' in scene("rank_0_alone", "warnings")[0][0]
    assert_shared_out(together, KEPT)


def test_a_rank_that_comes_late_changes_nothing(scene):
    assert scene("rank_0_is_late") == [epochs[0] for epochs in scene("filter_")]
    assert scene("rank_0_is_late", "warnings") == [[], [], []]


def test_ranks_find_each_other_again_after_one_has_looked_at_a_first_batch(scene):
    ranks = scene("rank_0_looks_first")
    taken = list(itertools.chain(*ranks))
    assert (len(set(map(len, ranks))), len(set(taken))) == (1, len(taken))


def test_a_dataloaders_workers_divide_their_ranks_share_and_keep_step(scene):
    direct, through_workers, filtered = zip(*scene("dataloader_workers"), strict=True)
    assert_shared_out(through_workers, range(100))
    assert through_workers == direct
    taken = list(itertools.chain(*filtered))
    assert len(set(map(len, filtered))) == 1
    assert len(KEPT) - 3 * 2 < len(set(taken) & KEPT) == len(taken)
    assert scene("spawned_dataloader_worker")[1] == [1, 4, 7, 10]


def test_who_takes_whose_value_does_not_depend_on_how_far_ranks_have_read():
    rng = random.Random(0)
    for step in range(500):
        totals = [rng.choice([0, 0, 1, 2, 3, 9]) for _ in range(rng.randint(2, 7))]
        owners = owners_of_step(totals, [True] * len(totals), step)
        assert bool(owners) == (sum(totals) >= len(totals))
        assert all(owners.count(rank) <= total for rank, total in enumerate(totals))
        counts = [rng.randint(min(1, total), total) for total in totals]
        ended = [
            count == total and (not count or rng.random() < 0.5) for count, total in zip(counts, totals, strict=True)
        ]
        assert owners_of_step(counts, ended, step) in (None, owners)


@pytest.mark.filterwarnings("ignore:The data ran out")
def test_another_ranks_state_resumes_a_loader_with_a_step_count():
    def loader(rank):
        return hr.items(range(40)).shard(rank, 2).filter(lambda n: n % 2 == 0 or n % 5 == 0).loader(steps=9)

    first, whole = loader(0), list(loader(1))
    for step, _ in enumerate(first, 1):
        (second := loader(1)).load_state_dict(first.state_dict())
        assert list(second) == whole[step:]


def test_accelerate_under_torchrun_trains_on_every_packed_token_once_in_each_epoch(tmp_path):
    pytest.importorskip("accelerate")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    epochs = list(zip(*run("accelerate_job.py", tmp_path, torchrun), strict=True))
    for ranks in epochs:
        assert_shared_out(ranks, [100 * n + at for n in range(40) for at in range(4 if n % 2 else 12)])
    assert (len(epochs[0]), epochs[0] != epochs[1]) == (2, True)


def test_lightning_trains_two_ranks_in_step_and_resumes_them_from_the_first_ones_checkpoint(tmp_path):
    if not importlib.util.find_spec("lightning"):
        pytest.skip("it needs lightning")
    ranks = run("lightning_job.py", tmp_path)
    for rank in ranks:
        assert rank["reloaded"] == rank["filtered"][0]
    for name, rows in (("plain", range(40)), ("filtered", [*range(0, 40, 2), 5, 15, 25, 35])):
        for epoch in range(4):
            assert_shared_out([list(itertools.chain(*rank[name][0][epoch])) for rank in ranks], rows)
        for whole, after_3, after_5, after_last, after_end in (rank[name] for rank in ranks):
            assert after_3 == [[], whole[1][3:], *whole[2:]]
            assert after_5 == [[], whole[1][5:], *whole[2:]]
            assert after_last == after_end == [[], [], *whole[2:]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_length", [False, True])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
def test_lightning_validates_with_a_loader_and_resumes_from_its_checkpoints(tmp_path, has_length, limit):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch, _):
            self.seen.append(batch.tolist())
            return self.layer.weight.sum()

        def validation_step(self, batch, _):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def train(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint
        saving = [
            saver(tmp_path, "{epoch}", save_top_k=-1),
            saver(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2),
        ]
        trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=saving, **limit)
        trainer.fit(model := Model(), pipeline.loader(), pipeline.loader(), ckpt_path=checkpoint)
        return model.seen

    rows = hr.items(range(6)).shuffle(0)
    pipeline = (rows if has_length else rows.filter(lambda _: True)).batch(2)
    with pipeline.loader() as loader:
        expected = [batch.tolist() for _ in range(3) for batch in loader]
    assert train() == expected
    assert train(tmp_path / "epoch=0.ckpt") == expected[3:]
    assert train(tmp_path / "step=2.ckpt") == expected[2:]
