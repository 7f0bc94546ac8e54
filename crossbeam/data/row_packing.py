"""Packs variable-length sequences into rows of a fixed length, without splitting any."""

import bisect
from collections.abc import Sequence


def pack_rows(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """Returns the indices of the sequences in each row, by best-fit decreasing bin packing.

    Sequences are placed from the longest to the shortest, each in the fullest row that fits it.

    >>> pack_rows([3, 6, 2, 5, 4], 10)
    [[1, 4], [3, 0, 2]]
    """
    rows: list[list[int]] = []
    rows_by_capacity: dict[int, list[list[int]]] = {}
    capacities: list[int] = []  # The distinct remaining capacities of the rows, ascending.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        capacity_index = bisect.bisect_left(capacities, lengths[index])
        if capacity_index == len(capacities):
            capacity = row_length
            row: list[int] = []
            rows.append(row)
        else:
            capacity = capacities[capacity_index]
            row = rows_by_capacity[capacity].pop()
            if not rows_by_capacity[capacity]:
                del capacities[capacity_index]
        row.append(index)
        capacity -= lengths[index]
        if not rows_by_capacity.setdefault(capacity, []):
            bisect.insort(capacities, capacity)
        rows_by_capacity[capacity].append(row)
    return rows
