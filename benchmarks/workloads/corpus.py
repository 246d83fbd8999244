"""Runs the scripts in explain_corpus, from the current folder.

A script's cause is the start of its name, and it runs under a name that tells nothing.
"""

import contextlib
import hashlib
import os
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.rows import Figure, Skip
from headrace.diagnostics.explain.launch import watch

CORPUS = Path(__file__).resolve().parents[1] / "explain_corpus"


def command_for(script):
    copy = Path(f"job_{hashlib.sha1(script.read_bytes()).hexdigest()[:8]}.py")
    shutil.copyfile(script, copy)
    return [sys.executable, str(copy)]


@contextlib.contextmanager
def half_a_cpu():
    """The words that put a command in a control group with that quota."""
    group = Path("/sys/fs/cgroup/cpu" if Path("/sys/fs/cgroup/cpu").is_dir() else "/sys/fs/cgroup")
    group /= f"headrace-benchmark-{os.getpid()}"
    try:
        try:
            group.mkdir()
            (group / ("cpu.max" if (group / "cpu.max").exists() else "cpu.cfs_quota_us")).write_text("50000")
        except OSError as error:
            raise Skip(f"no control group can be made ({error.strerror})") from None
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        with contextlib.suppress(OSError):
            group.rmdir()


def observe(script):
    """What `explain` sees of it."""
    needs = re.findall(r"^# needs: (.*)", script.read_text(), re.MULTILINE)
    if "gluster" in needs and not os.path.ismount("gluster"):
        return _observe_on_gluster(script)
    with half_a_cpu() if "quota" in needs else contextlib.nullcontext([]) as prefix:
        run = watch([*prefix, *command_for(script)], 2 if "a time limit" in needs else 60)
    if run.status and not run.timed_out:
        raise RuntimeError(f"{script.name} failed with exit code {run.exit_code}")
    return run.history


def _observe_on_gluster(script):
    if not shutil.which("glusterd") or os.geteuid():
        raise Skip("it needs root and Debian's glusterfs-server")
    from tests.servers.gluster import gluster

    with gluster(folder := Path(tempfile.mkdtemp(dir=Path.cwd()))) as volume:
        shutil.copy("chores.py", folder)
        volume.mount("gluster")
        volume.node.run(sys.executable, "-m", "benchmarks.workloads.corpus", script)
    return pickle.loads((folder / "history").read_bytes())


def predictions_figure(gains):
    """From the predicted and the measured gain of each case."""
    far = [
        f"{name} ({said:.1f}x for {seen:.1f}x)"
        for name, (said, seen) in gains.items()
        if not 2 / 3 <= said / seen <= 1.5
    ]
    near = len(gains) - len(far)
    return Figure(f"{near} of {len(gains)}" + f". Missed: {', '.join(far)}" * bool(far), near >= 0.8 * len(gains))


if __name__ == "__main__":
    Path("history").write_bytes(pickle.dumps(observe(Path(sys.argv[1]))))
