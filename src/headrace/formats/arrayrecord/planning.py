"""Kernels that turn record numbers into the chunks to read."""

from typing import Any

from numpy.typing import NDArray

from headrace.formats.arrayrecord.layout import STAMP, Integers, Table
from headrace.formats.arrayrecord.primitives import kernel


@kernel
def distinct(indices: Integers, order: Integers, wanted: Integers, ranks: Integers) -> int:
    """Fill `wanted` with each index once, ascending, and `ranks` with each index's place there.

    Gives how many there are.
    """
    count = 0
    for i in range(len(order)):
        index = indices[order[i]]
        if count == 0 or index != wanted[count - 1]:
            wanted[count] = index
            count += 1
        ranks[order[i]] = count - 1
    return count


@kernel
def plan(
    files: Table, number: int, positions: NDArray[Any], wanted: Integers, room: int, chunks: Table, rows: Integers
) -> tuple[int, int]:
    """List the chunks of the first of `wanted`, which is in file `number`, and of as many more as fit in `room` bytes.

    `rows` gets each record's place in its chunk. It stops at a transposed file. Gives the number of chunks, and
    of the unbroken stretches that they lie in.
    """
    count = taken = at = runs = end = 0
    while taken < len(wanted) and count < len(chunks) and room > 0:
        while wanted[taken] >= files[number]["stop"]:
            number += 1
        file: Any = files[number]
        if file.transposed:
            break
        place = (wanted[taken] - file.start) // file.group
        if count == 0 or number != chunks[count - 1]["file"]:
            at, end = at + STAMP, 0
        chunk: Any = chunks[count]
        chunk.file, chunk.at, chunk.fetched, chunk.largest = number, at, 0, file.largest
        chunk.position = positions[file.first_chunk + place]
        chunk.span = positions[file.first_chunk + place + 1] - chunk.position
        chunk.record = place * file.group
        first = file.start + chunk.record
        chunk.count = min(file.group, file.stop - first)
        chunk.rows_start = taken
        while taken < len(wanted) and wanted[taken] < first + chunk.count:
            rows[taken] = wanted[taken] - first
            taken += 1
        chunk.rows_stop = taken
        runs += chunk.position != end
        at, end = at + chunk.span, chunk.position + chunk.span
        room -= max(chunk.span, file.mean)
        count += 1
    return count, runs
