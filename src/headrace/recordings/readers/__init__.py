"""The built-in formats of recordings. A path goes in, and a `SignalSource` for each segment of each stream comes out.

Start with `signal_format.py`, which says what a format does, and then read one, such as `cbin.py`. Most formats open a
`FileSource` (`files.py`). `segments.py` chooses among what was found. `../opening.py` lists the formats.
"""
