"""The files of datatrove's own writers are read to the tokens and the documents that it was given."""

import numpy as np
import pytest

import headrace as hr

tokenizers = pytest.importorskip("tokenizers")
writers = pytest.importorskip("datatrove.pipeline.tokens")


@pytest.fixture(params=[500, 70_000], ids=["two bytes", "four bytes"])
def write(request, tmp_path):
    """Give a function that has a writer store two ranks' documents in `out`, and returns their tokens."""
    from datatrove.data import Document

    words = {str(number): number for number in range(request.param)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, request.param, number % 30).tolist() for number in range(200)]

    def write(kind, *, eos_token="0", ranks=None, **settings):
        for rank, part in enumerate(ranks or (documents[:120], documents[120:])):
            writer = kind(str(tmp_path / "out"), tokenizer_name_or_path=path, eos_token=eos_token, **settings)
            writer.run([Document(" ".join(map(str, each)), str(at)) for at, each in enumerate(part)], rank)
        return [each + [0] * bool(eos_token) for part in ranks or [documents] for each in part]

    return write


def read(source):
    return [row["input_ids"] for row in hr.records(source)]


WRITERS = pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DocumentTokenizer", {"shuffle_documents": False}),
        ("DocumentTokenizer", {"shuffle_documents": False, "save_loss_metadata": True, "save_filename": "web.v1"}),
        ("MegatronDocumentTokenizer", {}),
        ("MegatronDocumentTokenizer", {"save_filename": "web.v1"}),
    ],
)


@WRITERS
@pytest.mark.parametrize("eos_token", ["0", None])
def test_documents_are_read_and_packed_as_they_were_written(write, kind, settings, eos_token, tmp_path):
    expected = write(getattr(writers, kind), eos_token=eos_token, **settings)
    pattern = "*.ds" if kind == "DocumentTokenizer" else "*.bin"
    assert read(tmp_path / "out") == read(tmp_path / "out" / pattern) == expected
    tokens = [token for document in expected for token in document]
    (batch,) = hr.records(tmp_path / "out").pack(16, column="input_ids").batch(1000)
    assert batch["input_ids"].ravel().tolist() == tokens[: len(tokens) // 16 * 16]


@WRITERS
def test_a_rank_that_had_no_documents_adds_no_rows(write, kind, settings, tmp_path):
    expected = write(getattr(writers, kind), ranks=[[], [[3, 4], [5]], []], **settings)
    assert read(tmp_path / "out") == expected


def test_shuffled_documents_in_many_files_are_each_read_once(write, tmp_path):
    expected = write(writers.DocumentTokenizer, max_tokens_per_file=10, seed=0)
    assert sorted(read(tmp_path / "out")) == sorted(expected)


def test_shuffled_chunks_are_read_as_datatrove_reads_them(write, tmp_path):
    write(writers.DocumentTokenizer, shuffle_chunk_size=16, seed=0)
    expected = []
    for path in sorted((tmp_path / "out").glob("*.ds")):
        width = path.with_suffix(".ds.metadata").read_text().splitlines()[0].rpartition("|")[2]
        parts = np.split(np.fromfile(path, f"<u{width}"), np.fromfile(f"{path}.index", "<i8")[:-1])
        expected += [part.tolist() for part in parts]
    assert read(tmp_path / "out") == expected


def test_without_an_index_the_metadata_tells_the_type(write, tmp_path):
    expected = write(writers.DocumentTokenizer, shuffle_documents=False, save_index=False)
    assert np.concatenate(read(tmp_path / "out")).tolist() == np.concatenate(expected).tolist()
