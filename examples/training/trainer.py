"""The Hugging Face Trainer, in one process or in several under Accelerate.

    torchrun --nproc-per-node 2 trainer.py FOLDER

Accelerate shards the DataLoaders that the Trainer makes. A loader that is handed over whole is left alone, so the data
is sharded once, by `shard()`.
"""

import sys
from pathlib import Path

import torch
import transformers
from corpus import Classifier, write_corpus

import headrace as hr
from headrace.trainer import Trainer

folder = Path(sys.argv[1])
arguments = transformers.TrainingArguments(
    folder / "model",
    num_train_epochs=3,
    learning_rate=0.1,
    use_cpu=not torch.cuda.is_available(),
    save_strategy="no",
    report_to="none",
)
with arguments.main_process_first():
    if not (corpus := folder / "corpus.parquet").exists():
        write_corpus(corpus)

model = Classifier()
with hr.records(corpus).shuffle(seed=0).shard().batch(32, pad=0).loader(format="torch") as loader:
    trainer = Trainer(model, arguments, train_dataset=loader)
    result = trainer.train()

seen = trainer.accelerator.reduce(model.seen.to(arguments.device), "sum")
trainer.accelerator.print(f"loss {result.training_loss:.9f}, each row seen {seen.min()} to {seen.max()} times")
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
