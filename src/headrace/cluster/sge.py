"""Grid Engine's words for a job array."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.cluster.job_array import WARNING_SECONDS, BatchScheduler, JobArray, clock, mebibytes, plain, quoted
from headrace.system.batch_schedulers import MEMORY


@dataclass(frozen=True)
class GridEngine(BatchScheduler):
    """Sun Grid Engine and its descendants.

    Each site chooses the names of its parallel environment and of its memory.
    """

    parallel_environment: str = "smp"
    memory_resource: str = "h_vmem"

    name, prefix, index, first = "sge", "#$", "SGE_TASK_ID", 1
    submitter, canceller = ("qsub", "-terse"), "qdel"

    def directives(self, array: JobArray) -> Iterator[str]:
        yield from (f"-N {array.name}", f"-t {self.indices(array)}", "-S /bin/bash", "-cwd", "-V", "-notify", "-j y")
        # In a path, "$" begins a variable, ":" follows a host, and "," begins another path. "#" begins a comment.
        plain(str(array.logs), "--logs", forbidden="$:,#")
        yield f"-o {plain(f'{array.logs}/{array.name}-$JOB_ID.$TASK_ID.log', '--logs')}"
        slots = array.cpus or 1
        if array.at_once:
            yield f"-tc {array.at_once}"
        if slots > 1:
            yield f"-pe {plain(self.parallel_environment, '--pe', ' #')} {slots}"
        if array.memory:  # SGE multiplies it by the slots.
            yield f"-l {plain(self.memory_resource, '--memory-resource', ' #,=')}={mebibytes(array.memory, slots)}"
        if array.seconds:  # SIGUSR1 comes at the soft limit, and SIGKILL at the hard one.
            yield f"-l h_rt={clock(array.seconds)}"
            yield f"-l s_rt={clock(array.seconds - min(WARNING_SECONDS, array.seconds // 10))}"
        if array.gpus:
            yield f"-l gpu={array.gpus}"
        if array.queue:
            yield f"-q {plain(array.queue, '--queue', ' #')}"
        if array.account:
            yield f"-A {plain(array.account, '--account', ' #')}"

    def exports(self, array: JobArray) -> Iterator[str]:
        yield from super().exports(array)
        if array.memory:
            yield f"{MEMORY}={array.memory}"

    def preparations(self, array: JobArray) -> Iterator[str]:
        if array.library_path:  # -V leaves it out, and a Python from `module load` needs it.
            yield f"export LD_LIBRARY_PATH={quoted(array.library_path)}"
        yield "# With h_vmem, the stack's limit may be all the memory. Each thread would reserve that much."
        yield '[[ $(ulimit -s) = unlimited || $(ulimit -s) != "$(ulimit -v)" ]] || ulimit -S -s 8192'

    def watching(self, job: str) -> str:
        return f"qstat -j {job}"

    def repeating(self, task: int) -> str:
        return f"qsub -t {task}"
