"""Runs the manual's code. Each page becomes one script, whose line numbers are the page's, in a folder of its own.

Python blocks share their names, and `headrace` lines run between them. `preludes.py` supplies what they assume.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.docs import preludes
from tests.docs.pages import PAGES, blocks
from tests.servers import s3
from tests.support import ROOT

SHELLS, NOT_CODE = ("sh", "console"), ("text", "toml", "json")

# Blocks that are only compiled, by page and a text in them.
NOT_RUN = {("recordings", "run_kilosort("): "Kilosort is no dependency of the tests, and wants a GPU"}
if not find_spec("grain"):
    NOT_RUN["from-grain", "import grain"] = "Grain comes with the benchmark extra only"

NEEDS = {
    "audio": ["soundfile", "soxr"],
    "clusters": ["distributed"],
    "from-dataloader": ["torch"],
    "from-grain": ["array_record"],
    "spikeinterface": ["spikeinterface"],
    "tokens": ["tokenizers"],
    "trainers": ["accelerate", "lightning", "transformers"],
    "training": ["torch"],
}

# What is changed on every page, so that it needs no scheduler, no GPU and little time.
CHANGES = {
    r"headrace submit ": r"\g<0>--dry-run --scheduler slurm ",
    r"from dask_jobqueue import SLURMCluster": "SLURMCluster = preludes.cluster_on_loopback",
    r"(gpus=1\)(?:.|\n\s+\.)*write_each\(.*)\)": r"\1, gpus=1)",
    r"(map\(process\)\.write_each\(.*)\)": r"\1, gpus=1)",
    r"s3://bucket/": f"s3://{s3.BUCKET}/",
    r"headrace demo": r"\g<0> --seconds 1",
    r"headrace doctor": r"\g<0> --seconds 0",
}


def commands(block):
    """The `headrace` lines, each after the `export`s before it, by their line in the block."""
    prompt, exports = r"\$ " * (block.language == "console"), ""
    for found in re.finditer(rf"^{prompt}(?:exec )?((headrace|export) (?:\\\n|.)*)", block.text, re.MULTILINE):
        if found[2] == "export":
            exports += f"{found[1]}\n"
        else:
            yield block.text.count("\n", 0, found.start()), exports + found[1]


def changed(text):
    for pattern, replacement in CHANGES.items():
        text = re.sub(pattern, replacement, text)
    return text


def code_of(name):
    """By line."""
    lines = {}
    for block in blocks(PAGES[name]):
        if block.language in SHELLS:
            lines |= {block.line + at: f"preludes.shell({changed(command)!r})" for at, command in commands(block)}
        elif block.language == "python" and not any(page == name and text in block.text for page, text in NOT_RUN):
            lines |= dict(enumerate(changed(block.text).splitlines(), block.line))
    return lines


@contextlib.contextmanager
def servers(code, folder):
    """Gives the variables that lead to them."""
    if "s3://" not in code:
        yield {}
        return
    with s3.seaweed(folder) as server:
        yield s3.environment(f"http://127.0.0.1:{server.port}", folder)


@pytest.mark.parametrize("name", [name for name in PAGES if code_of(name)])
def test_the_pages_code_runs(name, tmp_path, tmp_path_factory):
    for module in NEEDS.get(name, []):
        if not find_spec(module):
            pytest.skip(f"{module} is not installed")
    lines = code_of(name) | {0: f"from tests.docs import preludes; preludes.prepare({name!r}, globals())"}
    code = "".join(lines.get(number, "") + "\n" for number in range(max(lines) + 1))
    script = tmp_path / f"{name}.md.py"
    script.write_text(f"{code}preludes.check()\n")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("AWS_", "FSSPEC_"))}
    environment |= {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with servers(code, tmp_path_factory.mktemp("servers")) as variables:
        result = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", PAGES)
def test_every_block_names_its_language_and_python_compiles(name):
    for block in blocks(PAGES[name]):
        assert block.language in ("python", *SHELLS, *NOT_CODE), f"line {block.line}"
        if block.language == "python":
            compile("\n" * block.line + block.text, PAGES[name], "exec")


def test_no_exception_outlives_what_it_was_made_for():
    texts = {name: [block.text for block in blocks(page)] for name, page in PAGES.items()}
    assert [key for key in NOT_RUN if not any(key[1] in text for text in texts[key[0]])] == []
    assert [it for it in CHANGES if not any(re.search(it, text) for each in texts.values() for text in each)] == []
    assert {*NEEDS, *preludes.PRELUDES} <= set(PAGES)
