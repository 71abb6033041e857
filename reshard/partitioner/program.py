"""`SpmdProgram`: a function of whole arrays, partitioned, compiled and differentiable."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, Sharding

from reshard.devices.arrays import has_devices, is_traced, memory_of, with_sharding
from reshard.devices.hosts.facts import Fact, tensor_facts, value_facts
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import launcher, outside_set_mesh
from reshard.hardware.options import Options
from reshard.ir.arguments import Argument, Plain
from reshard.ir.cotangents import gradients_among
from reshard.ir.fingerprint import code_facts
from reshard.ir.markers import pin
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.chooser import Scheduler
from reshard.partitioner.codegen import checked_launcher, jitted
from reshard.partitioner.mesh_choice import best_mesh
from reshard.partitioner.meshes.boundary_moves import passed
from reshard.partitioner.partition import Partition, partitioned
from reshard.partitioner.pins import named_specs, placed_results, spread_arrays
from reshard.partitioner.plain_arguments import as_it_lies, placed
from reshard.partitioner.report.accounts import Names, explained
from reshard.partitioner.report.explanation import Explanation, check_all_requested
from reshard.partitioner.traced_function import TracedFunction
from reshard.planner.memory import with_least_checked
from reshard.storage.gradients import check_differentiable, cotangent_spec
from reshard.utils.garbage_collection import without_collection

CLOSED_OVER = (
    "Per-device code uses a DistTensor that it closes over. Pass the tensor as an argument of the "
    "function under local_map, which then gets its block."
)


class SpmdProgram:
    """Takes and returns flat lists: the storage of distributed tensors, and plain arrays.

    Args:
        is_transformed: Whether it is called under a JAX transformation. Then a float scalar is
            returned as a plain array unless a layout is given for it, since `jax.grad` needs one.
        donated: The arguments whose memory the results may take over. It is read after tracing.
        names: Returns the names of arguments and results, once the function has been traced.
        weak: The tensors among the arguments whose types are weak.
        wants_arrays: Whether the results that are given layouts become JAX arrays. If no argument
            is a tensor, the other results are then plain arrays too.
        meshes: The mesh to run on and the one that bare placements lie on, if they are known.
        scheduler: Gives the mesh and the layouts, if those are chosen already.
        is_private: Whether one host may run it without the others, since it needs nothing of them.

    Attributes:
        results: The spec of each result, or None for one that is a plain array.
    """

    @without_collection()
    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Argument],
        options: Options,
        *,
        strict: bool = False,
        is_transformed: bool = False,
        donated: Collection[int] = (),
        names: Callable[[], Names] = Names,
        weak: Collection[int] = (),
        wants_arrays: bool = False,
        meshes: tuple[ProcessMesh, ProcessMesh] | None = None,
        scheduler: Scheduler | None = None,
        is_private: bool = False,
    ) -> None:
        self._is_private = is_private
        self._options, self._strict, self._names = options, strict, names
        traced = TracedFunction(function, arguments, strict, options, weak)
        self._weak, self._weak_results = weak, traced.weak_results
        self._graph = graph = traced.graph
        self._arguments, self._closure, self._whole = traced.arguments, traced.closure, traced.whole
        self.holds_tracers = any(map(is_traced, self._closure))
        self._donated = () if self.holds_tracers else tuple(sorted(donated))
        self._backward = functools.lru_cache(maxsize=16)(self._transposed)
        self._unpartitioned: jax.stages.Wrapped | None = jax.jit(
            self._whole, donate_argnums=self._donated
        )
        """Runs the function if no mesh is named or it is refused. Else `_partition` is set."""
        self._refusal: ValueError | None = None
        self.results: list[TensorSpec | None] = [None] * len(graph.outputs)

        # Where only JAX's own arrays name the mesh, the results are JAX's own arrays too.
        is_placed, named = bool(placed_results(graph)), named_specs(graph, self._arguments)
        if scheduler:
            all_plain = False
        elif wants_arrays and is_placed:
            all_plain = not any(isinstance(a, TensorSpec) for a in self._arguments)
        else:
            all_plain = not named and not is_placed
        spread = spread_arrays(graph, self._arguments) if all_plain or not named else []
        specs = named or [spec for spec, _ in spread]
        self._meshes = (scheduler.mesh, scheduler.mesh) if scheduler else meshes
        if self._meshes is None and (best := best_mesh(specs)):
            self._meshes = best, specs[0].process_mesh
        if self._meshes is None and is_placed:
            raise ValueError(
                "out_attrs gives placements, but nothing names a mesh. Pass a DistTensor, or give "
                "out_attrs as TensorDistAttr(mesh, placements)."
            )
        if self._meshes is None:
            return
        mesh, first_mesh = self._meshes
        self._like = next(
            (s for spec, s in spread if all_plain and spec.process_mesh == mesh), None
        )

        def within(limit: int | None) -> Partition:
            found = partitioned(
                graph,
                self._arguments,
                mesh,
                attrs.evolve(options, max_scratch_bytes=limit),
                first_mesh=first_mesh,
                strict=strict,
                is_transformed=is_transformed or self.holds_tracers,
                all_plain=all_plain,
                gradients=gradients_among(graph, *names()[2:]),
                donated=self._donated,
                scheduler=scheduler,
            )
            if limit is not None:
                # Plans every move, so that one past the limit is refused.
                explained(found, names())
            return found

        try:
            self._partition = partition = with_least_checked(within, options.max_scratch_bytes)
        except ValueError as refusal:
            if strict or not all_plain or is_placed:
                raise
            # `jax.jit` runs such a function as it is. Only what it communicates cannot be told.
            self._refusal = refusal
            return
        self._unpartitioned = None
        pairs = zip(partition.is_plain, partition.results, strict=True)
        self.results = [None if is_plain else spec for is_plain, spec in pairs]
        for number, move in partition.departures.items():
            self.results[number] = move.target
        for sentence in () if meshes else partition.ignored:
            warnings.warn(sentence, stacklevel=1)

    @functools.cached_property
    @without_collection()
    def explanation(self) -> Explanation:
        if self._refusal:
            raise self._refusal
        if not self._unpartitioned:
            return explained(self._partition, self._names())
        # A function that names no mesh is explained on one device, unless only `jax.jit` runs it.
        mesh, shapes = ProcessMesh([0]), [Plain(a.shape, a.dtype) for a in self._arguments]
        try:
            alone = partitioned(self._graph, shapes, mesh, self._options, donated=self._donated)
        except ValueError:
            return Explanation()
        return explained(alone, self._names())

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Array]:
        arrays = unshared((*arrays, *self._closure), self._donated)
        if self._unpartitioned:
            return self._unpartitioned(*arrays)
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(CLOSED_OVER)
        run, arrays = self._compiled, self._entered(arrays)
        results = (self._differentiable if any(map(is_traced, arrays)) else run)(*arrays)
        if self._partition.departures:
            results = passed(results, self._partition.departures, self._options)
        if self._like is None:
            return results
        rows = zip(results, self._partition.results, self._partition.is_plain, strict=True)
        return [_on_mesh_of(self._like, x, spec) if is_plain else x for x, spec, is_plain in rows]

    def _entered(self, given: Sequence[Any]) -> list[Any]:
        """Return the arguments on the program's mesh."""
        arrays, moves = [*given], dict(self._partition.arrivals)
        for number, sharding in self._plain_shardings:
            move, argument = moves.get(number), self._arguments[number]
            if move and not move.value.is_opaque and has_devices(argument.sharding):  # type: ignore[union-attr, arg-type]
                arrays[number] = as_it_lies(arrays[number], move.source)
            else:
                moves.pop(number, None)
                arrays[number] = placed(arrays[number], sharding)
        return passed(arrays, moves, self._options) if moves else arrays

    def lower(self) -> jax.stages.Lowered:
        """Return the program as JAX lowers it, with storage for each tensor."""
        arguments = self._arguments if self._unpartitioned else self._entries
        shapes = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type, sharding=a.sharding)
            if isinstance(a, Plain)
            else jax.ShapeDtypeStruct(
                a.geometry.storage_shape,
                a.dtype,
                weak_type=number in self._weak,
                sharding=storage_sharding(a),
            )
            for number, a in enumerate(arguments)
        ]
        if self._unpartitioned:
            return self._unpartitioned.lower(*shapes)
        return outside_set_mesh(self._jitted.lower)(*shapes)

    @functools.cached_property
    def _entries(self) -> list[Argument]:
        """The arguments as they are once they have entered."""
        return [
            a._replace(sharding=storage_sharding(spec))
            if isinstance(a, Plain) and spec.geometry.is_plain
            else spec
            for a, spec in zip(self._arguments, self._partition.arguments, strict=True)
        ]

    @functools.cached_property
    def _plain_shardings(self) -> list[tuple[int, NamedSharding]]:
        """The number of each plain argument, with the sharding in which it enters."""
        pairs = enumerate(zip(self._arguments, self._partition.arguments, strict=True))
        return [(n, storage_sharding(spec)) for n, (a, spec) in pairs if isinstance(a, Plain)]

    @functools.cached_property
    def _compiled(self) -> Callable[..., Sequence[Array]]:
        if self._is_private:
            return launcher(self._jitted, self._partition.mesh)
        names, count = self._names().arguments, len(self._arguments) - len(self._closure)
        plain = {
            number: names[number] if number < len(names) else f"number {number}"
            for number, argument in enumerate(self._arguments[:count])
            if isinstance(argument, Plain)
        }
        return checked_launcher(lambda: self._jitted, self._partition.mesh, self._facts, plain)

    def _facts(self) -> Iterator[Fact]:
        names = self._names()
        yield "the call", "a function under spmd, or an operator"
        yield from tensor_facts("argument", names.arguments, self._partition.arguments)
        yield from (
            (f"options.{k}", repr(x)) for k, x in attrs.asdict(self._options, recurse=False).items()
        )
        yield "strict", str(self._strict)
        yield from tensor_facts("result", names.results, self._partition.results)
        yield from code_facts(self._graph, with_constants=True)
        closed = (f"array {n} that the function closes over" for n in range(len(self._closure)))
        yield from value_facts(zip(closed, self._closure, strict=True))
        for number, move in enumerate(self.explanation.moves):
            yield f"move {number} of the program", str(move.plan.steps)

    @functools.cached_property
    def _jitted(self) -> jax.stages.Wrapped:
        if self._strict:
            check_all_requested(self.explanation)
        return jitted(self._partition, self._weak_results)

    @functools.cached_property
    def _differentiable(self) -> Callable[..., Sequence[Array]]:
        """Backward, the gradient of the whole function is partitioned, so it sees no padding."""
        run = jax.custom_vjp(lambda *arrays: self._compiled(*arrays))

        def forward(*primals: Any) -> tuple[Sequence[Array], Any]:
            arrays = [primal.value for primal in primals]
            # Which arguments vary must reach the backward pass as structure, not as arrays.
            return run(*arrays), (arrays, {n: None for n, p in enumerate(primals) if p.perturbed})

        def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
            arrays, varied = saved
            used = {n: x for n, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
            used = {n: x for n, x in used.items() if x.dtype != jax.dtypes.float0}
            numbers = tuple(n for n in varied if jnp.issubdtype(arrays[n].dtype, jnp.inexact))
            found = self._backward(numbers, tuple(used))([*arrays, *used.values()])
            return tuple(map(dict(zip(numbers, found, strict=True)).get, range(len(arrays))))

        run.defvjp(forward, backward, symbolic_zeros=True)
        return run

    def _transposed(self, varied: tuple[int, ...], used: tuple[int, ...]) -> SpmdProgram:
        """Return the program from arguments and cotangents of some results to some gradients."""
        specs = [self._partition.arguments[n] for n in varied]
        ends = [self._partition.results[n] for n in used]
        for spec in (*specs, *ends):
            check_differentiable(spec)
        count = len(self._arguments)

        def gradients(*arrays: Array) -> list[Array]:
            def results(*some: Array) -> list[Array]:
                given = dict(zip(varied, some, strict=True))
                found = self._whole(*(given.get(n, x) for n, x in enumerate(arrays[:count])))
                return [found[n] for n in used]

            found = jax.vjp(results, *(arrays[n] for n in varied))[1]([*arrays[count:]])
            # By way of `cotangent_spec`, avg, max and min get the gradient in every term.
            return [
                pin(pin(x, cotangent_spec(spec).dist_attr), spec.dist_attr, is_result=True)
                for x, spec in zip(found, specs, strict=True)
            ]

        return SpmdProgram(
            gradients,
            [*self._entries, *ends],
            self._options,
            strict=self._strict,
            weak=self._weak,
            meshes=self._meshes,
        )


def _on_mesh_of(sharding: Sharding, result: Array, spec: TensorSpec) -> Array:
    """Return a result on the very mesh of `sharding`, whose axes may be of another type."""
    ours = storage_sharding(spec)
    if not isinstance(sharding, NamedSharding) or sharding.mesh == ours.mesh:
        return result
    theirs = NamedSharding(sharding.mesh, ours.spec)
    return jax.device_put(result, theirs) if is_traced(result) else with_sharding(result, theirs)


def unshared(arrays: Sequence[Any], donated: Sequence[int]) -> Sequence[Any]:
    """Copy each donated array that another argument is too, on which XLA may crash."""
    if not donated or any(map(is_traced, arrays)):
        return arrays
    results, places = [*arrays], [*map(memory_of, arrays)]
    uses = collections.Counter(places)
    for number in donated:
        if uses[key := places[number]] > 1 and isinstance(arrays[number], Array):
            uses[key] -= 1
            results[number] = jnp.copy(arrays[number])
    return results
