"""Reads what a batch scheduler (Slurm, SGE, PBS or LSF) has told this job, from the variables that it sets."""

import contextlib
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from headrace.errors import UsageError, warn

# The whole array's indices, such as 1-20. With @ and a job's id after them, jobs that inherit it ignore it.
ARRAY = "HEADRACE_ARRAY"
MEMORY = "HEADRACE_GRANTED_BYTES"  # For schedulers that neither publish nor enforce what was asked for.
# The variable that holds a task's index, and the one that holds its job's id.
INDICES = {
    "SLURM_ARRAY_TASK_ID": "SLURM_JOB_ID",
    "SGE_TASK_ID": "JOB_ID",
    "PBS_ARRAY_INDEX": "PBS_JOBID",
    "PBS_ARRAYID": "PBS_JOBID",
    "LSB_JOBINDEX": "LSB_JOBID",
}
_NOT_AN_ARRAY = {"SGE_TASK_ID": "undefined", "LSB_JOBINDEX": "0"}
_RUN = re.compile(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", re.ASCII)
_SGE_GPUS = ("SGE_GPU", "SGE_HGR_gpu", "SGE_HGR_GPU", "SGE_HGR_gpus", "SGE_HGR_gpu_card", "SGE_HGR_cuda")
_SGE_GPU = re.compile(r"((?:GPU|MIG)-[\da-f]{8}[-\da-f]*)|[A-Za-z_-]*(\d{1,4})", re.ASCII)
_WAY_OUT = (
    f"Set {ARRAY} to the whole array's indices, as in {ARRAY}=1-20 or {ARRAY}=1,5,9, or pass part=(i, n) (--part I/N)."
)


def array_part(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Return which of how many tasks this is, from zero, or None outside a job array."""
    names = [name for name in INDICES if environment.get(name, "") not in ("", _NOT_AN_ARRAY.get(name))]
    stated, bound, job = environment.get(ARRAY, "").partition("@")
    if bound and not any(environment.get(INDICES[name], "") == job for name in names or INDICES):
        stated = ""
    if not names:
        if stated and bound and job:
            raise UsageError(f"This job was written for an array of {stated}, and has no index. Submit it as an array.")
        return None
    name, index = names[0], _whole(environment, names[0])
    for other in names[1:]:  # A scheduler may set another's variables too, for old scripts.
        if _whole(environment, other) != index:
            raise UsageError(
                f"{name} is {index} and {other} is {environment[other]}, so one comes from an outer job. "
                "Unset that one, or pass part=(i, n) (--part I/N)."
            )
    runs = _runs(stated, ARRAY) if stated else _published(environment, name, index)
    before = 0
    for run in runs:
        if index in run:
            return before + run.index(index), sum(map(len, runs))
        before += len(run)
    listed = f"{ARRAY}={stated}" if stated else f"the array, {runs[0].start}-{runs[0].stop - 1}:{runs[0].step}"
    raise UsageError(f"{name} is {index}, which is not among the indices of {listed}. {_WAY_OUT}")


def _published(environment: Mapping[str, str], name: str, index: int) -> list[range]:
    def run(first: str, last: str, step: str) -> range:
        stride = _whole(environment, step) if environment.get(step) else 1
        return range(_whole(environment, first), _whole(environment, last) + 1, stride or 1)

    if name == "SGE_TASK_ID":
        return [run("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE")]
    if name == "SLURM_ARRAY_TASK_ID":
        indices = run("SLURM_ARRAY_TASK_MIN", "SLURM_ARRAY_TASK_MAX", "SLURM_ARRAY_TASK_STEP")
        # Of a list, Slurm gives the ends and a step of 1. So 1,5,9 and 1,2,9 look alike.
        if (tasks := number(environment, "SLURM_ARRAY_TASK_COUNT")) not in (0, len(indices)):
            raise UsageError(
                f"This array has {tasks} tasks between {indices.start} and {indices.stop - 1}, and Slurm does not say "
                f"which. {_WAY_OUT}"
            )
        return [indices]
    if name == "LSB_JOBINDEX":
        if named := re.search(r"\[(\d+[-,][-,:\d]+)\]", environment.get("LSB_JOBNAME", "")):
            return _runs(named[1], "The array in LSB_JOBNAME")
        last, step = _whole(environment, "LSB_JOBINDEX_END"), number(environment, "LSB_JOBINDEX_STEP") or 1
        first = (index - 1) % step + 1  # If it is really later, some parts are left undone, and none is done wrongly.
        warn(f"LSF does not say where an array starts, so this one is taken to be {first}-{last}:{step}. {_WAY_OUT}")
        return [range(first, last + 1, step)]
    raise UsageError(f"{name} is {index}, and PBS does not say how many tasks an array has. {_WAY_OUT}")


def _runs(text: str, name: str) -> list[range]:
    """Parse runs of indices, as all four schedulers spell them. A limit on tasks at once, such as %4, is ignored."""
    runs: list[range] = []
    for piece in re.sub(r"%\d+$", "", text.strip()).split(","):
        match = _RUN.fullmatch(piece.strip())
        run = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1) or 1) if match else range(0)
        if not run or (runs and run[0] <= runs[-1][-1]):
            raise UsageError(f"{name} is {text!r}. Give rising indices, such as 1-20, 0-90:10 or 1,5,9.")
        runs.append(run)
    return runs


def _whole(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "").strip()
    if not re.fullmatch(r"\d{1,10}", text, re.ASCII):
        raise UsageError(f"{name} is {repr(text) if text else 'not set'}, so this task cannot be numbered. {_WAY_OUT}")
    return int(text)


def granted_cpus(environment: Mapping[str, str], ranks: int = 1) -> Iterator[tuple[int, str]]:
    """Yield each count of CPUs that falls to one of this machine's `ranks`, with the variable that gives it."""
    tasks, on_node = slurm_tasks_here(environment), number(environment, "SLURM_CPUS_ON_NODE")
    if cpus := number(environment, "SLURM_CPUS_PER_TASK"):
        # torchrun's ranks share one task's CPUs. Those of mpirun stand in for the job's tasks.
        room = max(tasks, on_node // cpus if number(environment, "SLURM_NTASKS") > 1 else 1)
        yield max(1, cpus * room // max(room, ranks)), "SLURM_CPUS_PER_TASK"
    if on_node:
        yield max(1, on_node // max(tasks, ranks)), "SLURM_CPUS_ON_NODE"
    # NSLOTS and LSB_DJOB_NUMPROC add up all the job's hosts. NCPUS is PBS Pro's, and a common name elsewhere.
    for name in ("NSLOTS", "LSB_DJOB_NUMPROC", "PBS_NUM_PPN", *["NCPUS"] * ("PBS_JOBID" in environment)):
        if cpus := number(environment, name):
            yield max(1, cpus // ranks), name
    if number(environment, "NHOSTS") > 1 and (cpus := _sge_slots_here(environment)):
        yield max(1, cpus // ranks), "PE_HOSTFILE"


def granted_memory(environment: Mapping[str, str], ranks: int = 1) -> Iterator[tuple[int, str]]:
    """Yield each number of bytes that falls to one of this machine's `ranks`, with the variable that gives it."""
    per_task = number(environment, "SLURM_CPUS_PER_TASK")
    on_node = number(environment, "SLURM_CPUS_ON_NODE") or per_task or 1
    units = {"NODE": 1, "CPU": on_node, "GPU": number(environment, "SLURM_GPUS_ON_NODE")}
    for unit, amount in units.items():
        if size := (number(environment, name := f"SLURM_MEM_PER_{unit}") << 20) * amount:
            # The job's other tasks share the node's memory with us.
            by_cpus = size * per_task // on_node if per_task and number(environment, "SLURM_NTASKS") > 1 else size
            yield min(by_cpus, size // max(slurm_tasks_here(environment), ranks)), name
    # SGE enforces h_vmem as an rlimit, which is read with the others. Some versions also publish what they granted.
    for name in ("SGE_HGR_m_mem_free", "SGE_HGR_h_vmem", MEMORY):
        if size := sge_size(environment, name):
            yield size // ranks, name


def granted_gpus(environment: Mapping[str, str]) -> list[str]:
    """Return the devices that SGE granted, as CUDA names them. Sites spell them "2,3" or "gpu2 gpu3"."""
    for name in _SGE_GPUS:
        devices = [_SGE_GPU.fullmatch(word) for word in environment.get(name, "").replace(",", " ").split()]
        if devices and all(devices):
            return list(dict.fromkeys(device[1] or str(int(device[2])) for device in devices if device))
    return []


def is_sge_job(environment: Mapping[str, str]) -> bool:
    return "JOB_ID" in environment and any(name.startswith("SGE_") or name == "NSLOTS" for name in environment)


def sge_size(environment: Mapping[str, str], name: str) -> int:
    """Return the bytes that a variable spells in SGE's way, where "G" is 2^30 and "g" is 10^9, or else zero."""
    if not (match := re.fullmatch(r"(\d{1,20}(?:\.\d*)?)([kmgtKMGT]?)", environment.get(name, ""))):
        return 0
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)


def is_lone_slurm_task(environment: Mapping[str, str]) -> bool:
    """Tell whether this program runs once, although the variables of an `srun` with several tasks are set.

    That is so in the shell of `srun -n 4 --pty bash`, and in a batch script that was submitted from within a step.
    """
    if environment.get("SLURM_PROCID") != "0":
        return False
    import psutil

    interactive = "SLURM_PTY_PORT" in environment
    with contextlib.suppress(psutil.Error):
        if pid := number(environment, "SLURM_TASK_PID"):
            command = (task := psutil.Process(pid)).cmdline()
            if any(word.endswith("/slurm_script") for word in command[:3]):
                return True
            # An srun that was called from such a shell inherits the port, and gives its tasks no terminal.
            scripted = any(word in ("-c", "-m") or word.endswith((".py", ".sh")) for word in command)
            return interactive and not scripted and bool(task.terminal())
    return interactive


def slurm_tasks_here(environment: Mapping[str, str]) -> int:
    """Return how many copies of this command `srun` has started on this node."""
    node = number(environment, "SLURM_NODEID")
    # "2(x3),1" is three nodes of 2 and one of 1.
    for tasks, nodes in re.findall(r"(\d{1,9})(?:\(x(\d{1,9})\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks) if int(tasks) > 1 and not is_lone_slurm_task(environment) else 1
    return 1


def _sge_slots_here(environment: Mapping[str, str]) -> int:
    """Return this host's slots in PE_HOSTFILE, where a line begins with a host and its slots in one queue."""
    with contextlib.suppress(OSError):
        text, host = Path(environment.get("PE_HOSTFILE", "")).read_text(errors="replace"), socket.gethostname()
        return sum(map(int, re.findall(rf"^{re.escape(host.partition('.')[0])}(?:\.\S+)? (\d+)", text, re.MULTILINE)))
    return 0


def number(environment: Mapping[str, str], name: str) -> int:
    """Return the whole number in a variable, or zero where it is unset, which is also how Slurm says "all"."""
    text = environment.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 20 else 0
