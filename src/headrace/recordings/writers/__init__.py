"""The output formats of recordings. Blocks of samples go in, in any order, and a finished output comes out.

Each format is a `Sink` in one file. Start with `base.py`, and then `binary.py`. `formats.py` chooses the sink for a
name, and `downstream.py` puts the metadata as SpikeInterface and Kilosort want it.
"""
