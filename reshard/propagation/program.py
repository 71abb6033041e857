"""`Program`: a function of whole arrays, partitioned, compiled and differentiable."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from reshard import compat
from reshard.arrays import memory_of
from reshard.devices import jax_mesh, launcher, storage_sharding
from reshard.functions.blocks import with_padding
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import ReduceType
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.propagation.explanation import Explanation, check_all_requested, explained
from reshard.propagation.factors import chains_of
from reshard.propagation.graph import Graph, Op, Reader, Value
from reshard.propagation.lowering import run_schedule
from reshard.propagation.markers import inside_spmd, pin, pin_p
from reshard.propagation.rules import arithmetic, registry
from reshard.propagation.solver import Solver
from reshard.propagation.strategies import laid, whole
from reshard.propagation.tracing import (
    Argument,
    one_mesh,
    plain_argument,
    replicated_on,
    traced_at,
)
from reshard.propagation.unasked import remember_unasked
from reshard.propagation.unit_axes import results_with_unit_axes, without_unit_axes
from reshard.storage.gradients import check_differentiable, cotangent_spec
from reshard.storage.native import is_traced

CLOSED_OVER = (
    "Per-device code uses a DistTensor that it closes over. Pass the tensor as an argument of the "
    "function under local_map, which then gets its block."
)
_PRINTS = ("debug_print", "debug_callback")


class Program:
    """Takes and returns flat lists: the storage of distributed tensors, and plain arrays.

    Args:
        is_transformed: Whether it is called under a JAX transformation. Then a float scalar is
            returned as a plain array unless a layout is given for it, since `jax.grad` needs one.
        donated: The arguments whose memory the results may take over.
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
        unasked: tuple[int, ...] = (),
    ) -> None:
        self._options, self._strict, self._donated = options, strict, donated
        self._unasked = unasked
        with inside_spmd():
            self._jaxpr = traced_at(function, arguments)
        reader = Reader(hoists=True)
        graph = reader.graph(self._jaxpr)
        captured = reader.captured.values()
        self._closure = [array.storage for array in captured]
        self._arguments = [*arguments, *(c.spec or plain_argument(c.storage) for c in captured)]
        self.holds_tracers = any(map(is_traced, self._closure))
        targets = [op.params["target"] for op in graph.all_ops() if op.primitive is pin_p]
        laid_out = [
            x for x in (*self._arguments, *targets) if isinstance(x, TensorSpec | TensorDistAttr)
        ]
        self._mesh = one_mesh(x.process_mesh for x in laid_out)
        self.results: list[TensorSpec | None] = [None] * len(graph.outputs)
        self.unasked_results: tuple[int, ...] = ()
        placed = {op.outputs[0] for op in graph.ops if op.params.get("is_result")}
        if self._mesh is None and placed:
            raise ValueError(
                "out_attrs gives placements, but nothing names a mesh. Pass a DistTensor, or give "
                "out_attrs as TensorDistAttr(mesh, placements)."
            )
        if self._mesh is None:
            return

        graph = attrs.evolve(_prepared(graph), inputs=(*graph.inputs, *reader.captured))
        self._specs = [
            argument if isinstance(argument, TensorSpec) else whole(value, self._mesh)
            for value, argument in zip(graph.inputs, self._arguments, strict=True)
        ]
        is_transformed |= self.holds_tracers
        plain = [
            v.is_opaque or (is_transformed and _is_scalar(v) and v not in placed)
            for v in graph.outputs
        ]
        ends = [
            whole(v, self._mesh) if p else None for v, p in zip(graph.outputs, plain, strict=True)
        ]
        inputs = [*map(without_unit_axes, self._specs)]
        sums = {graph.inputs[n]: frozenset(inputs[n].geometry.partial_axes) for n in unasked}
        solver = Solver(graph, self._mesh, options, strict)
        self._schedule = solver.solve(graph, inputs, {}, ends, sums)
        if is_transformed and not strict and not any(map(_is_product, self._specs)):
            # No gradient passes through a pending product, so none is left that was not asked for.
            made = self._schedule.outputs
            finished = [
                laid(spec, chains_of(spec)) if _is_product(spec) and v not in placed else spec
                for v, spec in made
            ]
            if finished != [spec for _, spec in made]:
                self._schedule = solver.solve(graph, inputs, {}, finished, sums)
        self._ends = results_with_unit_axes(self._schedule, self._specs)
        self.results = [None if p else spec for p, spec in zip(plain, self._ends, strict=True)]
        self.unasked_results = tuple(n for n, axes in enumerate(self._schedule.unasked) if axes)
        self._backward = functools.lru_cache(maxsize=16)(self._transposed)

    @functools.cached_property
    def explanation(self) -> Explanation:
        return explained(self._schedule, self._options) if self._mesh else Explanation()

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Array]:
        if self._mesh is None:
            return self._unpartitioned(*arrays, *self._closure)
        if jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(CLOSED_OVER)
        arrays = _unshared((*arrays, *self._closure), self._donated)
        arrays = [
            x if isinstance(argument, TensorSpec) else replicated_on(x, self._mesh)
            for x, argument in zip(arrays, self._arguments, strict=True)
        ]
        results = (self._differentiable if any(map(is_traced, arrays)) else self._compiled)(*arrays)
        for number in self.unasked_results:
            remember_unasked(results[number])
        return results

    def _whole(self, *arrays: Any) -> list[Any]:
        """The function itself, with what it closes over as further arguments."""
        jaxpr, constants = compat.opened(self._jaxpr)
        count = len(jaxpr.invars)
        given = dict(zip(map(id, self._closure), arrays[count:], strict=True))
        constants = [given[id(c)] if is_traced(c) else c for c in constants]
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays[:count])

    @functools.cached_property
    def _unpartitioned(self) -> Callable[..., Sequence[Array]]:
        return jax.jit(self._whole)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Sequence[Array]]:
        mesh, schedule, specs, options = self._mesh, self._schedule, self._specs, self._options
        assert mesh is not None
        if self._strict:
            check_all_requested(self.explanation)

        def spmd(*shards: Array) -> list[Array]:
            blocks = [x.reshape(s.block_shape) for x, s in zip(shards, specs, strict=True)]
            results = run_schedule(schedule, blocks, {}, mesh, options)
            return [
                x if v.is_opaque else as_shard(x, s)
                for x, (v, _), s in zip(results, schedule.outputs, self._ends, strict=True)
            ]

        given, made = ([*map(storage_sharding, side)] for side in (specs, self._ends))
        per_device = jax.shard_map(
            spmd,
            mesh=jax_mesh(mesh),
            in_specs=tuple(sharding.spec for sharding in given),
            out_specs=[sharding.spec for sharding in made],
            check_vma=False,
        )
        donated = () if self.holds_tracers else self._donated
        return launcher(jax.jit(per_device, out_shardings=made, donate_argnums=donated), mesh)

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
        specs, ends = [self._specs[n] for n in varied], [self._ends[n] for n in used]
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


def _is_product(spec: TensorSpec) -> bool:
    return spec.geometry.reduce_type is ReduceType.PROD


def _is_scalar(value: Value) -> bool:
    return not value.shape and jnp.issubdtype(value.dtype, jnp.inexact)


def _prepared(graph: Graph) -> Graph:
    return attrs.evolve(graph, ops=tuple(new for op in graph.ops for new in _expanded(op)))


def _expanded(op: Op) -> Iterator[Op]:
    """Yield the ops that stand for `op` in a partitioned program, or refuse it."""
    if op.name == "shard_map":
        raise ValueError(
            f"At {op.source}, a function under spmd runs per-device code or moves a DistTensor. "
            "Pass DistTensors as arguments, move them with reshard.constrain, and call local_map "
            "or shard_map outside."
        )
    if op.has_effects and not op.bodies and op.name not in _PRINTS:
        raise ValueError(
            f"At {op.source}, {op.name} has a side effect, which every device would repeat. "
            "Do it outside the function under spmd."
        )
    if (
        op.name in arithmetic.EXTREMES
        and registry.can_be_cut(op)
        and not registry.registered_for(op)
    ):
        jaxpr = traced_at(
            lambda x: [arithmetic.extreme(x, op)],
            [jax.ShapeDtypeStruct(op.inputs[0].shape, op.inputs[0].dtype)],
        )
        ops: list[Op] = []
        extreme = Reader().inline(jaxpr, op.inputs, ops, op.source_info)
        yield from ops
        op = attrs.evolve(op, inputs=(*op.inputs, *extreme))
    yield attrs.evolve(op, bodies=tuple(map(_prepared, op.bodies)))
