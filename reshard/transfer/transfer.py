"""`Transfer`: a transform and a move of a whole tree, prepared once and run often."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array

from reshard.devices.hosts.agreement import Agreement, agreement_on
from reshard.devices.hosts.facts import Fact, option_facts, tensor_facts
from reshard.devices.programs import outside_set_mesh
from reshard.hardware.options import Options, options_or_default
from reshard.ir.accumulation import with_wide_sums
from reshard.ir.fingerprint import code_facts
from reshard.ir.graph import Graph, Value
from reshard.layout.mesh import ProcessMesh
from reshard.planner.routing import context
from reshard.planner.tree_plan import TreePlan
from reshard.runtime.donation import Donation
from reshard.tensor import models
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import about
from reshard.tensor.transform_graph import traced_transform
from reshard.transfer.actions import TransferActions
from reshard.transfer.batches import Batch, batches_of, plan_of_batches
from reshard.transfer.expressions import expressions_of
from reshard.transfer.job_plan import busiest_device
from reshard.transfer.jobs import jobs_of
from reshard.transfer.results import Result, leaves_of_out, lent_storages, results_of, spoiled
from reshard.transfer.sources import Sources, array_of, firsts_among, unplaced_facts
from reshard.utils.garbage_collection import without_collection
from reshard.utils.units import counted

_NOTES = {
    False: "The transfer stopped part-way, so `out` cannot be read. To repair it, pass this "
    "error's `tree` as `out` to the next call. With donate=True, it has the finished results.",
    True: "The transfer was complete all the same. This error's `tree` has the results.",
}


class Transfer:
    """A transform and a move of a whole tree, prepared once and run often.

    Args:
        sources: The tree that each call will get. Only its shapes, dtypes and layouts are kept, so
            `TensorSpec`s and `jax.ShapeDtypeStruct`s serve too, and planning needs no devices.
        targets: Where the result goes: one target for all, a matching tree, or `Rules`.
        transform: Ordinary JAX code from that tree to another, at whole shapes.
        options: How the moves are planned. `max_scratch_bytes` covers the transform too.
    """

    @without_collection()
    def __init__(
        self,
        sources: Any,
        targets: Any,
        *,
        transform: Callable[[Any], Any] | None = None,
        options: Options | None = None,
    ) -> None:
        self._options, self._context = options_or_default(options), context()
        flat = FlatTree(sources, jax.ShapeDtypeStruct)
        graph, made = (None, flat) if transform is None else traced_transform(transform, flat)
        self._made = None if transform is None else made
        """The tree of the results, unless it is that of the sources."""
        self._results = results_of(made, targets)
        mesh = self._results[0].spec.process_mesh if self._results else ProcessMesh([0])
        self._sources = Sources(flat, mesh, is_traced=transform is not None)
        values = () if graph else tuple(Value(s.shape, s.dtype) for s in self._sources.specs)
        self._graph = with_wide_sums(graph, self._options) if graph else Graph(values, (), values)
        # Which sources are one array may change from call to call, and each way has its own plan.
        self._batches = functools.lru_cache(maxsize=4)(self._planned)
        self._actions = functools.lru_cache(maxsize=4)(self._built)
        self._firsts, self._has_failed = firsts_among(flat.arrays), False
        self._batches(self._firsts)
        flat.forget_arrays()

    @functools.cached_property
    def plan(self) -> TreePlan:
        """What a call does, as from `plan_tree`. Its tensors have the names of the results."""
        sizes: collections.Counter[ProcessMesh] = collections.Counter()
        sources = (self._sources.specs[number] for number in set(self._firsts))
        for spec in (*sources, *(result.spec for result in self._results)):
            sizes[spec.process_mesh] += spec.block_bytes
        names, data = [result.name for result in self._results], busiest_device(sizes.items())
        return plan_of_batches(self._batches(self._firsts), names, data, self._options)

    def __call__(self, sources: Any, *, out: Any = None, donate: bool = False) -> Any:
        """Return the transformed tree at its targets, once it is complete there.

        Args:
            out: A tree like the result, whose memory is filled. Its DistTensors then hold the new
                values. Its JAX arrays are used up, so go on with those that are returned.
            donate: Free each source once it has been read for the last time.

        If a call fails part-way, `out` cannot be read until it has been passed to one that ends.
        """
        flat = self._sources.checked(sources)
        made = self._made or flat
        olds: list[Any] = [None] * len(self._results)
        storages = [*olds]
        if out is not None:
            olds = leaves_of_out(out, made)
            storages = lent_storages(self._results, olds, flat, self._has_failed)
        actions, agreement = self._actions(firsts_among(flat.arrays))
        runner = actions.runner(has_out=out is not None)
        donation = Donation([*map(array_of, flat.arrays)]) if donate else None
        finished: list[int] | None = None
        batch_numbers, load = itertools.count(), functools.partial(self._sources.loaded, flat)

        def on_finish(numbers: Sequence[int], made: Sequence[Array]) -> None:
            assert finished is not None
            for number, storage in zip(numbers, made, strict=True):
                storages[number] = storage
            finished.extend(numbers)
            if donation:
                donation.release(actions.last_reads[next(batch_numbers)])

        def run() -> None:
            nonlocal finished
            finished = []
            # A program cannot write into host memory, so an offloaded result gets new memory.
            pairs = zip(self._results, storages, strict=True)
            runner.run([None if r.location.host_memory else x for r, x in pairs], on_finish, load)

        def tree(leaves: list[Any]) -> Any:
            rebuilt = made.rebuilt(leaves)
            if out is not None and made.outline.variables:
                models.assign(out, rebuilt)
            return rebuilt

        try:
            if agreement:
                agreement.run(run, self._facts_of_call(flat, agreement), ends_together=True)
            else:
                run()
            self._has_failed = False
            return tree([*map(Result.handed, self._results, storages, olds)])
        except BaseException as error:
            if finished is None:
                vars(error)["tree"] = out
                raise
            is_complete = len(finished) == len(self._results)
            # What is finished may be the only copy of a donated source.
            kept = set(finished) if donate or is_complete else ()
            rows = enumerate(zip(self._results, storages, olds, strict=True))
            leaves = [r.handed(x, old) if n in kept else spoiled(x, old) for n, (r, x, old) in rows]
            self._has_failed, vars(error)["tree"] = not is_complete, tree(leaves)
            error.add_note(_NOTES[is_complete])
            raise

    def __repr__(self) -> str:
        sources = counted(len(self._sources.specs), "source")
        return f"Transfer({sources}, {counted(len(self._results), 'result')})"

    def _planned(self, firsts: tuple[int, ...]) -> list[Batch]:
        roots, results = expressions_of(self._graph, firsts), [r.named for r in self._results]
        jobs = jobs_of(roots, self._sources.named, results, self._options, self._context)
        return batches_of(jobs, self._options)

    @outside_set_mesh
    def _built(self, firsts: tuple[int, ...]) -> tuple[TransferActions, Agreement | None]:
        specs = [*self._sources.specs, *(result.spec for result in self._results)]
        shardings = [about(result.name, result.sharding) for result in self._results]
        agreement = agreement_on((spec.process_mesh for spec in specs), lambda: self._facts(firsts))
        return TransferActions(self._batches(firsts), specs, shardings), agreement

    def _facts_of_call(self, flat: FlatTree, agreement: Agreement) -> list[Fact]:
        """Two transfers that look alike, as an actor's and a critic's may, differ in age."""
        first = agreement.first_round
        age = "a new one" if first is None else f"the one that was their call number {first}"
        return [("which Transfer is called", age), *unplaced_facts(flat)]

    def _facts(self, firsts: tuple[int, ...]) -> Iterator[Fact]:
        names, specs = [repr(r.name) for r in self._results], [r.spec for r in self._results]
        yield "the call", "a Transfer"
        yield from tensor_facts(
            "source", [*map(repr, self._sources.flat.names)], self._sources.specs
        )
        yield "which sources are one array", str([(n, f) for n, f in enumerate(firsts) if n != f])
        yield from tensor_facts("result", names, specs)
        yield from code_facts(self._graph, with_constants=True)
        yield from option_facts(self._options)
