"""One rule for each cause. A rule reads a Stretch's measurements, and gives a Finding or None."""

from collections.abc import Callable

from headrace.diagnostics.interval import Interval
from headrace.diagnostics.rules import contention, cpus, data, overheads, waits
from headrace.diagnostics.rules.finding import RuleFinding

# The most specific first: of those that are decisive, the first is the verdict.
RULES: list[tuple[str, Callable[[Interval], RuleFinding | None]]] = [
    ("stall", waits.stall),
    ("startup", overheads.startup),
    ("cpu_limit", cpus.quota),
    ("cpu_limit", cpus.pinned),
    ("busy_wait", waits.spinning),
    ("lock", contention.lock),
    ("gc", overheads.garbage),
    ("memory", overheads.pressure),
    ("mmap_io", data.mapped_files),
    ("storage", data.storage),
    ("consumer", contention.consumer),
    ("per_record", data.row_by_row),
    ("serialization", data.serialization),
    ("per_record", data.tiny_calls),
    ("gil", contention.gil),
    ("oversubscribed", cpus.oversubscribed),
    ("memory", overheads.churn),
    ("busy_wait", waits.napping),
    ("lock", contention.lock_backlog),
    ("gil", contention.gil_backlog),
    ("straggler", contention.straggler),
    ("waiting", waits.waiting),
    ("waiting", waits.other_program),
    ("serial", cpus.serial),
    ("compute", cpus.compute),
]
