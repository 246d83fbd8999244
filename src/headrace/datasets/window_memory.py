"""Plans the memory that a source's windows take, and refuses a budget that has no room for them."""

import os
from collections.abc import Callable

from headrace.datasets.logical_plan import RandomAccessSource, SourceReader
from headrace.datasets.ordering import Ordering
from headrace.datasets.windows import Window, WindowMemory
from headrace.engine.trace import Trace
from headrace.errors import BudgetError
from headrace.storage.local import file_system
from headrace.storage.scratch import has_room, scratch_folder
from headrace.system.limits import cpu_limit
from headrace.units import count, format_size

_LARGE_RECORD_BYTES, _LARGE_WINDOWS_BYTES = 8_000, 64_000_000


def window_memory(
    source: RandomAccessSource,
    ordering: Ordering,
    budget: int,
    room: int,
    ask_for: Callable[[int], str],
    trace: Trace,
    reader: SourceReader,
    *,
    functions: bool,
) -> int:
    """Return the bytes to set aside for the source's windows, and tell the reader how to keep to them.

    `ask_for` words the advice to raise the budget by so many bytes. `functions` says that the user's code follows,
    whose needs are not known yet.
    """
    layout = source.layout
    assert layout
    task = 3 * (reader.stage.memory or 0) // 2  # With the batch that the loop still holds.
    memory, what, other_window = layout.memory_in_order(), "that", ""
    if ordering.shuffle:
        window, order = ordering.window(layout), ordering.order(source.length, layout, 0, ordering.place(), ())
        weights = (base.record_bytes() for base, _ in order.stretches if isinstance(base, Window))
        heaviest = max(layout.record_bytes, max(weights, default=0))
        memory, what = layout.memory_shuffled(window, order.length, heaviest), f"a window of {count(window, 'record')}"
        for smaller in (window >> shift for shift in range(1, window.bit_length())):
            if layout.memory_shuffled(smaller, order.length, heaviest).in_memory + task <= room:
                other_window = f"or shuffle(window={smaller}), which changes the order; "
                break
        more = ", which holds them all." if order.length <= window else ". With cache=, the shuffle is a full one."
        trace.note(f"{source!r} is shuffled by blocks, in {what}{more}")
    needed, spilling = memory.in_memory, max(memory.least, memory.on_disk + task)
    # A function of large rows, such as images, makes large batches.
    shared = functions and layout.record_bytes >= _LARGE_RECORD_BYTES and needed - memory.on_disk > _LARGE_WINDOWS_BYTES
    if ordering.shuffle and (needed + task > room or (shared and needed > room / 2)) and _can_spill(memory):
        if spilling <= room:
            needed, reader.spill_folder = memory.on_disk, str(scratch_folder())
            trace.note(
                f"The windows of {source!r} take {format_size(memory.in_memory)}, too much of the budget, so they are "
                f"kept in temporary files in {reader.spill_folder}. A larger memory= is faster."
            )
        elif needed + task > 1.5 * spilling:  # Then the slower way is the one to name.
            needed = spilling - task
    if needed + task > room:
        batches = f", and its batches {format_size(task)}" if task else ""
        raise BudgetError(
            f"{source!r} is decoded by blocks, and {what} needs {format_size(needed)}{batches}, which a budget of "
            f"{format_size(budget)} has no room for. {ask_for(needed + task - room)}; "
            f'{other_window}or records(..., cache="FOLDER"), which needs no window.'
        )
    decoding = max(1, layout.readers.decoding)
    others = min((room - needed - task) // 3 // decoding, cpu_limit().amount - 1, len(layout.counts) - 1)
    reader.decoders = 1 + max(0, others)
    return needed + max(0, others) * decoding


def _can_spill(memory: WindowMemory) -> bool:
    on_disk = os.name == "posix" and file_system(scratch_folder()) not in ("tmpfs", "ramfs")
    return on_disk and has_room(memory.in_memory)
