"""From the graph of a traced function to one that the solver can partition."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs
from jax import lax

from reshard.hardware.options import Options
from reshard.ir.graph import Graph, Op
from reshard.ir.markers import pin_p
from reshard.ir.reader import Reader
from reshard.ir.sharding_hints import hint_p
from reshard.layout.dist_attr import replicated
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.partitioner.manual.custom_partitioning import custom_rule
from reshard.partitioner.manual.layout_probes import probe_p
from reshard.partitioner.manual.regions import check_mesh, region_ops
from reshard.partitioner.mesh_choice import layout_on, unconstrained_dims
from reshard.partitioner.owners.mapped_loops import as_plain_loop
from reshard.partitioner.storage_form import storage_rule, to_storage_p, to_value_p
from reshard.rules import arithmetic, registry
from reshard.rules.batched_lookups import with_batched_picks
from reshard.rules.rule import GIVEN_RULE, Rule, Strategy

_PRINTS = ("debug_print", "debug_callback")


def canonical_graph(graph: Graph, mesh: ProcessMesh, options: Options, ignored: list[str]) -> Graph:
    """Return the graph to partition, or refuse it. What it leaves out is added to `ignored`."""
    ops = (
        new for op in with_batched_picks(graph).ops for new in _expanded(op, mesh, options, ignored)
    )
    return attrs.evolve(graph, ops=tuple(ops))


def _expanded(op: Op, mesh: ProcessMesh, options: Options, ignored: list[str]) -> Iterator[Op]:
    """Yield the ops that stand for `op` in a partitioned program, or refuse it."""
    if op.name == "shard_map":
        yield from region_ops(op, mesh)
        return
    if loop := as_plain_loop(op):
        yield from (new for part in loop for new in _expanded(part, mesh, options, ignored))
        return
    if op.has_effects and not op.bodies and op.name not in _PRINTS:
        raise ValueError(
            f"At {op.source}, {op.name} has a side effect, which every device would repeat. "
            "Do it outside the function under spmd."
        )
    if rule := _own_rule(op, mesh, options):
        op = attrs.evolve(op, params=op.params | {GIVEN_RULE: rule})
    if op.primitive is hint_p:
        op = _followed(op, mesh, ignored)
    if op.primitive is probe_p:
        op = attrs.evolve(op, primitive=lax.copy_p, params={})
    if op.name in arithmetic.EXTREMES and _is_ours_to_cut(op):
        ops: list[Op] = []
        extreme = Reader().inline(lambda x: arithmetic.extreme(x, op), op.inputs[0], ops, op)
        yield from ops
        op = attrs.evolve(op, inputs=(*op.inputs, extreme))
    yield attrs.evolve(
        op, bodies=tuple(canonical_graph(body, mesh, options, ignored) for body in op.bodies)
    )


def _own_rule(op: Op, mesh: ProcessMesh, options: Options) -> Rule | None:
    """Return the rule of an op that brings its own per-device code."""
    if op.primitive in (to_storage_p, to_value_p):
        check_mesh(op, op.params["spec"].process_mesh, mesh)
        return storage_rule(op)
    if op.name == "custom_partitioning" and _is_ours_to_cut(op):
        return custom_rule(op, mesh, options)
    return Rule(local=_platform_index) if op.name == "platform_index" else None


def _is_ours_to_cut(op: Op) -> bool:
    return registry.can_be_cut(op) and not registry.registered_for(op)


def _platform_index(op: Op, _: Strategy) -> list[Any]:
    return [op.primitive.bind(platforms=op.params["platforms"])]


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
