"""`headrace submit`, short of a scheduler: its scripts are run by bash, with the variables that each one documents."""

import json
import os
import signal
import subprocess
import sys

import pytest

from headrace.cli.main import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the scripts are for bash")

AWKWARD = [
    "",
    " ",
    "it's",
    '"',
    "$(touch x) `touch x` $HOME",
    "%j",
    "a\n#SBATCH --time=1\n#$ -q b\r\n\\n'",
    "é\udcff",
    "--",
]
PRINTING = "import json, os, sys; from headrace.system.batch_schedulers import array_part as p; "
PRINTING += "print(json.dumps([p(os.environ), os.getcwd(), os.environ['PATH'], sys.argv[1:]]))"


@pytest.fixture
def submit(capsys, monkeypatch, tmp_path, tmp_path_factory):
    """In this process, with nothing but Python on the PATH."""
    monkeypatch.setattr("warnings.showwarning", None)
    (programs := tmp_path_factory.mktemp("bin")).joinpath("python").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(options, *command):
        try:
            code = main(["submit", *(options.split() if isinstance(options, str) else options), "--", *command])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    yield run
    signal.signal(signal.SIGTERM, handler)


def options_in(script, prefix):
    return {line.removeprefix(f"{prefix} ") for line in script.splitlines() if line.startswith(prefix)}


ASKED = "--dry-run --parts 20 --cpus 8 --memory 16GB --time 2h --gpus 1 --queue long --account lab --at-once 4 --name c"


def test_slurm_is_asked_for_everything_and_a_dry_run_leaves_nothing(submit, tmp_path):
    code, script, _ = submit(f"{ASKED} --scheduler slurm --logs 5% --option --qos=low", "headrace", "convert", "a", "b")
    expected = "--job-name=c --array=0-19%4 --nodes=1 --ntasks=1 --cpus-per-task=8 --mem=15259M --time=02:00:00 "
    expected += "--gres=gpu:1 --partition=long --account=lab --open-mode=append --signal=B:TERM@60 --qos=low"
    assert options_in(script, "#SBATCH") == {*expected.split(), f"--output={tmp_path}/5%%/c-%A_%a.log"}
    assert (code, script.endswith("headrace convert --part auto a b\n"), os.listdir(tmp_path)) == (0, True, [])


def test_sge_is_asked_for_memory_by_the_slot_and_for_its_warnings(submit, tmp_path):
    options = [*ASKED.split(), "--scheduler=sge", "--pe=omp", "--memory-resource=mem_free", "--option", "-P x"]
    expected = "-N c,-t 1-20,-tc 4,-S /bin/bash,-cwd,-V,-notify,-j y,-pe omp 8,-l mem_free=1908M,-l h_rt=02:00:00,"
    expected += f"-l s_rt=01:59:00,-l gpu=1,-q long,-A lab,-P x,-o {tmp_path}/headrace-logs/c-$JOB_ID.$TASK_ID.log"
    assert options_in(submit(options, "headrace", "convert", "a", "b")[1], "#$") == set(expected.split(","))


@pytest.mark.parametrize(
    ("scheduler", "variables"),
    [  # The fourth task, submitted again by itself, from a task of another scheduler's array.
        ("slurm", "SLURM_JOB_ID=9 SLURM_ARRAY_TASK_ID=3 SLURM_ARRAY_TASK_MIN=3 SLURM_ARRAY_TASK_MAX=3 PBS_ARRAYID=8"),
        ("sge", "JOB_ID=9 SGE_TASK_ID=4 SGE_TASK_FIRST=4 SGE_TASK_LAST=4 SGE_TASK_STEPSIZE=1 LSB_JOBINDEX=8"),
    ],
)
def test_a_task_gets_its_part_its_folder_and_its_arguments_as_text(submit, tmp_path, monkeypatch, scheduler, variables):
    (folder := tmp_path / "$(x) it's\n#$ -q b").mkdir()
    monkeypatch.chdir(folder)
    options = ["--dry-run", "--json", "--as-is", "--parts=20", f"--scheduler={scheduler}", f"--logs={tmp_path}"]
    said = json.loads(submit([*options, f"--name={AWKWARD[6]}"], sys.executable, "-c", PRINTING, *AWKWARD)[1])
    (tmp_path / "script").write_text(said["script"])
    environment = dict(pair.split("=") for pair in variables.split()) | {"LC_ALL": "C.UTF-8"}
    printed = subprocess.check_output(["/bin/bash", "script"], cwd=tmp_path, env=environment)
    assert json.loads(printed) == [[3, 20], str(folder), os.environ["PATH"], AWKWARD]
    assert not {"--time=1", "-q b"} & (options_in(said["script"], "#SBATCH") | options_in(said["script"], "#$"))
    assert (said["name"], os.listdir(folder)) == ("a_SBATCH_--time_1_-q_b_n_", [])


@pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")
def test_on_sge_a_task_finds_its_libraries_and_can_start_threads_under_h_vmem(submit, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", libraries := "/a b/$lib:" + os.environ.get("LD_LIBRARY_PATH", "/c"))
    code = "import os, threading; threading.Thread(target=print, args=[os.environ['LD_LIBRARY_PATH']]).start()"
    script = submit("--dry-run --as-is --parts 1 --scheduler sge --memory 4GB", sys.executable, "-c", code)[1]
    limited = f"ulimit -S -v 4000000 -s 4000000 || exit 77\n{script}"
    result = subprocess.run(["/bin/bash", "-c", limited], env={}, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("the hard limits here are lower")
    assert result.stdout == f"{libraries}\n", result.stderr


@pytest.mark.parametrize(
    ("time", "clock"), [("90m", "01:30:00"), ("1h30m", "01:30:00"), ("1.5d", "36:00:00"), ("1-02:03:04", "26:03:04")]
)
def test_a_time_limit_is_read_in_the_usual_spellings(submit, time, clock):
    assert f"--time={clock}\n" in submit(f"--dry-run --as-is --parts 2 --time {time}", "x")[1]


def test_a_short_job_is_not_warned_as_soon_as_it_starts(submit):
    assert "--signal" not in submit("--dry-run --as-is --parts 2 --time 2m", "x")[1]


@pytest.mark.parametrize(
    ("options", "command", "cause"),
    [
        ([], "", "give the command"),
        (["--parts=0"], "python", "1 or more"),
        (["--time=120"], "python", "such as 45m"),
        (["--time=2:00"], "python", "such as 45m"),
        (["--memory=lots", "--as-is"], "python", "--memory is 'lots'"),
        (["--memory=16000", "--as-is"], "python", "16,000 bytes, too few to start in"),
        (["--account=a\n#SBATCH", "--as-is"], "python", "Give another --account"),
        (["--option=a\nb", "--as-is"], "python", "one line"),
        (["--scheduler=sge", "--logs=a:b", "--as-is"], "python", "Give another --logs"),
        ([], "headrace convert a b --overwrite", "discard the others' work"),
        ([], "python -m headrace convert a b --part 0/2", "all 2 tasks would do the same"),
        ([], "headrace preprocess a b --cluster tcp://127.0.0.1:1", "all 2 tasks would do the same"),
        ([], "headrace preprocess a b --bandpas 1 2", "Every task would fail"),
        ([], "python whole.py", "whole.py passes no part=, so each of the 2 tasks would try to write everything. Add"),
    ],
)
def test_a_mistake_is_refused_before_it_waits_in_the_queue(submit, tmp_path, options, command, cause):
    (tmp_path / "whole.py").write_text("import headrace as hr\nhr.recording('a').write('b.bin', cpus=2**2)")
    code, printed, errors = submit(["--dry-run", "--parts=2", *options], *command.split())
    assert (code, printed, cause in errors) == (2, "", True), errors


def test_a_command_that_divides_its_work_passes_unchanged_and_an_unknown_one_gets_a_warning(submit, tmp_path):
    (tmp_path / "good.py").write_text("import headrace as hr\nhr.recording('a').write('b.bin', part='auto')")
    options = "--dry-run --json --parts 2 --scheduler slurm"
    for command in (["python", "good.py"], ["python", "-m", "headrace", "convert", "a", "b", "--part=auto"]):
        code, printed, errors = submit(options, *command)
        assert (code, json.loads(printed)["command"], errors) == (0, command, "")
    result = subprocess.run(
        [sys.executable, "-m", "headrace", "submit", *options.split(), "python", "-m", "x"], capture_output=True
    )
    assert (result.returncode, b"warning: All 2 tasks run the same command" in result.stderr) == (0, True)


def test_a_missing_scheduler_is_named(submit, tmp_path):
    for options, code, cause in (("", 1, "Neither Slurm's sbatch nor"), ("--scheduler sge", 2, "needs qsub")):
        result = submit(f"--parts 2 {options}", "x")
        assert (result[0], cause in result[2], os.listdir(tmp_path)) == (code, True, [])


def test_a_folder_that_cannot_hold_the_logs_is_named(submit, tmp_path, monkeypatch):
    (tmp_path / "sbatch").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    code, _, errors = submit("--parts 2 --as-is --logs sbatch", "x")
    assert (code, "Give another --logs" in errors) == (1, True), errors


@pytest.mark.parametrize("part", ["2/2", "1", "-1/2", "0/0", "a/b"])
def test_a_part_that_does_not_exist_is_wrong_usage(capsys, part):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "a", "b", f"--part={part}"])
    assert "0/20 to 19/20" in capsys.readouterr().err
