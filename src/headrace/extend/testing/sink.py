"""The conformance suite for `Sink`."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from headrace.checkpoint.sink import Sink, Stored

Value = TypeVar("Value")
_STORED = Stored({"input": "a", "steps": "b"}, {})


def check_sink(
    make: Callable[[Path], Sink[Value]],
    name: str,
    values: Callable[[], Mapping[str, Value]],
    read: Callable[[Path], object] | None = None,
) -> None:
    """Check that a sink's output depends on its keys and values alone, however a job comes to write them.

    `make` is the sink's class, or a function that makes one for a path. `name` is a name for the output. `values`
    returns two or more keys with their values. `read` returns what an output holds, and by default that is its bytes.
    """
    keys = list(values())
    assert len(keys) > 1, "Give at least two values."

    def output(*attempts: Sequence[str], threads: int = 1, commits: int = 1) -> object:
        with tempfile.TemporaryDirectory() as place:
            path, folder = Path(os.path.realpath(place), name), Path(os.path.realpath(place), "staging")
            folder.mkdir()
            for written in attempts:
                with contextlib.closing(sink := make(path)), ThreadPoolExecutor(threads) as pool:
                    sink.open(folder, durable=False)
                    list(pool.map(sink.write, written, [values()[key] for key in written]))
                    sink.flush()
            assert make(path).holds(folder, keys), "holds denies keys that were written."
            for _ in range(commits):
                with contextlib.closing(sink := make(path)):
                    sink.open(folder, durable=False)
                    sink.commit(_STORED)
                    sink.close()
            assert os.listdir(place) == [folder.name], "The sink wrote outside its folder."
            assert sink.names[-1] == path.name, "names must end with the output's own name."
            assert (folder / path.name).exists(), "commit left nothing at folder / path.name."
            for each in (each for each in sink.names if (folder / each).exists()):
                (folder / each).rename(path.with_name(each))
            stored = make(path).stored()
            assert not stored or not stored.damage, f"stored finds a new output damaged: {stored and stored.damage}."
            assert not stored or stored.fingerprint == _STORED.fingerprint, "stored differs from what commit got."
            return (read or _bytes_in)(path)

    expected = output(keys)
    assert output(keys[::-1]) == expected, "The output depends on the order of the writes."
    assert output(keys, keys[:1]) == expected, "Writing a key again changes the output."
    assert output(keys[1:], keys[:1]) == expected, "The output depends on which instance wrote which key."
    assert output(sorted(keys * 2), threads=4) == expected, "Writing from several threads changes the output."
    assert output(keys, commits=2) == expected, "Committing again changes the output."


def _bytes_in(path: Path) -> dict[Path, bytes]:
    return {file.relative_to(path): file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}
