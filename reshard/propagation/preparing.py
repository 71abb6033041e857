"""From the graph of a traced function to one that the solver can partition."""

from __future__ import annotations

from collections.abc import Iterator

import attrs
from jax import lax

from reshard.layout.dist_attr import replicated
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.propagation.arguments import Plain
from reshard.propagation.graph import Graph, Op
from reshard.propagation.hints import hint_p
from reshard.propagation.markers import pin_p
from reshard.propagation.meshes import layout_on, unconstrained_dims
from reshard.propagation.reading import Reader
from reshard.propagation.rules import arithmetic, registry
from reshard.propagation.rules.picks import with_batched_picks
from reshard.propagation.tracing import traced_at

_PRINTS = ("debug_print", "debug_callback")


def prepared(graph: Graph, mesh: ProcessMesh, ignored: list[str]) -> Graph:
    """Return the graph to partition, or refuse it. What it leaves out is added to `ignored`."""
    ops = (new for op in with_batched_picks(graph).ops for new in _expanded(op, mesh, ignored))
    return attrs.evolve(graph, ops=tuple(ops))


def _expanded(op: Op, mesh: ProcessMesh, ignored: list[str]) -> Iterator[Op]:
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
    if op.primitive is hint_p:
        op = _followed(op, mesh, ignored)
    if (
        op.name in arithmetic.EXTREMES
        and registry.can_be_cut(op)
        and not registry.registered_for(op)
    ):
        operand = Plain(op.inputs[0].shape, op.inputs[0].dtype)
        jaxpr = traced_at(lambda x: [arithmetic.extreme(x, op)], [operand])
        ops: list[Op] = []
        extreme = Reader().inline(jaxpr, op.inputs, ops, op.source_info)
        yield from ops
        op = attrs.evolve(op, inputs=(*op.inputs, *extreme))
    yield attrs.evolve(op, bodies=tuple(prepared(body, mesh, ignored) for body in op.bodies))


def _followed(op: Op, mesh: ProcessMesh, ignored: list[str]) -> Op:
    """Return the pin that a hint amounts to, or else an op that does nothing."""
    (value,), (sharding, is_loose) = op.inputs, op.params["hint"]
    layout = layout_on(mesh, sharding, value.ndim)
    if layout is None:
        reason = f"no layout on the mesh {describe_mesh(mesh)} matches it"
    elif value.is_opaque and layout != replicated(mesh):
        reason = f"{value.dtype} is always replicated"
    else:
        free = tuple(range(value.ndim)) if is_loose else unconstrained_dims(sharding)
        params = {"target": layout, "is_result": False, "free_dims": free}
        return attrs.evolve(op, primitive=pin_p, params=params)
    ignored.append(f"At {op.source}, spmd ignores {sharding}, since {reason}.")
    return attrs.evolve(op, primitive=lax.copy_p, params={})
