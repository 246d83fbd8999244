"""Runs work: a plan of tasks goes in, and results and a stream of events come out. It knows no data format.

Start with `plan.py`, which says what work is, and then `runner.py`, which runs it.

    scheduler.py      decides which job may start.
    tuner.py          chooses inline, threads or processes for each stage, and the size of tasks.
    budget.py         estimates memory, and pool_manager.py turns both into pools of workers.
    resource_pool.py  shares CPUs and GPUs among the runs of one pipeline.
    workers/, gpus/   run the jobs, and guard.py checks, with state/, that they give what a plain loop gives.
    trace.py          carries the events, from which reports/ and causes/ say what limited the run.
"""
