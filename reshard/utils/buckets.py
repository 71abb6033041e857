"""Packing items into buckets of limited size, such that as many buckets as possible are equal."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

Item = TypeVar("Item")
Usage: TypeAlias = Mapping[tuple[str, Hashable], int]
"""What one item takes. A key names a limit, and what that limit applies to separately."""


def bucketed(
    groups: Iterable[tuple[Sequence[Item], Usage]], limits: Mapping[str, float]
) -> Iterator[list[Item]]:
    """Yield buckets for groups of equal items. An item that is over a limit gets its own.

    A group that needs several buckets is shared out evenly. Smaller groups join up, by next-fit.

    >>> size = {("bytes", None): 1}
    >>> [*map("".join, bucketed([("aaaaa", size), ("bb", size), ("c", size)], {"bytes": 4}))]
    ['aa', 'aaa', 'bbc']
    """
    mixed: list[Item] = []
    used: collections.Counter[tuple[str, Hashable]] = collections.Counter()
    for items, usage in groups:
        total = len(items)
        most = min([total, *(limits[key[0]] / size for key, size in usage.items() if size)])
        if (count := -(-total // max(int(most), 1))) > 1 or most < 1:
            yield from (
                [*items[total * n // count : total * (n + 1) // count]] for n in range(count)
            )
            continue
        if any(used[key] + total * size > limits[key[0]] for key, size in usage.items()):
            yield mixed
            mixed, used = [], collections.Counter()
        mixed += items
        used.update({key: total * size for key, size in usage.items()})
    if mixed:
        yield mixed
