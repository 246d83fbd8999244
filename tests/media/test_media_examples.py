"""The examples for images and audio, run as a user would, with tiny models of random weights."""

import os
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import headrace as hr
from tests.support import ROOT, started, wait_until

transformers = pytest.importorskip("transformers")


def run(script, *arguments, killed_when=None):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with started(sys.executable, ROOT / "examples" / "media" / script, *arguments, env=environment) as process:
        if killed_when:
            wait_until(lambda: killed_when() or process.poll() is not None, 200)
            assert process.poll() is None, process.communicate()
            return None
        printed, errors = process.communicate()
        assert process.returncode == 0, errors
    return printed


def test_a_resnet_learns_from_folders_and_from_tars_and_resumes_to_the_same_weights(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 4)):
        for label, number in np.ndindex(3, count):
            (folder := tmp_path / "colours" / split / str(label)).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(99, size=(40, 50, 3)) + 150 * np.eye(3)[label]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")
        hr.records(tmp_path / "colours", split=split).write(tmp_path / "tars" / f"{split}-{{shard}}.tar")
    sizes = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    transformers.set_seed(0)
    transformers.ResNetForImageClassification(sizes).save_pretrained(tmp_path / "resnet")
    options = [
        "--model",
        tmp_path / "resnet",
        "--size=32",
        "--batch=16",
        "--epochs=15",
        "--rate=0.005",
        "--save-every=5",
    ]
    assert run("finetune.py", tmp_path / "colours", tmp_path / "whole", *options).startswith("12 of 12")
    from_tars = [tmp_path / "tars", tmp_path / "killed", *options, "--image=jpg", "--label=cls"]
    run("finetune.py", *from_tars, killed_when=(tmp_path / "killed" / "checkpoint.pt").exists)
    assert not (tmp_path / "killed" / "model").exists()
    assert run("finetune.py", *from_tars).startswith("12 of 12")
    assert len({(tmp_path / name / "model" / "model.safetensors").read_bytes() for name in ("whole", "killed")}) == 1


def test_a_transcription_that_is_killed_resumes_and_has_each_file_once(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    (tmp_path / "talks").mkdir()
    for number in range(40):
        soundfile.write(tmp_path / "talks" / f"{number:02}.flac", np.sin(np.arange(2205 * (1 + number))) / 2, 22050)
    tokenizer = transformers.WhisperTokenizer({"<|endoftext|>": 0, "<|startoftranscript|>": 1, "a": 2, "b": 3}, [])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer).save_pretrained(tmp_path / "model")
    sizes = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    settings = transformers.WhisperConfig(vocab_size=4, d_model=8, begin_suppress_tokens=None, **sizes, **tokens)
    transformers.WhisperForConditionalGeneration(settings).save_pretrained(tmp_path / "model")
    command = ["transcribe.py", tmp_path / "talks", tmp_path / "texts.parquet", "--model", tmp_path / "model"]
    run(*command, killed_when=lambda: len(list(tmp_path.glob("texts.parquet.partial/**/.fragments/*"))) > 20)
    assert int(re.search(r"(\d+) tasks were found finished", run(*command))[1]) > 0
    rows = pq.read_table(tmp_path / "texts.parquet").to_pylist()
    assert [(row["path"], row["seconds"]) for row in rows] == [(f"{n:02}.flac", (n + 1) / 10) for n in range(40)]
