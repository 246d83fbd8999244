"""Asks the operating system what this job has, and does what is particular to it. It imports no other layer.

Start with `limits.py`, which gives the CPUs and the memory that may be used, from `cgroups.py`, `batch_schedulers.py`
and `launchers.py`. `process.py`, `usage.py` and `procfs.py` measure processes, and `gpus.py` finds devices. A call that
only Linux has comes with a fallback. `compat.py` holds all uses of other libraries' private parts, and `plugins.py` the
registry of plug-ins.
"""
