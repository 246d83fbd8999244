"""Shares one write among many machines: positions of its plan go out, and counts come back.

For Dask, start at `driver.py`, whose workers run `remote_tasks.py`. For Slurm and SGE, start at `job_array.py`.
"""
