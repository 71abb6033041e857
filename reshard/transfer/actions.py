"""A transfer's batches as one list of actions, with few batches in flight at once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from jax.sharding import Sharding

from reshard.devices.arrays import host_memory_of
from reshard.devices.meshes import storage_sharding
from reshard.layout.spec import TensorSpec
from reshard.runtime.actions import (
    ActionList,
    Copy,
    Finish,
    Load,
    View,
)
from reshard.runtime.runner import Runner
from reshard.transfer.batch_programs import BatchPrograms, Operands
from reshard.transfer.batches import Batch
from reshard.transfer.jobs import Read


class TransferActions:
    """Owns the programs of a transfer. Arrays are numbered sources first, then results.

    Args:
        shardings: The sharding of each result's storage.
    """

    def __init__(
        self, batches: Sequence[Batch], specs: Sequence[TensorSpec], shardings: Sequence[Sharding]
    ) -> None:
        self._batches, self._specs, self._shardings = batches, specs, shardings
        shared = functools.cache(BatchPrograms)
        self._programs = [
            shared(plan, tuple(shardings[job.result].with_memory_kind("device") for job in jobs))
            for jobs, plan in batches
        ]
        self._runners: dict[bool, Runner] = {}
        lasts = {r.array: n for n, b in enumerate(batches) for job in b.jobs for r in job.reads}
        self.last_reads: dict[int, list[int]] = collections.defaultdict(list)
        """For each batch, the sources that no later one reads."""
        for source in range(len(specs) - len(shardings)):
            self.last_reads[lasts.get(source, 0)].append(source)

    def runner(self, has_out: bool) -> Runner:
        """Return what takes the storage of `out`, with None for each result that has none."""
        # A first call compiles all that a later one with `out` needs.
        writes_in_place = has_out or not self._runners
        if writes_in_place not in self._runners:
            self._runners[writes_in_place] = self._runner(writes_in_place)
        return self._runners[writes_in_place]

    def _runner(self, writes_in_place: bool) -> Runner:
        count = len(self._shardings)
        actions, made, in_flight = ActionList(count), dict[int, int](), list[Finish]()
        for (jobs, plan), programs in zip(self._batches, self._programs, strict=True):
            numbers, read = [job.result for job in jobs], self._reader(actions, made)
            starts = tuple(start for job in jobs for one in job.reads for start in one.starts)
            given = Operands(actions, [[*map(read, job.reads)] for job in jobs], starts)
            results = programs.add_to(given, numbers, writes_in_place)
            for number, buffer in zip(numbers, results, strict=True):
                memory = host_memory_of(self._shardings[number])
                (made[number],) = actions.add(Copy(memory), [buffer], 1) if memory else (buffer,)
            in_flight.append(Finish(tuple(numbers), sum(j.plan.target.block_bytes for j in jobs)))
            # Without a limit, a batch starts before the last one has ended.
            if plan.options.max_scratch_bytes is not None or len(in_flight) > 1:
                actions.add(first := in_flight.pop(0), map(made.__getitem__, first.tensors))
        for last in in_flight:
            actions.add(last, map(made.__getitem__, last.tensors))
        return Runner(actions, (), "transfer")

    def _reader(self, actions: ActionList, made: dict[int, int]) -> Callable[[Read], int]:
        """Return a function that gives the buffer of a read, in device memory, for one batch."""
        first_result = len(self._specs) - len(self._shardings)

        @functools.cache
        def whole(array: int) -> int:
            if array < first_result:
                return actions.add(Load(array), results=1)[0]
            buffer, sharding = made[array - first_result], self._shardings[array - first_result]
            return actions.add(Copy(None), [buffer], 1)[0] if host_memory_of(sharding) else buffer

        @functools.cache
        def part_of(array: int, part: TensorSpec) -> int:
            if part is self._specs[array] or part == self._specs[array]:
                return whole(array)
            view = View(part.geometry.storage_shape, storage_sharding(part))
            return actions.add(view, [whole(array)], 1)[0]

        return lambda read: part_of(read.array, read.part)
