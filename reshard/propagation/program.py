"""`Program`: a function of whole arrays, partitioned, compiled and differentiable."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, Sharding

from reshard import compat
from reshard.agreement import Fact, check_hosts_agree
from reshard.arrays import memory_of
from reshard.devices import jax_mesh, launcher, outside_set_mesh, storage_sharding
from reshard.functions.blocks import with_padding
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.propagation.arguments import Argument, Plain, placed, plain_argument
from reshard.propagation.explanation import Explanation, check_all_requested, explained
from reshard.propagation.facts import code_facts, move_facts, tensor_facts
from reshard.propagation.graph import Graph
from reshard.propagation.hints import hint_p
from reshard.propagation.lowering import run_schedule
from reshard.propagation.markers import inside_spmd, pin, pin_p
from reshard.propagation.offloading import fetched
from reshard.propagation.partition import Partition, partitioned, placed_results
from reshard.propagation.reading import Reader
from reshard.propagation.shardings import has_devices, own_layout
from reshard.propagation.tracing import one_mesh, traced_with_mesh
from reshard.propagation.unasked import remember_unasked
from reshard.storage.gradients import check_differentiable, cotangent_spec
from reshard.storage.native import is_traced

CLOSED_OVER = (
    "Per-device code uses a DistTensor that it closes over. Pass the tensor as an argument of the "
    "function under local_map, which then gets its block."
)


class Names(NamedTuple):
    """What the caller calls the arguments and the results, for messages."""

    arguments: Sequence[str] = ()
    results: Sequence[str] = ()


class Program:
    """Takes and returns flat lists: the storage of distributed tensors, and plain arrays.

    Args:
        is_transformed: Whether it is called under a JAX transformation. Then a float scalar is
            returned as a plain array unless a layout is given for it, since `jax.grad` needs one.
        donated: The arguments whose memory the results may take over.
        names: Returns the names of arguments and results, once the function has been traced.
        unasked: The arguments whose Partial terms are not the caller's, but an earlier program's.

    Attributes:
        results: The spec of each result, or None for one that is a plain array.
        unasked_results: The results that are Partial although nobody asked for that.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        arguments: Sequence[Argument],
        options: Options,
        *,
        strict: bool = False,
        is_transformed: bool = False,
        donated: tuple[int, ...] = (),
        names: Callable[[], Names] = Names,
        unasked: tuple[int, ...] = (),
    ) -> None:
        self._options, self._strict, self._names, self._unasked = options, strict, names, unasked
        with inside_spmd(strict, options):
            self._jaxpr = traced_with_mesh(function, arguments)
        reader = Reader(is_program=True)
        graph = reader.graph(self._jaxpr)
        self._graph = graph = attrs.evolve(graph, inputs=(*graph.inputs, *reader.captured))
        captured = reader.captured.values()
        self._closure = [array.storage for array in captured]
        self._arguments = [*arguments, *(c.spec or plain_argument(c.storage) for c in captured)]
        self.holds_tracers = any(map(is_traced, self._closure))
        self._donated = () if self.holds_tracers else donated
        self._backward = functools.lru_cache(maxsize=16)(self._transposed)
        self._partition: Partition | None = None
        self._refusal: ValueError | None = None
        self.results: list[TensorSpec | None] = [None] * len(graph.outputs)
        self.unasked_results: tuple[int, ...] = ()

        mesh, is_placed = _named_mesh(graph, self._arguments), bool(placed_results(graph))
        # Where only JAX's own arrays name the mesh, the results are JAX's own arrays too.
        self._like = None if mesh else _first_sharding(graph, self._arguments)
        if self._like:
            mesh = own_layout(*self._like).process_mesh
        if mesh is None and is_placed:
            raise ValueError(
                "out_attrs gives placements, but nothing names a mesh. Pass a DistTensor, or give "
                "out_attrs as TensorDistAttr(mesh, placements)."
            )
        if mesh is None:
            return
        if is_placed:
            self._like = None
        try:
            self._partition = partition = partitioned(
                graph,
                self._arguments,
                mesh,
                options,
                strict=strict,
                is_transformed=is_transformed or self.holds_tracers,
                all_plain=self._like is not None,
                unasked=unasked,
            )
        except ValueError as refusal:
            if strict or self._like is None:
                raise
            # `jax.jit` runs such a function as it is. Only what it communicates cannot be told.
            self._refusal = refusal
            return
        pairs = zip(partition.is_plain, partition.results, strict=True)
        self.results = [None if is_plain else spec for is_plain, spec in pairs]
        self.unasked_results = tuple(n for n, axes in enumerate(partition.schedule.unasked) if axes)
        for sentence in partition.ignored:
            warnings.warn(sentence, stacklevel=1)

    @functools.cached_property
    def explanation(self) -> Explanation:
        if self._refusal:
            raise self._refusal
        if self._partition is None:
            return Explanation()
        return explained(self._partition.arrivals, self._partition.schedule, self._options)

    @property
    def takes_terms(self) -> bool:
        """Whether any argument, or any tensor that the function closes over, is Partial."""
        return any(isinstance(a, TensorSpec) and a.geometry.partial_axes for a in self._arguments)

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Array]:
        arrays = _unshared((*arrays, *self._closure), self._donated)
        if self._partition is None:
            return self._unpartitioned(*arrays)
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(CLOSED_OVER)
        # The hosts compare their programs before any of them waits for the others' data.
        run, arrays = self._compiled, [*arrays]
        for number, sharding in self._plain_shardings:
            arrays[number] = placed(arrays[number], sharding)
        results = (self._differentiable if any(map(is_traced, arrays)) else run)(*arrays)
        for number in self.unasked_results:
            remember_unasked(results[number])
        if self._like is None:
            return results
        pairs = zip(results, self._partition.results, strict=True)
        return [_on_mesh_of(self._like[0], x, spec) for x, spec in pairs]

    def lower(self) -> jax.stages.Lowered:
        """Return the program as JAX lowers it, with storage for each tensor."""
        shapes = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type, sharding=a.sharding)
            if isinstance(a, Plain)
            else jax.ShapeDtypeStruct(
                a.geometry.storage_shape, a.dtype, sharding=storage_sharding(a)
            )
            for a in self._arguments
        ]
        if self._partition is None:
            return self._unpartitioned.lower(*shapes)
        for number, sharding in self._plain_shardings:
            shapes[number] = shapes[number].update(sharding=sharding)
        return outside_set_mesh(self._jitted.lower)(*shapes)

    def _whole(self, *arrays: Any) -> list[Any]:
        """The function itself, with what it closes over as further arguments."""
        jaxpr, constants = compat.opened(self._jaxpr)
        count = len(jaxpr.invars)
        given = dict(zip(map(id, self._closure), arrays[count:], strict=True))
        constants = [given[id(c)] if is_traced(c) else c for c in constants]
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays[:count])

    @functools.cached_property
    def _unpartitioned(self) -> jax.stages.Wrapped:
        return jax.jit(self._whole, donate_argnums=self._donated)

    @functools.cached_property
    def _plain_shardings(self) -> list[tuple[int, NamedSharding]]:
        """The number of each plain argument, with the sharding in which it enters."""
        assert self._partition is not None
        pairs = enumerate(zip(self._arguments, self._partition.arguments, strict=True))
        return [(n, storage_sharding(spec)) for n, (a, spec) in pairs if isinstance(a, Plain)]

    @functools.cached_property
    def _compiled(self) -> Callable[..., Sequence[Array]]:
        assert self._partition is not None
        check_hosts_agree([self._partition.mesh], self._facts)
        return launcher(self._jitted, self._partition.mesh)

    def _facts(self) -> Iterator[Fact]:
        assert self._partition is not None
        names = self._names()
        yield from tensor_facts("argument", names.arguments, self._partition.arguments)
        yield from ((f"options.{k}", repr(x)) for k, x in attrs.asdict(self._options).items())
        yield "strict", str(self._strict)
        yield from tensor_facts("result", names.results, self._partition.results)
        yield from code_facts(self._graph, with_constants=True)
        yield from move_facts(self.explanation)

    @functools.cached_property
    def _jitted(self) -> jax.stages.Wrapped:
        partition = self._partition
        assert partition is not None
        mesh, schedule, specs, ends = (
            partition.mesh,
            partition.schedule,
            partition.arguments,
            partition.results,
        )
        if self._strict:
            check_all_requested(self.explanation)

        def spmd(*shards: Array) -> list[Array]:
            blocks = [x.reshape(s.block_shape) for x, s in zip(shards, specs, strict=True)]
            results = map(fetched, run_schedule(schedule, blocks, {}, mesh, self._options))
            return [
                x if value.is_opaque else as_shard(x, spec)
                for x, (value, _), spec in zip(results, schedule.outputs, ends, strict=True)
            ]

        given, made = ([*map(storage_sharding, side)] for side in (specs, ends))
        per_device = jax.shard_map(
            spmd,
            mesh=jax_mesh(mesh),
            in_specs=tuple(sharding.spec for sharding in given),
            out_specs=[sharding.spec for sharding in made],
            check_vma=False,
        )
        return jax.jit(per_device, out_shardings=made, donate_argnums=self._donated)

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

    def _transposed(self, varied: tuple[int, ...], used: tuple[int, ...]) -> Program:
        """Return the program from arguments and cotangents of some results to some gradients."""
        assert self._partition is not None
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

        cotangents = (count + place for place, n in enumerate(used) if n in self.unasked_results)
        return Program(
            gradients,
            [*self._arguments, *ends],
            self._options,
            strict=self._strict,
            unasked=(*self._unasked, *cotangents),
        )


def _named_mesh(graph: Graph, arguments: Sequence[Argument]) -> ProcessMesh | None:
    """Return the mesh of the tensors, and of the layouts that `constrain` and `out_attrs` give."""
    targets = [op.params["target"] for op in graph.all_ops() if op.primitive is pin_p]
    named = (x for x in (*arguments, *targets) if isinstance(x, TensorSpec | TensorDistAttr))
    return one_mesh(x.process_mesh for x in named)


def _first_sharding(graph: Graph, arguments: Sequence[Argument]) -> tuple[Sharding, int] | None:
    """Return the first sharding that cuts an argument or a value, with that one's rank."""
    found = [(a.sharding, len(a.shape)) for a in arguments if isinstance(a, Plain) and a.sharding]
    hints = (op for op in graph.all_ops() if op.primitive is hint_p)
    found += [(op.params["hint"].sharding, op.inputs[0].ndim) for op in hints]
    return next(((s, n) for s, n in found if has_devices(s) and s.num_devices > 1), None)


def _on_mesh_of(sharding: Sharding, result: Array, spec: TensorSpec) -> Array:
    """Return a result on the very mesh of `sharding`, whose axes may be of another type."""
    ours = storage_sharding(spec)
    if not isinstance(sharding, NamedSharding) or sharding.mesh == ours.mesh:
        return result
    return jax.device_put(result, NamedSharding(sharding.mesh, ours.spec))


def as_shard(block: Array, spec: TensorSpec) -> Array:
    """Return a block as one device's part of the storage, with zeros in its padding."""
    # A weak type would let later arithmetic change the dtype.
    strong = lax.convert_element_type(block, spec.dtype)
    return with_padding(strong, spec).reshape(spec.geometry.shard_shape)


def _unshared(arrays: Sequence[Any], donated: Sequence[int]) -> Sequence[Any]:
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
