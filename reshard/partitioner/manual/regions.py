"""A `shard_map` under `spmd`, as one op that runs its code in the layouts which it names.

The program is itself per-device code on the whole mesh. So the region's code joins it as it is, and
is replicated along the axes that it leaves to the compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec, get_abstract_mesh

from reshard.devices.arrays import is_key
from reshard.devices.meshes import process_ids_of
from reshard.ir.graph import REGION, Graph, Op, Value, evaluate
from reshard.ir.markers import captured_p, pin_p
from reshard.ir.offloading import fetched
from reshard.ir.reader import Reader
from reshard.layout.changes import without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.manual.collectives import calls_in
from reshard.rules.rule import GIVEN_RULE, OpCollective, Rule, Strategy
from reshard.rules.strategies import whole
from reshard.utils import compat

Cuts = tuple[tuple[str, ...], ...]
"""For each of a tensor's first dims, the names of the mesh axes that cut it."""

# Under `check_vma`, JAX has primitives of its own for what changes the type of a block.
_UNTYPED = {"psum_invariant": lax.psum_p, "all_gather_invariant": lax.all_gather_p}


def check_mesh(
    op: Op, own: ProcessMesh | jax.sharding.Mesh | AbstractMesh, mesh: ProcessMesh
) -> None:
    """Refuse per-device code for another mesh than the program's."""
    if not isinstance(own, ProcessMesh):
        ids = process_ids_of(own)
        # An abstract mesh names no devices.
        is_alike = isinstance(own, AbstractMesh) and ids.size == mesh.size
        own = ProcessMesh(mesh.mesh.reshape(ids.shape) if is_alike else ids, own.axis_names)
    if own != mesh:
        raise ValueError(
            f"At {op.source}, per-device code runs on the mesh {describe_mesh(own)}, but the "
            f"program runs on {describe_mesh(mesh)}. Give both the same devices and axes, with the "
            "same names and in the same order. To move a value under spmd, use reshard.constrain."
        )


def region_ops(op: Op, mesh: ProcessMesh) -> Iterator[Op]:
    """Yield a pin for each operand of a `shard_map`, and then the op with its rule."""
    check_mesh(op, op.params["mesh"], mesh)
    operands, slices = _sides(op.inputs, _cuts(op, "in_specs"), mesh)
    results, joins = _sides(op.outputs, _cuts(op, "out_specs"), mesh)
    pinned = tuple(attrs.evolve(value, constant=None) for value in op.inputs)
    for old, new, spec in zip(op.inputs, pinned, operands, strict=True):
        params = {"target": spec.dist_attr, "is_result": False}
        yield Op(pin_p, params, (old,), (new,), op.source_info)
    blocks = tuple(Value(s.block_shape, v.dtype) for v, s in zip(op.inputs, operands, strict=True))
    ops: list[Op] = []
    made = _Inliner(mesh).region(op, blocks, slices, joins, ops)
    rule = Rule(only=Strategy(operands, results), local=_run, calls=_calls)
    given = {REGION: Graph(blocks, tuple(ops), tuple(made)), GIVEN_RULE: rule}
    # Its effects, such as prints, are meant to happen on every device.
    yield attrs.evolve(op, params=given, inputs=pinned, has_effects=False)


def _run(op: Op, _: Strategy, *blocks: Array) -> list[Any]:
    pairs = zip(evaluate(op.params[REGION], blocks, {}), op.outputs, strict=True)
    return [x if value.is_opaque else fetched(jnp.asarray(x)) for x, value in pairs]


def _calls(op: Op, at: Strategy) -> list[OpCollective]:
    specs = (*at.operands, *at.results)
    return [*calls_in(op.params[REGION], specs[0].process_mesh)] if specs else []


def _cuts(op: Op, side: str) -> list[Cuts]:
    specs = op.params[side]
    if unfit := [spec for spec in specs if spec.unreduced or spec.reduced]:
        raise ValueError(
            f"At {op.source}, shard_map has {unfit[0]} in its {side}, which spmd cannot follow. "
            "Use reshard.local_map, whose layouts may be Partial."
        )

    def names(part: Any) -> tuple[str, ...]:
        return part if isinstance(part, tuple) else (part,) if isinstance(part, str) else ()

    return [tuple(map(names, spec.partitions)) for spec in specs]


def _sides(
    values: Sequence[Value], cuts: Sequence[Cuts], mesh: ProcessMesh
) -> tuple[tuple[TensorSpec, ...], list[Cuts]]:
    """Return the layouts of operands or results, and the cuts that are left to the region's code.

    Those are the cuts of what a program holds only whole, such as random keys.
    """
    specs, left = [], []
    for value, parts in zip(values, cuts, strict=True):
        stays_whole = value.is_opaque or not value.size
        made = PartitionSpec(*(() if stays_whole else (names or None for names in parts)))
        specs.append(
            without_trivial_axes(with_layout(whole(value, mesh), TensorDistAttr(mesh, made)))
        )
        left.append(parts if stays_whole else ())
    return tuple(specs), left


class _Inliner:
    """Rewrites the code of regions as code for the whole mesh, without JAX's types of blocks."""

    def __init__(self, mesh: ProcessMesh) -> None:
        self._mesh = mesh
        self._aliases: dict[Value, Value] = {}

    def region(
        self,
        op: Op,
        operands: Sequence[Value],
        slices: Sequence[Cuts],
        joins: Sequence[Cuts],
        ops: list[Op],
    ) -> list[Value]:
        """Add a region's code to `ops`, between the slices of operands and the joins of results."""

        def changed(change: Callable[..., Array], old: Value, cuts: Cuts, new: Value) -> Value:
            if not any(cuts):
                return old
            if not new.size or new.dtype == jax.dtypes.float0:
                return attrs.evolve(new, constant=np.zeros(new.shape, new.dtype))
            return Reader().inline(lambda x: change(x, cuts), old, ops, op, self._mesh)

        inner: Graph = op.params[REGION]
        for old, cuts, new in zip(operands, slices, inner.inputs, strict=True):
            self._aliases[new] = changed(_own_block, old, cuts, new)
        inner = self._graph(inner)
        ops += inner.ops
        return [
            changed(_joined, *row) for row in zip(inner.outputs, joins, op.outputs, strict=True)
        ]

    def _values(self, values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(self._aliases.get(value, value) for value in values)

    def _graph(self, graph: Graph) -> Graph:
        ops: list[Op] = []
        for op in graph.ops:
            inputs = self._values(op.inputs)
            if op.primitive is captured_p:
                raise ValueError(
                    f"At {op.source}, per-device code uses a DistTensor that it closes over. Pass "
                    "the tensor as an argument of the function under spmd, and on to that code."
                )
            if op.name == "pvary" or op.primitive is pin_p:
                self._aliases.update(zip(op.outputs, inputs, strict=True))
            elif REGION in op.params:
                made = self.region(op, inputs, _cuts(op, "in_specs"), _cuts(op, "out_specs"), ops)
                self._aliases.update(zip(op.outputs, made, strict=True))
            else:
                bodies = tuple(map(self._graph, op.bodies))
                ops.append(_untyped(attrs.evolve(op, inputs=inputs, bodies=bodies)))
        return Graph(graph.inputs, tuple(ops), self._values(graph.outputs))


def _untyped(op: Op) -> Op:
    if op.name in _UNTYPED:
        params = op.params | {"axis_index_groups": None}
        return attrs.evolve(op, primitive=_UNTYPED[op.name], params=params)
    if op.name == "pallas_call":
        with op.context.manager:
            if not get_abstract_mesh().are_all_axes_manual:
                raise ValueError(
                    f"At {op.source}, a Pallas kernel is in a shard_map that leaves some mesh axes "
                    "to the compiler. Leave out axis_names, so that all axes are manual."
                )
        return attrs.evolve(op, params=op.params | compat.untyped_kernel_results(op.params))
    return op


def _own_block(x: Array, cuts: Cuts) -> Array:
    for dim, names in enumerate(cuts):
        if names:
            length = x.shape[dim] // lax.axis_size(names)
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(names) * length, length, dim)
    return x


def _joined(x: Any, cuts: Cuts) -> Array:
    if is_key(x.dtype):
        return jax.random.wrap_key_data(_joined(jax.random.key_data(x), cuts), dtype=x.dtype)
    for dim, names in enumerate(cuts):
        x = lax.all_gather(x, names, axis=dim, tiled=True) if names else x
    return x
