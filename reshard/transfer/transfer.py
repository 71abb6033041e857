"""`Transfer`: a transform and a move of a whole tree, prepared once and run often."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from reshard import models
from reshard.agreement import Fact, check_hosts_agree, option_facts
from reshard.flat_tree import FlatTree
from reshard.garbage import without_collection
from reshard.layout.mesh import ProcessMesh
from reshard.leaves import about
from reshard.options import Options, options_or_default
from reshard.planner.planning import context
from reshard.planner.tree_plan import TreePlan
from reshard.propagation.facts import code_facts, tensor_facts
from reshard.propagation.graph import Graph, Value
from reshard.transfer.batches import Batch, batches_of, plan_of_batches
from reshard.transfer.jobs import End, jobs_of
from reshard.transfer.kinds import busiest_device
from reshard.transfer.results import leaves_of_out, lent_storages, results_of
from reshard.transfer.running import Runner
from reshard.transfer.sources import Sources, firsts_among, freeing
from reshard.transfer.tracing import traced_transform
from reshard.units import counted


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
        self._graph = graph or Graph(values, (), values)
        # Which sources are one array may change from call to call, and each way has its own plan.
        self._batches = functools.lru_cache(maxsize=4)(self._planned)
        self._runner = functools.lru_cache(maxsize=4)(self._built)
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

        If a call fails part-way, the error's `tree` is `out` as it then stands, to be passed again.
        """
        flat = self._sources.checked(sources)
        made = self._made or flat
        olds, storages = [None] * len(self._results), [None] * len(self._results)
        if out is not None:
            olds = leaves_of_out(out, made, self._has_failed)
            storages = lent_storages(self._results, olds, flat)
        runner = self._runner(firsts_among(flat.arrays))
        on_done = freeing(flat.arrays, runner.last_reads) if donate else None

        def tree() -> Any:
            rows = zip(self._results, storages, olds, strict=True)
            rebuilt = made.rebuilt([result.handed(new, old) for result, new, old in rows])
            if out is not None and made.outline.variables:
                models.assign(out, rebuilt)
            return rebuilt

        try:
            runner.run(lambda n: self._sources.storage(flat.arrays[n], n), storages, on_done)
        except BaseException as error:
            self._has_failed, vars(error)["tree"] = True, tree()
            error.add_note(
                "The transfer stopped part-way. This error's `tree` has each result as far as it "
                "got. If you gave `out`, pass that tree as `out` to the next call."
            )
            raise
        self._has_failed = False
        return tree()

    def __repr__(self) -> str:
        sources = counted(len(self._sources.specs), "source")
        return f"Transfer({sources}, {counted(len(self._results), 'result')})"

    def _planned(self, firsts: tuple[int, ...]) -> list[Batch]:
        flat = self._sources.flat
        rows = zip(flat.names, self._sources.specs, flat.described, strict=True)
        sources = [End(name, spec, bool(leaf.host_memory)) for name, spec, leaf in rows]
        results = [End(r.name, r.spec, bool(r.place.host_memory)) for r in self._results]
        try:
            jobs = jobs_of(self._graph, sources, firsts, results, self._options, self._context)
        except RecursionError:
            raise ValueError(
                "The transform makes a result by a chain of several hundred ops, which is past the "
                "limit. Join many arrays with one jnp.stack or jnp.concatenate."
            ) from None
        return batches_of(jobs, self._options)

    def _built(self, firsts: tuple[int, ...]) -> Runner:
        specs = [*self._sources.specs, *(result.spec for result in self._results)]
        shardings = [about(result.name, result.sharding) for result in self._results]
        check_hosts_agree((spec.process_mesh for spec in specs), lambda: self._facts(firsts))
        return Runner(self._batches(firsts), specs, shardings, self._options)

    def _facts(self, firsts: tuple[int, ...]) -> Iterator[Fact]:
        names, specs = [repr(r.name) for r in self._results], [r.spec for r in self._results]
        yield from tensor_facts(
            "source", [*map(repr, self._sources.flat.names)], self._sources.specs
        )
        yield "which sources are one array", str([(n, f) for n, f in enumerate(firsts) if n != f])
        yield from tensor_facts("result", names, specs)
        yield from code_facts(self._graph, with_constants=True)
        yield from option_facts(self._options)
