"""Reduce-scatter creation in per-device code, after XLA's ReduceScatterCreator.

A `psum` whose only use is that member j of each group takes slice j becomes a `psum_scatter`.
The offsets are proved by computing them for every device.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax import Array, lax

from reshard.collectives.group import Group
from reshard.devices.arrays import is_traced
from reshard.ir.graph import Graph, Op, Value, evaluate
from reshard.ir.reader import Reader
from reshard.layout.mesh import ProcessMesh, ranks_along
from reshard.rules.registry import BUILT_IN
from reshard.utils import compat


def with_reduce_scatters(
    graph: Graph, mesh: ProcessMesh, outer: Mapping[Value, Op] | None = None
) -> Graph:
    """Return `graph` with every such pair rewritten, inside loops and branches too."""
    own = {value: op for op in graph.ops for value in op.outputs}
    producers = {**(outer or {}), **own}
    uses = collections.Counter([*(v for op in graph.ops for v in op.reads), *graph.outputs])
    replaced: dict[Op, Sequence[Op]] = {}
    for op in graph.ops:
        if op.bodies:
            bodies = tuple(with_reduce_scatters(body, mesh, producers) for body in op.bodies)
            replaced[op] = [attrs.evolve(op, bodies=bodies)]
        elif op.name == "dynamic_slice":
            path, value = [], op.inputs[0]
            while uses[value] == 1 and value in own and own[value].name in ("reshape", "psum"):
                path.append(own[value])
                if path[-1].name == "psum":
                    if scatter := _scatter(op, path, producers, mesh):
                        replaced |= {**dict.fromkeys(path, ()), op: scatter}
                    break
                value = path[-1].inputs[0]
    return attrs.evolve(graph, ops=tuple(new for op in graph.ops for new in replaced.get(op, [op])))


def _scatter(
    taking: Op, path: Sequence[Op], producers: Mapping[Value, Op], mesh: ProcessMesh
) -> list[Op] | None:
    """Return the ops that replace a slice and the path back to its `psum`, if any may."""
    *reshapes, total = path
    names, groups = total.params["axes"], total.params["axis_index_groups"]
    shape, sizes = taking.inputs[0].shape, taking.params["slice_sizes"]
    dims = [dim for dim, length in enumerate(shape) if sizes[dim] != length]
    if len(dims) != 1 or 0 in sizes or len(total.inputs) > 1 or not set(names) <= {*mesh.dim_names}:
        return None
    (dim,), group = dims, Group(mesh, tuple(map(mesh.dim_names.index, names)))
    members = groups or [range(group.size)]
    count = len(members[0])
    if count < 2 or shape[dim] // sizes[dim] != count or any(len(m) != count for m in members):
        return None
    starts = _on_every_device(taking.inputs[1 + dim], producers, mesh)
    places = {rank: place for ranks in members for place, rank in enumerate(ranks)}
    own = [places[rank] * sizes[dim] for rank in ranks_along(mesh.shape, group.axes).tolist()]
    if starts is None or [min(max(n, 0), shape[dim] - sizes[dim]) for n in starts] != own:
        return None

    def scattered(x: Array) -> Array:
        for reshape in reversed(reshapes):
            (x,) = reshape.bind(x)
        x = lax.slice_in_dim(x, 0, count * sizes[dim], axis=dim)
        return lax.psum_scatter(
            x, names, scatter_dimension=dim, axis_index_groups=groups, tiled=True
        )

    ops: list[Op] = []
    Reader().inline(scattered, total.inputs[0], ops, total, mesh)
    return [*ops[:-1], attrs.evolve(ops[-1], outputs=taking.outputs)]


def _on_every_device(
    start: Value, producers: Mapping[Value, Op], mesh: ProcessMesh
) -> list[int] | None:
    """Return a scalar at each mesh position, if it follows from constants and `axis_index`."""
    ops: dict[Op, None] = {}
    indices: dict[Value, int] = {}

    @functools.cache
    def is_known(value: Value) -> bool:
        op = producers.get(value)
        if op is None:
            return value.constant is not None and not is_traced(value.constant)
        if op.name == "axis_index" and op.params["axis_name"] in mesh.dim_names:
            indices[value] = mesh.dim_names.index(op.params["axis_name"])
            return True
        known = op.name in BUILT_IN and all(map(is_known, op.inputs))
        ops[op] = None
        return known

    if not is_known(start):
        return None
    graph = Graph(tuple(indices), tuple(ops), (start,))

    def at(position: Array) -> Any:
        return evaluate(graph, [position[axis] for axis in indices.values()], {})[0]

    positions = np.indices(mesh.shape, np.int32).reshape(mesh.ndim, -1).T
    with compat.eval_context():
        return np.asarray(jax.jit(jax.vmap(at))(positions)).tolist()
