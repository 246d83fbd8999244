"""A `transformers.Trainer` that is only handed a loader resumes too, by passing over the batches that it has had."""

import pytest

import headrace as hr

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": (self.weight * x).mean()}


class PlainTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset


def test_it_sees_the_batches_that_were_left_in_any_epoch(tmp_path):
    def train(checkpoint):
        settings = {"num_train_epochs": 3, "save_steps": 5, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
        with hr.items([{"x": x} for x in range(40)]).shuffle().shard().batch(4).loader(format="torch") as loader:
            trainer = PlainTrainer(Model(), transformers.TrainingArguments(tmp_path, **settings), train_dataset=loader)
            trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model.seen

    whole = train(None)
    assert (len(whole), whole[:10] != whole[10:20]) == (30, True)
    for step in (5, 10, 15):
        assert train(str(tmp_path / f"checkpoint-{step}")) == whole[step:]
