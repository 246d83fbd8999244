"""Writes that resume after a kill and appear all at once: work goes in, and finished outputs come out.

Start at `write_job.py`, the driver of every write. `writing.py` feeds sinks (`sink.py`), and `output.py` takes each
through `staging.py` into place. `journal.py` records what is done, and `fingerprints/` says whose work that is.
"""
