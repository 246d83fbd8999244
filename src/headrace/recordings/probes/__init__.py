"""What `with_probe` takes: positions, probeinterface's objects, and the probe files of sorters.

`placement.py` turns any of them into the positions, shanks and probe of a recording's facts. `files.py` opens a file as
a `ChannelMap`, or as probeinterface's JSON, and `literals.py` reads the Python of a `.prb` without running it.
"""
