"""Text, a tokenizer for it, and the peers that tokenise it and read its tokens."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

END = "<|endoftext|>"
END_ID = 0


def make_texts(count: int) -> list[str]:
    """Return documents of about 2 kB, whose lengths are log-normal and whose words follow Zipf's law."""
    rng = np.random.default_rng(0)
    syllables = [first + vowel + last for first in "bdfghklmnprstvw" for vowel in "aeiou" for last in ("", *"nrst")]
    words = ["".join(syllables[at] for at in rng.integers(len(syllables), size=1 + n % 3)) for n in range(50_000)]
    words[3:7] = ["so,", "it.", "né", "end.\n"]
    weights, ends = 1 / np.arange(1, len(words) + 1), np.cumsum(rng.lognormal(5.3, 0.9, count).astype(int) + 1)
    drawn = np.array(words, object)[rng.choice(len(words), ends[-1], p=weights / weights.sum())]
    return [" ".join(document) for document in np.split(drawn, ends[:-1])]


def train_tokenizer(texts: list[str]):
    """Return a byte-level BPE tokenizer, as GPT-2's is, that ends each document with `END`."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    tokenizer, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=8192, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, END_ID)])
    return tokenizer


def write_shards(texts: list[str], folder: Path, shards: int) -> Path:
    folder.mkdir()
    for number in range(shards):
        part = texts[number * len(texts) // shards : (number + 1) * len(texts) // shards]
        (folder / f"{number:03}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
    return folder


class MemmapBatches:
    """Shuffled batches of int64 from a flat file of tokens, by one indexing of its rows or by a copy of each row."""

    def __init__(self, path: Path, length: int, size: int, *, by_row: bool) -> None:
        tokens = np.asarray(np.memmap(path, np.uint16, "r"))  # A plain array is quicker to slice than a memmap.
        self._rows = tokens[: len(tokens) // length * length].reshape(-1, length)
        self._size, self._by_row, self._rng = size, by_row, np.random.default_rng(0)

    def __iter__(self):
        rows, order = self._rows, self._rng.permutation(len(self._rows))
        for start in range(0, len(order), self._size):
            chosen = order[start : start + self._size]
            if self._by_row:
                yield np.stack([rows[at] for at in chosen.tolist()], dtype=np.int64)
            else:
                yield rows[chosen].astype(np.int64)


def write_litdata(tokens: np.ndarray, folder: Path, length: int) -> None:
    """Store whole rows in each item, since litdata drops what is left at the end of a chunk."""
    from litdata.streaming import Cache, TokensLoader

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=8192 * length, item_loader=TokensLoader())
    for index, start in enumerate(range(0, len(tokens), 64 * length)):
        cache[index] = tokens[start : start + 64 * length]
    cache.done()
    cache.merge()


def litdata_batches(folder: Path, length: int, size: int, workers: int):
    import litdata
    from litdata.streaming import TokensLoader

    rows = litdata.StreamingDataset(str(folder), item_loader=TokensLoader(length), shuffle=True, drop_last=False)
    return litdata.StreamingDataLoader(rows, batch_size=size, collate_fn=_widened, num_workers=workers)


def _widened(rows):
    return np.stack(rows, dtype=np.int64)


def store_by_datatrove(shards: Path, tokenizer: Path, target: Path, *, workers: int, batch: int) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    steps = [
        JsonlReader(str(shards), add_file_path=False),
        DocumentTokenizer(str(target), str(tokenizer), batch_size=batch, shuffle_documents=False),
    ]
    LocalPipelineExecutor(steps, workers, logging_dir=str(target / "logs"), start_method="fork").run()


def stored_by_datatrove(target: Path) -> list[list[int]]:
    parts = (
        np.split(np.fromfile(path, "<u2"), np.fromfile(f"{path}.index", "<i8")[:-1]) for path in target.glob("*.ds")
    )
    return [document.tolist() for part in parts for document in part]


def store_by_datasets(shards: Path, tokenizer: Path, target: Path, *, workers: int, batch: int) -> None:
    """The file that `map` caches is the output, so nothing is saved a second time."""
    import datasets
    from tokenizers import Tokenizer

    datasets.disable_progress_bars()
    loaded = Tokenizer.from_file(str(tokenizer))
    datasets.Dataset.from_json(sorted(map(str, shards.iterdir())), cache_dir=str(target / "cache")).map(
        lambda texts: {"input_ids": [np.array(each.ids, np.uint16) for each in loaded.encode_batch_fast(texts)]},
        input_columns="text",
        remove_columns="text",
        batched=True,
        batch_size=batch,
        num_proc=workers if workers > 1 else None,
        features=datasets.Features({"input_ids": datasets.List(datasets.Value("uint16"))}),
        cache_file_name=str(target / "tokens.arrow"),
        new_fingerprint="tokens",
    )


def stored_by_datasets(target: Path) -> list[list[int]]:
    tables = (pa.ipc.open_stream(path).read_all() for path in target.glob("*.arrow"))
    return [document for table in tables for document in table["input_ids"].to_pylist()]
