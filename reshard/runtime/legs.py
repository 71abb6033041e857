"""A wave between two meshes as three legs: on the source's, on their union, and on the target's.

One JAX program cannot change its list of devices, so each leg is a computation of its own. From leg
to leg, the blocks of a mesh's devices pass as one array that is cut along dim 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding

from reshard.devices.meshes import jax_mesh, storage_sharding
from reshard.devices.programs import per_device
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.layout.spec import TensorSpec
from reshard.planner.waves import ARRIVAL, CROSSING, DEPARTURE, Wave
from reshard.runtime.per_device import Blocks, run_leg
from reshard.runtime.program import Computation


class Legs(NamedTuple):
    """The computations from the storage of some sources to that of their targets.

    Attributes:
        depart: None if the sources' shards can be sent as they are.
        unpack: Builds blocks from the messages that have arrived, unless `send` does.
        arrive: None if the blocks are the targets' shards already.
    """

    depart: Computation | None
    send: Computation
    unpack: Computation | None
    arrive: Computation | None


def legs_of(wave: Wave, skips_idle: bool = True) -> Legs:
    """Return legs in which the devices of both meshes pack and unpack, as any step allows.

    Args:
        skips_idle: Leave out a leg without steps, unless a scalar has to gain or lose a dim in it.
    """
    sources, targets = zip(*((route.source, route.target) for route in wave.routes), strict=True)
    old, new, count = sources[0].process_mesh, targets[0].process_mesh, len(sources)
    may_skip = skips_idle and all(spec.shape for spec in sources)
    departs, arrives = (wave.stages_of(part) or not may_skip for part in (DEPARTURE, ARRIVAL))

    def depart(*shards: Array) -> Blocks:
        return run_leg(wave, DEPARTURE, shards)

    def send(*blocks: Array) -> Blocks:
        moved = run_leg(wave, CROSSING, blocks)
        return moved if arrives else as_shards(moved, targets)

    def arrive(*blocks: Array) -> Blocks:
        return as_shards(run_leg(wave, ARRIVAL, blocks), targets)

    return Legs(
        leg("depart", old, depart, sources, count, wave.communicates_in(DEPARTURE))
        if departs
        else None,
        leg("move", union_mesh(old, new), send, None, count, True),
        None,
        leg("arrive", new, arrive, None, targets, wave.communicates_in(ARRIVAL))
        if arrives
        else None,
    )


def leg(
    name: str,
    mesh: ProcessMesh,
    code: Callable[..., Blocks],
    inputs: Sequence[TensorSpec] | None,
    results: Sequence[TensorSpec] | int,
    communicates: bool = False,
) -> Computation:
    """Return per-device code as a computation.

    Args:
        inputs: The specs of its arguments, if they are storage and not blocks of an earlier leg.
        results: The specs of its results, or the number of blocks that it hands to the next leg.
    """
    by_device = NamedSharding(jax_mesh(mesh), jax.P(mesh.dim_names))
    in_specs: Any = by_device.spec if inputs is None else tuple(inputs)
    if not isinstance(results, int):
        function = per_device(lambda *xs: [*code(*xs)], mesh, in_specs, [*results])
        return Computation(name, mesh, function, [*map(storage_sharding, results)], communicates)

    def with_a_dim(*blocks: Array) -> list[Array]:
        return [x.reshape(x.shape or 1) for x in code(*blocks)]

    function = per_device(with_a_dim, mesh, in_specs, by_device.spec)
    return Computation(name, mesh, function, [by_device] * results, communicates)


def as_shards(blocks: Blocks, specs: Sequence[TensorSpec]) -> list[Array]:
    return [x.reshape(spec.geometry.shard_shape) for x, spec in zip(blocks, specs, strict=True)]
