"""Sources are freed as their moves end, in such a way that a failure loses no value."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from jax import Array

from reshard.devices.arrays import memory_of


class Donation:
    """The sources of one call. If it fails, every source that is freed has a result in `moved`."""

    def __init__(self, sources: Sequence[Array], kept: Sequence[Array] = ()) -> None:
        """The memory of the arrays in `kept` is never freed."""
        self.sources = sources
        self.moved: dict[int, Array] = {}
        # Tied weights are the same memory in several places, which is freed after its last move.
        self._memories = list(map(memory_of, sources))
        self._uses = collections.Counter([*self._memories, *map(memory_of, kept)])
        self._handed_on = set(map(memory_of, kept))

    def takes(self, number: int) -> bool:
        """Whether a source may become its own result. If so, its memory is never freed."""
        if self._memories[number] in self._handed_on:
            return False
        self._handed_on.add(self._memories[number])
        return True

    def replace(self, numbers: Sequence[int], results: Sequence[Array]) -> None:
        """Free these sources, whose results are complete."""
        self.moved.update(zip(numbers, results, strict=True))
        self.release(numbers)

    def release(self, numbers: Iterable[int]) -> None:
        """Free these sources, except for memory that one which is still needed shares."""
        for number in numbers:
            self._uses[self._memories[number]] -= 1
            source, uses = self.sources[number], self._uses[self._memories[number]]
            if not uses and isinstance(source, Array) and not source.is_deleted():
                source.delete()
