"""`gpu`: a GPU slot for part of a stage."""

import contextlib

from headrace.engine.workers.gpu_loans import present_loan


def gpu() -> contextlib.AbstractContextManager[int]:
    """`with hr.gpu() as index:` waits for a device, has it to itself for the block, and gives its index.

    It is for a function that cannot be split into CPU and GPU stages. Outside a run, and in a stage that already has
    `gpus=`, it gives 0 at once, so the function also works in a plain loop.
    """
    loan = present_loan()
    return loan.block() if loan else contextlib.nullcontext(0)
