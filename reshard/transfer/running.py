"""One call of a transfer: its batches in turn, with few of them in flight at once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding

from reshard.arrays import host_memory_of, in_memory, regrouped
from reshard.devices import everywhere, outside_set_mesh, storage_sharding
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.progress import progress_bar
from reshard.transfer.batches import Batch, Shape
from reshard.transfer.jobs import Read
from reshard.transfer.programs import BatchPrograms, StreamPrograms

_LONG_BYTES = 32 << 20


class _Departed(NamedTuple):
    """The storages that each job of a batch reads, and what is about to be sent."""

    reads: list[list[Array]]
    sent: list[Array]


class Runner:
    """Owns the programs of a transfer. Arrays are numbered sources first, then results.

    Args:
        shardings: The sharding of each result's storage.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        specs: Sequence[TensorSpec],
        shardings: Sequence[Sharding],
        options: Options,
    ) -> None:
        self.batches, self.specs, self.shardings = batches, specs, shardings
        self.first_result = len(specs) - len(shardings)
        self.is_limited = options.max_scratch_bytes is not None
        self.sizes = [sum(job.kind.target.block_bytes for job in jobs) for jobs, _ in batches]
        self.last_reads: dict[int, int] = {
            read.array: number
            for number, (jobs, _) in enumerate(batches)
            for job in jobs
            for read in job.reads
        }
        """For each array, the last batch that needs it."""
        self._numbers = functools.cache(_on_devices)
        shared = functools.cache(_programs)
        self.programs = [
            shared(shape, tuple(shardings[job.result].with_memory_kind("device") for job in jobs))
            for jobs, shape in batches
        ]
        self._starts = [
            functools.partial(
                self._numbers, tuple(n for job in jobs for read in job.reads for n in read.starts)
            )
            for jobs, _ in batches
        ]

    def run(
        self,
        source: Callable[[int], Array],
        results: list[Any],
        on_done: Callable[[int], None] | None,
    ) -> None:
        """Fill `results`. An entry that is an array already lends its memory to the new one.

        Args:
            source: Gives the storage of a source.
            on_done: Is told the number of each batch, once its results are made.
        """
        in_flight: collections.deque[int] = collections.deque()

        def finish(keep: int) -> None:
            while len(in_flight) > keep:
                number = in_flight.popleft()
                jax.block_until_ready([results[job.result] for job in self.batches[number].jobs])
                bar.update(self.sizes[number])
                if on_done:
                    on_done(number)

        departed: dict[int, _Departed] = {}
        with progress_bar(sum(self.sizes), "transfer", wanted=sum(self.sizes) > _LONG_BYTES) as bar:
            for number, programs in enumerate(self.programs):
                for soon in self._due(number):
                    if soon not in departed:
                        departed[soon] = self._depart(soon, source, results)
                go_on = self._stream if isinstance(programs, StreamPrograms) else self._arrive
                go_on(number, departed.pop(number), results)
                in_flight.append(number)
                finish(keep=0 if self.is_limited else 1)
            finish(keep=0)

    def _due(self, number: int) -> list[int]:
        """Return a batch, and the next one if that may get ready while this one travels."""
        following = self.batches[number + 1 : number + 2]
        is_ahead = following and not self.is_limited and not following[0].jobs[0].is_late
        return [number, number + 1] if is_ahead else [number]

    def _depart(self, number: int, source: Callable[[int], Array], results: list[Any]) -> _Departed:
        reads, programs = self._reads(self.batches[number], source, results), self.programs[number]
        is_stream = isinstance(programs, StreamPrograms)
        return _Departed(reads, [] if is_stream else programs.depart(reads, self._starts[number]))

    def _arrive(self, number: int, departed: _Departed, results: list[Any]) -> None:
        jobs, programs = self.batches[number].jobs, self.programs[number]
        received = programs.move.run(departed.sent)
        out = [self._lent(results, job.result) for job in jobs]
        made = programs.arrive(departed.reads, received, self._starts[number], out)
        for job, result in zip(jobs, made, strict=True):
            results[job.result] = self._at_home(result, job.result)

    def _stream(self, number: int, departed: _Departed, results: list[Any]) -> None:
        (job,), programs = self.batches[number].jobs, self.programs[number]
        old, new = programs.meshes
        if self._lent(results, job.result) is None:
            ((results[job.result],),) = programs.blank()
        (reads,) = programs.prepare(departed.reads[0], self._starts[number](old))
        for chunk in range(programs.route.chunks):
            (sent,) = programs.take(reads, self._starts[number](old), self._numbers(chunk, old))
            received = programs.move.run(sent)
            ((results[job.result],),) = programs.put(
                results[job.result], *received, self._numbers(chunk, new)
            )
            jax.block_until_ready((sent, results[job.result]))
            del sent, received
        results[job.result] = self._at_home(results[job.result], job.result)

    def _reads(
        self, batch: Batch, source: Callable[[int], Array], results: list[Any]
    ) -> list[list[Array]]:
        @functools.cache
        def whole(array: int) -> Array:
            is_source = array < self.first_result
            return in_memory(
                source(array) if is_source else results[array - self.first_result], None
            )

        @functools.cache
        def part_of(array: int, part: TensorSpec) -> Array:
            return regrouped(whole(array), part.geometry.storage_shape, storage_sharding(part))

        def storage(read: Read) -> Array:
            is_whole = read.part is self.specs[read.array] or read.part == self.specs[read.array]
            return whole(read.array) if is_whole else part_of(read.array, read.part)

        return [[*map(storage, job.reads)] for job in batch.jobs]

    def _lent(self, results: list[Any], number: int) -> Array | None:
        """A program cannot write into host memory, so an offloaded result gets new memory."""
        return None if host_memory_of(self.shardings[number]) else results[number]

    def _at_home(self, result: Array, number: int) -> Array:
        return in_memory(result, host_memory_of(self.shardings[number]))


def _programs(shape: Shape, shardings: tuple[Sharding, ...]) -> Any:
    if shape.kinds[0].is_streamed:
        return StreamPrograms(shape.kinds[0], shardings[0])
    return BatchPrograms(shape, shardings)


@outside_set_mesh
def _on_devices(numbers: int | tuple[int, ...], mesh: ProcessMesh) -> Array:
    """Return numbers on every device of a mesh, so that a warm call sends nothing from the host."""
    values = np.array(numbers, np.int32)
    with jax.transfer_guard("allow"):
        return jax.make_array_from_callback(
            values.shape, everywhere(mesh), lambda _: values, values.dtype
        )
