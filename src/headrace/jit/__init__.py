"""Compiles kernels with Numba and caches them (`compiler.py`), and gives them portable vectors (`simd.py`)."""
