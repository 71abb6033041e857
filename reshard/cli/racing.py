"""A few typical moves on all devices, timed beside XLA's own and checked on every device."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from reshard.cli.measuring import timings
from reshard.devices.meshes import storage_sharding
from reshard.hardware.links import links_of
from reshard.hardware.machine import Machine
from reshard.hardware.options import Options
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import plan_move
from reshard.tensor.dist_tensor import storage_of, wrap

_MOVES = [
    ("S0,S0", "R,R"),
    ("S1,S1", "R,S0"),
    ("S0,S0", "S1,S1"),
    ("S0,S1", "S1,S0"),
    ("P,P", "R,R"),
    ("P,S0", "S1,S1"),
]


class Race(NamedTuple):
    move: str
    mesh: str
    tensor_bytes: int
    seconds: float
    modelled_seconds: float
    limit_seconds: float
    xla_seconds: float


def races(machine: Machine, size: int | None) -> list[Race]:
    """Race each move. By default, the tensor takes the slowest link a tenth of a second."""
    count, topology = jax.device_count(), machine.topology
    if count == 1:
        return []
    links = links_of(ProcessMesh(range(count)), machine)
    rows = next(n for n in (int(links.hosts.max()) + 1, 2, count) if n > 1 and count % n == 0)
    mesh = ProcessMesh(np.argsort(links.hosts, kind="stable").reshape(rows, -1), ["dp", "tp"])
    if size is None:
        rate = topology.host_bandwidth if links.spans_hosts else topology.bandwidth
        size = min(round(rate / 10), (16 if machine.backend.devices_are_threads else 256) << 20)
    if size > (most := machine.memory_bytes // 8):
        raise ValueError(f"A tensor of {size} bytes may not fit. The most --size is {most}.")
    side = max(round(math.sqrt(size / 4) / count), 1) * count
    specs = [
        [TensorSpec((side, side), "float32", TensorDistAttr(mesh, t)) for t in m] for m in _MOVES
    ]
    return [_race(source, target, Options(machine=machine)) for source, target in specs]


def _race(source: TensorSpec, target: TensorSpec, options: Options) -> Race:
    """Every Partial term is the same small numbers, so that their sum is exact."""
    side, geometry = source.shape[0], source.geometry

    def numbers(index: Any) -> np.ndarray:
        rows, columns = (np.arange(side)[part] for part in index[-2:])
        block = ((rows[:, None] * side + columns) % 1009).astype(np.float32)
        return block[(None,) * (len(index) - 2)]

    storage = jax.make_array_from_callback(
        geometry.storage_shape, storage_sharding(source), numbers
    )
    tensor, term_dims = wrap(storage, source), tuple(range(len(geometry.partial_axes)))
    summed = jax.jit(lambda x: x.sum(term_dims), out_shardings=storage_sharding(target))

    def ours() -> Array:
        return storage_of(tensor.reshard(target.dist_attr, options=options))[0]

    move, xla = f"{source.dist_attr} -> {target.dist_attr}", functools.partial(summed, storage)
    for name, run in (("reshard", ours), ("XLA", xla)):
        for shard in run().addressable_shards:
            if not np.array_equal(np.asarray(shard.data), geometry.terms * numbers(shard.index)):
                raise RuntimeError(f"After {move} by {name}, {shard.device} has a wrong block.")
    plan, mesh = plan_move(source, target, options), describe_mesh(source.process_mesh)
    seconds, xla_seconds = (timing.warm for timing in timings(ours, xla))
    return Race(move, mesh, 4 * side**2, seconds, plan.seconds, plan.limit_seconds, xla_seconds)
