"""A wave compiled: a function from the storage of its sources to that of its targets."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.sharding import Sharding

from reshard.devices.arrays import empty_storage, with_sharding
from reshard.devices.meshes import jax_mesh, local_devices, partition_spec
from reshard.devices.programs import launcher, outside_set_mesh
from reshard.functions.registry import is_built_in
from reshard.functions.step import links_in
from reshard.planner.waves import Wave
from reshard.runtime.crossing import Crossing, mapped_legs
from reshard.runtime.per_device import in_a_loop, legs_of, run_edges

Program: TypeAlias = Callable[..., Sequence[Array]]

_in_use: weakref.WeakValueDictionary[object, Program] = weakref.WeakValueDictionary()
"""Prepared moves own their programs. This only lets equal waves find the same one."""


def program_of(wave: Wave, shardings: tuple[Sharding, ...]) -> Program:
    """Return the program whose results have `shardings`, which say the same as their layouts."""
    if (program := _in_use.get((wave, shardings))) is None:
        program = _in_use[wave, shardings] = _built(wave, shardings)
    return program


def _built(wave: Wave, shardings: tuple[Sharding, ...]) -> Program:
    route = wave.routes[0]
    old, new = route.source.process_mesh, route.target.process_mesh
    if 0 not in route.source.shape and old.process_ids != new.process_ids:
        return Crossing(wave, shardings)
    if 0 in route.source.shape or not local_devices(old):
        pairs = [*zip(wave.routes, shardings, strict=True)]
        return lambda *_: [with_sharding(empty_storage(r.target), s) for r, s in pairs]
    legs = legs_of(wave) if old == new else mapped_legs(wave)

    def reshard(*sources: Array) -> Sequence[Array]:
        return legs.run(sources, route.chunks, in_a_loop)

    body: Callable[..., Any] = reshard
    if old == new:
        body = jax.shard_map(
            reshard,
            mesh=jax_mesh(old),
            in_specs=tuple(partition_spec(route.source) for route in wave.routes),
            out_specs=tuple(partition_spec(route.target) for route in wave.routes),
            check_vma=False,
        )
    return launcher(jax.jit(body, out_shardings=shardings), old)


@outside_set_mesh
def trace_foreign_steps(wave: Wave) -> None:
    """Raise whatever the steps of users' functions would raise when the wave is compiled."""
    for edge in {edge for route in wave.routes for edge in route.edges}:
        if not is_built_in(edge.function):
            mesh, run = jax_mesh(links_in(edge.move).mesh), functools.partial(run_edges, [edge])
            mapped = jax.shard_map(
                run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
            )
            jax.eval_shape(
                mapped, [jax.ShapeDtypeStruct(edge.source.block_shape, edge.source.dtype)]
            )
