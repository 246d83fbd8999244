"""The steps of a recording, one file each: its arguments, its output's metadata, its kernel and its NumPy twin.

A step takes the metadata of its input and says what it will give. `recordings/chain.py` then runs a list of steps on
blocks of samples. Start with `base.py`, which defines `SignalStep` and `Estimator`, and then read `whiten.py`.
"""
