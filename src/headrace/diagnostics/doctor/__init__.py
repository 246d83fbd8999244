"""`headrace doctor`: a folder goes in, and the job's CPUs, memory, GPUs and measured speeds come out.

Start with `report.py`. It has `probes.py` run `storage.py` and `transport.py`, each in a process of its own.
"""
