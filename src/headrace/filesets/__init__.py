"""Many files in, one output for each: listing them, naming the outputs, and doing only what is left.

Open `job` first. Before a run, `survey` compares the items with the journal, which `ledger` writes and `history` reads.
During it, `saving` and `publishing` put outputs in the `places` that `guarding` allows.
"""
