"""Slurm's words for a job array."""

from collections.abc import Iterator

from headrace.cluster.job_array import WARNING_SECONDS, BatchScheduler, JobArray, clock, mebibytes, plain

_SHORT_JOB = 600  # Seconds. The warning may come a minute early, so a shorter job has only the SIGTERM at its limit.
_VARIABLES = {
    "array": ["ARRAY_INX"],
    "job-name": ["JOB_NAME"],
    "output": ["OUTPUT", "ERROR"],
    "open-mode": ["OPEN_MODE"],
    "cpus-per-task": ["CPUS_PER_GPU"],
    "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"],
    "time": ["TIMELIMIT"],
    "gres": ["GRES"],
    "partition": ["PARTITION"],
    "account": ["ACCOUNT"],
    "signal": ["SIGNAL"],
    "export": ["EXPORT"],
}


class Slurm(BatchScheduler):
    """The Slurm batch scheduler."""

    name, prefix, index, first = "slurm", "#SBATCH", "SLURM_ARRAY_TASK_ID", 0
    submitter, canceller = ("sbatch", "--parsable"), "scancel"

    def directives(self, array: JobArray) -> Iterator[str]:
        return (f"--{option}={value}" for option, value in self._options(array).items())

    def overriding(self, array: JobArray) -> set[str]:
        asked = [*self._options(array), "export"]  # Its default, the whole environment, is what we want.
        return {f"SBATCH_{name}" for option in asked for name in _VARIABLES.get(option, ())}

    def watching(self, job: str) -> str:
        return f"squeue --jobs {job}"

    def repeating(self, task: int) -> str:
        return f"sbatch --array={task}"

    def _options(self, array: JobArray) -> dict[str, object]:
        options = {
            "job-name": array.name,
            "array": self.indices(array) + (f"%{array.at_once}" if array.at_once else ""),
            "nodes": 1,
            "ntasks": 1,
            "cpus-per-task": array.cpus,
            "mem": array.memory and mebibytes(array.memory),
            "time": array.seconds and clock(array.seconds),
            "gres": array.gpus and f"gpu:{array.gpus}",
            "partition": array.queue and plain(array.queue, "--partition"),
            "account": array.account and plain(array.account, "--account"),
            "output": plain(f"{str(array.logs).replace('%', '%%')}/{array.name}-%A_%a.log", "--logs"),
            "open-mode": "append",  # A requeued task keeps its first log.
            "signal": (array.seconds or _SHORT_JOB) >= _SHORT_JOB and f"B:TERM@{WARNING_SECONDS}",
        }
        return {option: value for option, value in options.items() if value}
