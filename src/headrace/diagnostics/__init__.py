"""The two commands that diagnose what Headrace does not run itself.

`explain/` says why any unchanged command is slow, and `doctor/` measures the machine that a job has been given.
"""
