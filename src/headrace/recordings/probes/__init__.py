"""What `with_probe` takes: positions, probeinterface's objects, and the probe files of sorters.

Start with `placement.py`, which turns any of them into the positions, shanks and probe of a recording's metadata.
`files.py` opens a probe file, and `literals.py` reads the Python of a `.prb` without running it.
"""
