"""Turns opened records into rows and batches, and rows into files.

For reading, start at `source.py`, whose `Records` is a pipeline's source, and then `reading.py`, which is what a task
runs. `record_format.py` says what a format provides. For writing, start at `writing.py`.
"""
