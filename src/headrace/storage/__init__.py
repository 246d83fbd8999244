"""Reads and writes bytes: local and network files, starting at `local.py`, and object stores, in `objects/`."""
