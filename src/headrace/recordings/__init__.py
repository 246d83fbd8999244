"""Recordings: samples come in through a reader, pass through steps in blocks, and go out through a writer.

Start with `metadata.py`, which says what is known of a recording, and `chain.py`, which computes its samples.
`readers/`, `steps/` and `writers/` have a file for each format or step, and `jobs.py` puts a write on the engine.
"""
