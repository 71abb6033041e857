"""One call of a transfer: its batches in turn, with few of them in flight at once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding

from reshard.devices.arrays import host_memory_of, in_memory, regrouped
from reshard.devices.meshes import everywhere, storage_sharding
from reshard.devices.programs import outside_set_mesh
from reshard.hardware.options import Options
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.transfer.batches import Batch
from reshard.transfer.jobs import Read
from reshard.transfer.programs import BatchPrograms, Reads, StreamPrograms, programs_of
from reshard.utils.progress import progress_bar

_LONG_BYTES = 32 << 20


class Progress:
    """How far a call has come.

    Args:
        on_batch: Is told the number of each batch, once its results are made.
    """

    def __init__(self, on_batch: Callable[[int], None] | None) -> None:
        self.on_batch, self.has_begun = on_batch, False
        self.finished: list[int] = []
        """The numbers of the results that are complete."""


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
        shared = functools.cache(programs_of)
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

    def run(self, source: Callable[[int], Array], results: list[Any], progress: Progress) -> None:
        """Fill `results`. An entry that is an array already lends its memory to the new one.

        Args:
            source: Gives the storage of a source.
        """
        in_flight: collections.deque[int] = collections.deque()

        def finish(keep: int) -> None:
            while len(in_flight) > keep:
                number = in_flight.popleft()
                made = [job.result for job in self.batches[number].jobs]
                jax.block_until_ready([results[result] for result in made])
                progress.finished += made
                bar.update(self.sizes[number])
                if progress.on_batch:
                    progress.on_batch(number)

        with progress_bar(sum(self.sizes), "transfer", wanted=sum(self.sizes) > _LONG_BYTES) as bar:
            for number, programs in enumerate(self.programs):
                reads = self._reads(self.batches[number], source, results)
                progress.has_begun = True
                if isinstance(programs, StreamPrograms):
                    self._stream(number, programs, reads[0], results)
                else:
                    self._batch(number, programs, reads, results)
                del reads
                in_flight.append(number)
                finish(keep=0 if self.is_limited else 1)
            finish(keep=0)

    def _batch(
        self, number: int, programs: BatchPrograms, reads: Reads, results: list[Any]
    ) -> None:
        jobs, starts = self.batches[number].jobs, self._starts[number]
        received = programs.send(reads, starts)
        out = [self._lent(results, job.result) for job in jobs]
        for job, result in zip(jobs, programs.arrive(reads, received, starts, out), strict=True):
            results[job.result] = self._at_home(result, job.result)

    def _stream(
        self, number: int, programs: StreamPrograms, reads: list[Array], results: list[Any]
    ) -> None:
        (job,) = self.batches[number].jobs
        old, new = programs.meshes
        if self._lent(results, job.result) is None:
            ((results[job.result],),) = programs.blank()
        (reads,) = programs.prepare(reads, self._starts[number](old))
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


@outside_set_mesh
def _on_devices(numbers: int | tuple[int, ...], mesh: ProcessMesh) -> Array:
    """Return numbers on every device of a mesh, so that a warm call sends nothing from the host."""
    values = np.array(numbers, np.int32)
    with jax.transfer_guard("allow"):
        return jax.make_array_from_callback(
            values.shape, everywhere(mesh), lambda _: values, values.dtype
        )
