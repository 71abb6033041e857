"""`PullPlan`: how a server makes its results from the snapshots of one manifest.

Large results are streamed first, window by window. The others are a transfer within the server,
whose sources are pulled when its runner loads them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import jax
from jax import Array

from reshard.devices.programs import outside_set_mesh
from reshard.hardware.options import Options
from reshard.ir.graph import Graph
from reshard.layout.dist_attr import replicated
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import refuse_any, with_least_checked
from reshard.planner.routing import PlanContext
from reshard.storage.host import HostArray, check_width
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import about
from reshard.tensor.transform_graph import traced_transform
from reshard.transfer.actions import TransferActions
from reshard.transfer.batches import Batch, batches_of
from reshard.transfer.expressions import expressions_of
from reshard.transfer.jobs import NamedSpec, jobs_of
from reshard.transfer.remote.channel import reading
from reshard.transfer.remote.data_link import MAX_OFFER_BYTES
from reshard.transfer.remote.download import ROUNDS_UNDER_WAY, DownloadPlan, Fetch
from reshard.transfer.remote.landing import Gather, Landing, wanted_layouts
from reshard.transfer.remote.manifest import Manifest
from reshard.transfer.remote.recipe import followed
from reshard.transfer.remote.streams import Stream, StreamPlanner, stream_runner
from reshard.transfer.results import Result

_LEAST_ROUND_BYTES = 256 << 10


class PullPlan:
    """Planned and checked when it is made. Its programs are compiled by the first run."""

    @outside_set_mesh
    def __init__(
        self, manifest: Manifest, results: Sequence[Result], options: Options, now: PlanContext
    ) -> None:
        self._manifest, self._results, self._now = manifest, results, now
        shardings = [about(result.name, result.sharding) for result in results]
        for value in manifest.values:
            check_width(value.spec.dtype)
        self._landing = functools.cache(functools.partial(Landing, options=options, now=now))
        limit = options.max_scratch_bytes
        self._streams, self._rest, sources, batches = with_least_checked(
            lambda limit: self._within(attrs.evolve(options, max_scratch_bytes=limit)), limit
        )
        self._streaming = stream_runner(self._streams, [shardings[s.result] for s in self._streams])
        specs = [*sources, *(results[number].spec for number in self._rest)]
        actions = TransferActions(batches, specs, [shardings[number] for number in self._rest])
        self._finishing = actions.runner(has_out=True)

        self._windows = [
            (maker, stream.fetches(number))
            for stream in self._streams
            for number, (_, maker) in enumerate(stream.windows)
        ]
        self._loads = [[*self._fetches_of(batch, sources)] for batch in batches]
        self._gather = functools.cache(Gather)
        uses = [fetch for _, fetches in self._windows for fetch in fetches]
        uses += [fetch for fetches in self._loads for fetch in fetches]
        share = MAX_OFFER_BYTES if limit is None else limit // ROUNDS_UNDER_WAY
        round_bytes = min(max(share, _LEAST_ROUND_BYTES), MAX_OFFER_BYTES)
        self.download = DownloadPlan(uses, manifest.values, round_bytes)

    def run(self, storages: list[Any], take: Callable[[Fetch], Mapping[int, HostArray]]) -> None:
        """Replace each storage, or None, by that of the result as soon as it is complete.

        Args:
            take: Gives the blocks of a fetch.
        """

        batches, landed = filter(None, self._loads), dict[int, Array]()

        def fetched(fetches: Sequence[Fetch]) -> list[Array]:
            gather = self._gather(tuple(fetch.landing for fetch in fetches))
            return gather([fetch.landing.storage(take(fetch)) for fetch in fetches])

        def window(number: int) -> Array:
            maker, fetches = self._windows[number]
            return maker.made(fetched(fetches).__getitem__)

        def load(source: int) -> Array:
            """A batch loads each of its sources once, and all land when it asks for the first."""
            if source < len(self._manifest.values):
                if not landed:
                    fetches = next(batches)
                    landed.update(zip((f.value for f in fetches), fetched(fetches), strict=True))
                return landed.pop(source)
            return storages[self._streams[source - len(self._manifest.values)].result]

        def keep(numbers: Sequence[int], made: Sequence[Array]) -> None:
            for number, storage in zip(numbers, made, strict=True):
                storages[number] = storage

        self._streaming.run([storages[stream.result] for stream in self._streams], keep, window)
        # A program cannot write into host memory, so an offloaded result gets new memory.
        lent = [None if self._results[n].location.host_memory else storages[n] for n in self._rest]
        self._finishing.run(lent, lambda ns, made: keep([self._rest[n] for n in ns], made), load)

    def _fetches_of(self, batch: Batch, sources: Sequence[TensorSpec]) -> Iterator[Fetch]:
        for source in dict.fromkeys(read.array for job in batch.jobs for read in job.reads):
            if source < len(self._manifest.values):
                yield Fetch(source, self._landing(sources[source], sources[source].block_shape))

    def _within(
        self, options: Options
    ) -> tuple[list[Stream], list[int], list[TensorSpec], list[Batch]]:
        """Return the streams, the other results, and the sources and batches that make those."""
        limit, results = options.max_scratch_bytes, self._results
        planner, streams = StreamPlanner(self._landing, options, self._now), list[Stream]()
        if any(map(planner.is_large, results)):
            graph = self._graph([], range(len(results)))
            streams += planner.streams(expressions_of(graph, range(len(graph.inputs))), results)
        if limit is not None:
            needs = ((stream.scratch_bytes, results[stream.result].name) for stream in streams)
            refuse_any([need for need in needs if need[0] > limit], limit)
        rest = sorted(set(range(len(results))).difference(stream.result for stream in streams))
        if not rest:
            return streams, [], [], []
        graph = self._graph(streams, rest)
        wanted = wanted_layouts(graph, [results[number].spec for number in rest])
        unread, sources = replicated(results[0].spec.process_mesh), []
        for value in graph.inputs[: len(self._manifest.values)]:
            spec = wanted.get(value) or TensorSpec(value.shape, value.dtype, unread)
            size = self._landing(spec, spec.block_shape).device_bytes if value in wanted else 0
            sources.append(NamedSpec("", spec, False, size))
        sources += [results[stream.result].named for stream in streams]
        roots = expressions_of(graph, range(len(sources)))
        jobs = jobs_of(roots, sources, [results[n].named for n in rest], options, self._now)
        return streams, rest, [source.spec for source in sources], batches_of(jobs, options)

    def _graph(self, streams: Sequence[Stream], rest: Sequence[int]) -> Graph:
        """Return the graph from the snapshot's values and the streamed results to the others."""
        values, recipe, _, lines = self._manifest

        def finish(arrays: Sequence[Array]) -> list[Array]:
            pairs = zip(streams, arrays[len(values) :], strict=True)
            with reading("The publisher's recipe"):
                made = followed(recipe, arrays, {lines[stream.result]: x for stream, x in pairs})
            return [made[lines[number]] for number in rest]

        specs = [*(value.spec for value in values), *(stream.target for stream in streams)]
        types = functools.cache(jax.ShapeDtypeStruct)
        given = FlatTree([types(spec.shape, spec.dtype) for spec in specs], jax.ShapeDtypeStruct)
        return traced_transform(finish, given)[0]
