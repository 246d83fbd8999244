"""Runs jobs inline, on threads or in processes: a chunk of values goes in, and an `Outcome` comes out.

Start with `base.py`, the protocol, and then `local.py`, which calls the functions in all three places. A process is
driven by `processes.py`, and its own side is `server.py`, which `engine/worker_main.py` starts.
"""
