"""Digests of inputs and of users' code, by which a job recognises its own earlier work. Start at `digests.py`."""
