"""Many files in, one output for each: listing them, naming the outputs, and doing only what is left.

Start at `job.py`. Before a run, `planning.py` compares the items with the journal, which `history.py` reads. During it,
`saving.py` and `commit.py` put outputs in the places that `destinations.py` and `input_guard.py` allow.
"""
