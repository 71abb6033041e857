"""A wave compiled: a function from storage arrays to storage arrays, built once and cached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array

from reshard.arrays import empty_storage
from reshard.devices import jax_mesh, launcher, local_devices, partition_spec, storage_sharding
from reshard.functions import registry
from reshard.planner.crossing import Crossing
from reshard.planner.per_device import run_wave
from reshard.planner.waves import Wave

Program: TypeAlias = Callable[..., Sequence[Array]]


@functools.lru_cache(maxsize=256)
def program_for(wave: Wave, donate: bool = False) -> Program:
    """Return the wave's program. With `donate`, results may take over the sources' memory."""
    source, target = wave.plans[0].source, wave.plans[0].target
    shardings = tuple(storage_sharding(plan.target) for plan in wave.plans)
    if 0 in source.shape:
        return lambda _: [empty_storage(target)]
    if not is_one_program(wave):
        return Crossing(wave)
    if not local_devices(source.process_mesh):
        return lambda *_: [empty_storage(plan.target) for plan in wave.plans]
    reusable = [
        number
        for number, plan in enumerate(wave.plans)
        if donate
        and plan.source.geometry.shard_shape == plan.target.geometry.shard_shape
        and not plan._chunking
    ]
    body = (
        _on_one_mesh(wave)
        if source.process_mesh == target.process_mesh
        else Crossing(wave).in_one_program
    )
    compiled = jax.jit(body, out_shardings=shardings, donate_argnums=reusable)
    return launcher(compiled, source.process_mesh)


registry.on_change(program_for.cache_clear)


def is_one_program(wave: Wave) -> bool:
    """Whether both meshes list the same devices in the same order, as one program needs."""
    first = wave.plans[0]
    return first.source.process_mesh.process_ids == first.target.process_mesh.process_ids


def _on_one_mesh(wave: Wave) -> Callable[..., Any]:
    def reshard(*shards: Array) -> tuple[Array, ...]:
        pairs = zip(shards, wave.plans, strict=True)
        blocks = run_wave(wave, [shard.reshape(plan.source.block_shape) for shard, plan in pairs])
        return tuple(
            b.reshape(p.target.geometry.shard_shape)
            for b, p in zip(blocks, wave.plans, strict=True)
        )

    return jax.shard_map(
        reshard,
        mesh=jax_mesh(wave.plans[0].source.process_mesh),
        in_specs=tuple(partition_spec(plan.source) for plan in wave.plans),
        out_specs=tuple(partition_spec(plan.target) for plan in wave.plans),
        check_vma=False,
    )
