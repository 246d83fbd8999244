"""Reads and writes bytes, in local files, on network file systems and in object stores.

Readers start at `byte_source.py`, which is the same for all three. Writers start at `local.py`, and `objects/` has the
requests to object stores.
"""
