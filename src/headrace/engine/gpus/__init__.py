"""Runs stages on GPUs, and lends devices to `with hr.gpu()`.

Start with `slots.py`, a run's devices. One process owns each device: `lanes.py` sends it jobs, and `main.py` runs them.
"""
