"""Pages whose every figure is known."""

from headrace.engine.causes.ranking import RankedVerdict
from headrace.engine.causes.verdict import Verdict
from headrace.engine.pages.model import Lane, Page, PageTable, PhaseVerdict, Series, TimeSpan

HOSTILE = [
    "</script><script>window.hacked = 1</script>",
    '"><img src=x onerror="window.hacked = 1">',
    "<!--<script>",
    "</title></style></pre>&amp; ${1} `x` \\",
    "__proto__",
    "données 数据 🧠",
    "x" * 3000,
]


def ordinary():
    serial = Verdict("serial", "load.py:12 parse", "One thread kept 1.0 of 4 CPUs busy.", "Use a pool.", 3.6)
    startup = Verdict("startup", "load.py:1 <module>", "Imports took 2 s.", "Import less.", 1.2)
    half = TimeSpan(0, 10, "busy", mix={"busy": 0.5, "starved": 0.5})
    return Page(
        "python load.py",
        10,
        serial,
        facts={"Time": "10 s", "CPUs": "4"},
        findings=[RankedVerdict(serial, 0.8), RankedVerdict(startup, 0.2)],
        phases=[PhaseVerdict(0, 2, startup), PhaseVerdict(2, 10, serial)],
        lanes=[
            Lane("process 7", "main", [TimeSpan(0, 2, "storage", "import torch"), TimeSpan(2, 10, "busy", "parse")]),
            Lane("process 8", "half", [half]),
        ],
        series=[
            Series("CPU", "busy", "cpus", [(0, 0.25), (2, 1)], limit=4),
            Series("Memory", "resident", "bytes", [(0, 1e8), (5, 2.5e9)]),
            Series("I/O", "read", "bytes/s", [(0, 4e7), (2, 0)]),
        ],
        stacks={("main", "imports"): 2, ("main", "parse"): 3, ("main", "parse", "parse", "split"): 5},
        tables=[PageTable("Files", ["Name", "Read"], [["a.csv", "80 MB"]])],
        notes=["One line.", "A stack:\n  main\n  parse"],
    )


def named(name):
    """With that name wherever there is text."""
    verdict = Verdict(name, name, name, name)
    return Page(
        name,
        2,
        verdict,
        facts={name: name},
        findings=[RankedVerdict(Verdict(name, name, name, name, 2))],
        phases=[PhaseVerdict(0, 1, verdict), PhaseVerdict(1, 2, verdict)],
        lanes=[Lane(name, name, [TimeSpan(0, 2, name, name)])],
        series=[Series(name, name, "count", [(0, 1)])],
        stacks={(name,): 2},
        tables=[PageTable(name, [name], [[name]])],
        notes=[name],
    )
