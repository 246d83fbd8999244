"""Turns a Python function into machine code that runs free of the GIL.

Start with `compiler.py`, which compiles kernels with Numba and caches them on disk. `simd.py` gives kernels vectors
that suit any processor.
"""
