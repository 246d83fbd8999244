"""The stage behind `tokenize`: many texts in one call to the tokenizer, which computes on threads of its own."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.datasets.batching import field_of
from headrace.engine.plan import Stage
from headrace.errors import InputError, UsageError
from headrace.system.extras import need

TOKENS = "input_ids"
_TASK_SECONDS = 0.1  # Each call wakes the tokenizer's threads, and ends with them spinning for want of work.


def tokenizing_stage(name: str, tokenizer: Any, column: Any, max_length: int | None, *, keep_text: bool) -> Stage:
    """Return the stage. It has its own copy of the tokenizer, whose settings therefore cannot change under it."""
    own = _own_copy(tokenizer, max_length)
    version = hashlib.sha256(f"{own.to_str()} {own.encode_special_tokens} {column!r} {keep_text}".encode()).hexdigest()
    function = Tokenize(own, column, keep_text=keep_text)
    return Stage(
        name,
        function,
        memory=0,
        executor="thread",
        builtin=True,
        version=version,
        is_vectorized=True,
        least_task_seconds=_TASK_SECONDS,
    )


class Tokenize:
    """A function from a list of rows to a list of rows that have `input_ids`."""

    def __init__(self, tokenizer: Any, column: Any, *, keep_text: bool) -> None:
        self._tokenizer, self._column, self._keep_text = tokenizer, column, keep_text
        self._splits_special_tokens = tokenizer.encode_special_tokens

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tokenizer.encode_special_tokens = self._splits_special_tokens  # It is no part of a tokenizer's pickle.

    def __call__(self, rows: Sequence[Any]) -> list[dict[Any, Any]]:
        texts = [row if isinstance(row, str) else field_of(row, self._column, "tokenize") for row in rows]
        if odd := [text for text in texts if not isinstance(text, str)]:
            raise TypeError(f"column {self._column!r} holds {odd[0]!r:.60}, which is no text. Filter such rows out")
        encodings = self._tokenizer.encode_batch_fast(texts)
        return [self._row(row, encoding.ids) for row, encoding in zip(rows, encodings, strict=True)]

    def _row(self, row: Any, tokens: list[int]) -> dict[Any, Any]:
        row = row if isinstance(row, Mapping) else {self._column: row} if isinstance(row, str) else dict(enumerate(row))
        return {name: value for name, value in row.items() if self._keep_text or name != self._column} | {
            TOKENS: tokens
        }


def _own_copy(tokenizer: Any, max_length: int | None) -> Any:
    """Return a `tokenizers.Tokenizer` that gives the ids which a plain call of `tokenizer` does, and pads nothing."""
    kind = need("tokenizers", "tokenizers", "tokenize").Tokenizer
    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = _loaded(kind, os.fspath(tokenizer))
        tokenizer.no_truncation()
    if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", tokenizer), kind):
        raise UsageError(
            f"tokenize needs a name, a tokenizers.Tokenizer or a fast one of transformers, and got a "
            f"{type(tokenizer).__name__}. Call any other in a map."
        )
    own = kind.from_str(backend.to_str())
    own.encode_special_tokens = getattr(tokenizer, "split_special_tokens", backend.encode_special_tokens)
    own.no_padding()
    if max_length is not None:
        own.enable_truncation(max_length, direction=getattr(tokenizer, "truncation_side", "right"))
    elif backend is not tokenizer:  # It holds whatever its last call asked for.
        own.no_truncation()
    return own


def _loaded(kind: Any, name: str) -> Any:
    path = os.path.expanduser(name)
    try:
        if os.path.exists(path):
            return kind.from_file(os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path)
        return kind.from_pretrained(name)
    except Exception as error:
        raise InputError(
            f"The tokenizer {name!r} cannot be loaded ({' '.join(str(error).split())}). Give a model's name "
            "on the Hugging Face Hub, a tokenizer.json or its folder, or a tokenizer that you have loaded."
        ) from error
