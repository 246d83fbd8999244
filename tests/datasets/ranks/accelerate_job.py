"""An Accelerate loop under torchrun. Each rank writes the tokens that it trained on to FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import headrace as hr

rows = [{"tokens": list(range(100 * n, 100 * n + (4 if n % 2 else 12)))} for n in range(40)]
loader = hr.items(rows).shard().shuffle(0).pack(4, column="tokens").batch(2).loader(format="torch")
accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0), loader)

epochs = []
for _ in range(2):
    epochs.append([])
    for batch in loader:
        accelerator.backward(model(batch["tokens"].float()).sum())
        optimizer.step()
        epochs[-1] += batch["tokens"].flatten().tolist()
(Path(sys.argv[1]) / f"{accelerator.process_index}.json").write_text(json.dumps(epochs))
del model, optimizer
accelerator.free_memory()
accelerator.wait_for_everyone()
accelerator.end_training()
