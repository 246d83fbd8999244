"""Lightning starts a second rank by itself. Each trains, resumes from checkpoints, and writes FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import lightning
import torch

import headrace as hr

folder = Path(sys.argv[1])


class Model(lightning.LightningModule):
    def __init__(self, saves):
        super().__init__()
        self.saves = saves
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}

    def training_step(self, batch, _):
        self.seen.setdefault(self.current_epoch, []).append(batch.tolist())
        return (self.weight * batch).mean()

    def on_train_batch_end(self, outputs, batch, index):
        if self.saves and self.current_epoch == 1 and (index in (2, 4) or self.trainer.is_last_batch):
            self.trainer.save_checkpoint(folder / f"{'last' if self.trainer.is_last_batch else index}.ckpt")

    def on_train_epoch_end(self):
        if self.saves and self.current_epoch == 1:
            self.trainer.save_checkpoint(folder / "end.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def train(pipeline, checkpoint=None, reload=False):
    model, batches = Model(not checkpoint), pipeline.batch(2, drop_last=True)
    loader = batches.loader(format="torch")  # Before rank 0 has a rank.
    if reload:
        loader, model.train_dataloader = None, lambda: batches.loader(format="torch")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=4,
        reload_dataloaders_every_n_epochs=int(reload),
        **quiet,
    )
    trainer.fit(model, loader, ckpt_path=checkpoint and folder / f"{checkpoint}.ckpt")
    return [model.seen.get(epoch, []) for epoch in range(4)]


rows = hr.items(range(40)).shard().shuffle(0)
pipelines = {"filtered": rows.filter(lambda row: row % 2 == 0 or row % 5 == 0), "plain": rows}
seen = {name: [train(each, start) for start in (None, "2", "4", "last", "end")] for name, each in pipelines.items()}
seen["reloaded"] = train(pipelines["filtered"], reload=True)
(folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
