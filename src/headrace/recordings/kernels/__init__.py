"""Compiled loops over blocks of samples. Their specifications, in NumPy and SciPy, are in tests/recordings/spec.py."""
