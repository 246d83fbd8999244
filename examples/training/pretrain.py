"""Pretrains a tiny GPT-2 from .jsonl.zst shards. Kill it at any time: the same command resumes, to the same loss.

    torchrun --nproc-per-node 2 pretrain.py FOLDER

It makes up a small corpus and trains a tokenizer on it, so nothing is downloaded.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
import zstandard

import headrace as hr
from headrace.trainer import Trainer

LENGTH, END = 32, 0
WORDS = [["the river", "a wheel", "the miller"], ["turns", "feeds", "floods"], ["the mill.", "a stone.", "the race."]]


def write_corpus(folder):
    rng, tokenizer = random.Random(0), tokenizers.ByteLevelBPETokenizer()
    texts = [" ".join(rng.choice(each) for each in WORDS * rng.randint(1, 9)) for _ in range(2000)]
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for shard in range(4):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[shard::4])
        (folder / "corpus" / f"{shard}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    tokenizer.train_from_iterator(texts, 320, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def with_labels(batch):
    tokens = batch["input_ids"].astype("int64")
    return {"input_ids": tokens, "labels": tokens}


folder = Path(sys.argv[1])
arguments = transformers.TrainingArguments(
    folder / "model",
    max_steps=120,
    save_steps=20,
    logging_steps=20,
    learning_rate=0.003,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
    disable_tqdm=True,
)
with arguments.main_process_first():  # A finished write is not done again.
    if not (folder / "tokenizer.json").exists():
        write_corpus(folder)
    hr.records(folder / "corpus").tokenize(folder / "tokenizer.json").write(folder / "tokens.arrow")

train, valid = hr.records(folder / "tokens.arrow").pack(LENGTH, column="input_ids", separator=END).split([0.95, 0.05])
transformers.set_seed(0)
sizes = {"vocab_size": 320, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
trainer = Trainer(
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=END, eos_token_id=END)),
    arguments,
    train_dataset=train.shuffle(seed=0).shard().batch(16).map(with_labels).loader(format="torch"),
    eval_dataset=valid.shard(mode="eval").batch(16).map(with_labels).loader(format="torch"),
)
trainer.train(resume_from_checkpoint=any(folder.glob("model/*/trainer_state.json")))
loss = trainer.evaluate()["eval_loss"]
trainer.accelerator.print(f"validation loss {loss:.6f}")
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
