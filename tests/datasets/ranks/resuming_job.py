"""Trains under the framework that FRAMEWORK names, resumes from each of its checkpoints, and then evaluates.

Each rank writes the batches of every run, and the rows that the evaluation counted, to FOLDER/RANK.json.
"""

import json
import os
import sys
from pathlib import Path

import torch

import headrace as hr

FOLDER, RANKS, STEPS = Path(sys.argv[1]), int(os.environ.get("WORLD_SIZE", "1")), 10
ROWS = hr.items([{"labels": row} for row in range(14 * RANKS)])
PIPELINES = {
    "counted": ROWS.shuffle(0).shard().batch(3),
    "filtered": ROWS.shuffle(0).shard().filter(lambda row: row["labels"] % 5).batch(3),
    "streamed": hr.stream(lambda: ({"labels": row} for row in range(12 * RANKS))).shard().shuffle(0, window=4).batch(3),
}
EVALUATED = hr.items([{"labels": row} for row in range(13)]).shard(mode="eval").batch(3)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, labels):
        self.seen.append(labels.tolist())
        return {"loss": (self.weight * labels).mean(), "logits": labels.float()}


def with_transformers(loader, folder, start, accumulated=1):
    import transformers

    from headrace.trainer import Trainer

    counted = []
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS // accumulated,
        gradient_accumulation_steps=accumulated,
        save_steps=1,
        learning_rate=0,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model := Model(),
        arguments,
        train_dataset=loader,
        eval_dataset=EVALUATED.loader(format="torch"),
        compute_metrics=lambda found: counted.extend(found.label_ids.tolist()) or {},
    )
    trainer.train(resume_from_checkpoint=str(folder / f"checkpoint-{start}") if start else None)
    seen = model.seen.copy()
    assert abs(trainer.evaluate()["eval_loss"] - 6) < 1e-5  # The mean of the rows.
    return seen, counted


def with_lightning(loader, folder, start, steps=STEPS):
    import lightning
    import torchmetrics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.counted, self.mean = Model(), [], torchmetrics.MeanMetric()

        def training_step(self, batch, _):
            return self.model(**batch)

        def validation_step(self, batch, _):
            self.counted += batch["labels"].tolist()
            self.mean.update(batch["labels"])
            self.log("mean", self.mean)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=1, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu", devices=RANKS, max_steps=steps, callbacks=saver, logger=False, enable_progress_bar=False
    )
    trainer.fit(module := Module(), loader, ckpt_path=folder / f"step={start}.ckpt" if start else None)
    (metrics,) = trainer.validate(module, EVALUATED.loader(format="torch"), verbose=False)
    assert abs(metrics["mean"] - 6) < 1e-5
    return module.model.seen, module.counted


def with_accelerate(loader, folder, start):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    accelerator.register_for_checkpointing(loader)
    if start:
        accelerator.load_state(folder / str(start))
    while start + len(model.seen) < STEPS:
        for batch in loader:
            accelerator.backward(prepared(**batch)["loss"])
            optimizer.step()
            accelerator.save_state(folder / str(step := start + len(model.seen)))
            accelerator.wait_for_everyone()
            if step == STEPS:
                break
    rows = [row for batch in EVALUATED for row in batch["labels"].tolist()]
    return model.seen, accelerator.gather_for_metrics(rows, use_gather_object=True)


train, results = globals()[f"with_{os.environ['FRAMEWORK']}"], {}
for name, pipeline in PIPELINES.items():
    runs = [train(pipeline.loader(format="torch"), FOLDER / name, start) for start in range(STEPS)]
    results[name] = {"runs": [seen for seen, _ in runs], "counted": runs[0][1]}
    if train is with_transformers:
        results[name]["accumulated"] = [
            train(pipeline.loader(format="torch"), FOLDER / "2", at, 2)[0] for at in range(5)
        ]
    if train is with_lightning:  # A run that has stopped at its limit is given a higher one.
        stages = zip((0, 3, 4, 5, 7), (3, 4, 5, 7, STEPS), strict=True)
        results[name]["extended"] = [train(pipeline.loader(format="torch"), FOLDER / "2", *each)[0] for each in stages]
    with pipeline.loader() as plain:
        results[name]["epochs"] = [batch["labels"].tolist() for _ in range(4) for batch in plain]
(FOLDER / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
