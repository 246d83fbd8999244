"""Recordings: their formats, their steps and the kernels that run them."""
