"""A wave between two meshes: a leg on each of them, and one over their union.

Between legs, the blocks of a mesh's devices travel as one array that is cut along dim 0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from reshard.devices.arrays import absent, regrouped, stacked_on
from reshard.devices.meshes import jax_mesh, local_devices, partition_spec
from reshard.devices.programs import launcher, outside_set_mesh
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.planner.waves import ARRIVAL, DEPARTURE, Wave
from reshard.runtime.per_device import Blocks, Legs, legs_of


class Site(NamedTuple):
    """Where a piece of a wave's code runs, and how its arguments and results lie there."""

    mesh: ProcessMesh
    in_specs: Any
    out_specs: Any

    def mapped(self, body: Callable[..., Any]) -> Callable[..., Any]:
        specs = {"in_specs": self.in_specs, "out_specs": self.out_specs}
        return jax.shard_map(body, mesh=jax_mesh(self.mesh), check_vma=False, **specs)

    def compiled(self, body: Callable[..., Any], donate: Sequence[int] = ()) -> Callable[..., Any]:
        """A Python process with no device here gets arrays with no shards."""
        shardings = jax.tree.map(
            functools.partial(NamedSharding, jax_mesh(self.mesh)), self.out_specs
        )
        program = jax.jit(self.mapped(body), out_shardings=shardings, donate_argnums=donate)
        if local_devices(self.mesh):
            return launcher(program, self.mesh)
        return lambda *arguments: jax.tree.map(
            lambda sharding, part: jax.tree.map(lambda x: absent(x.shape, x.dtype, sharding), part),
            shardings,
            outside_set_mesh(jax.eval_shape)(program, *arguments),
        )


def sites_of(wave: Wave) -> dict[str, Site]:
    old, new = wave.routes[0].source.process_mesh, wave.routes[0].target.process_mesh
    union = union_mesh(old, new)
    sources = tuple(partition_spec(route.source) for route in wave.routes)
    targets = tuple(partition_spec(route.target) for route in wave.routes)
    on_old, on_union, on_new = (PartitionSpec(mesh.dim_names) for mesh in (old, union, new))
    return {
        "depart": Site(old, (sources,), on_old),
        "cross": Site(union, on_union, on_union),
        "arrive": Site(new, on_new, targets),
        "first": Site(old, (), on_old),
        "take": Site(old, (sources, on_old), on_old),
        "blank": Site(new, (), on_new),
        "put": Site(new, on_new, on_new),
        "finish": Site(new, on_new, targets),
    }


def mapped_legs(wave: Wave) -> Legs:
    """Return the legs as parts of one program, for two meshes with the same device list."""
    bodies = legs_of(wave)._asdict()
    return Legs(**{name: site.mapped(bodies[name]) for name, site in sites_of(wave).items()})


class Crossing:
    """Runs a wave between different device lists, with a program for each leg.

    The blocks are handed from one leg to the next without a copy.
    """

    def __init__(self, wave: Wave, shardings: Sequence[Sharding]) -> None:
        self.wave, self.route, self.shardings = wave, wave.routes[0], shardings
        self.is_limited = self.route.options.max_scratch_bytes is not None
        sites, bodies = sites_of(wave), legs_of(wave)
        # A leg with no steps needs no program, unless a scalar has to gain or lose a dim.
        is_plain = all(route.source.shape and not route.chunking for route in wave.routes)
        idle = {DEPARTURE, ARRIVAL} - {stage.leg for stage in wave.stages} if is_plain else set()
        if ARRIVAL in idle:
            cross, arrive = bodies.cross, bodies.arrive
            bodies = bodies._replace(cross=lambda blocks: arrive(cross(blocks)))
        programs = Legs._make(
            sites[name].compiled(body, donate=[0] if name in ("put", "finish") else [])
            for name, body in bodies._asdict().items()
        )

        def across(blocks: Blocks, wait: bool = self.is_limited) -> Blocks:
            moved = programs.cross(stacked_on(sites["cross"].mesh, blocks))
            if wait:  # A host that only sends has nothing else to wait for.
                jax.block_until_ready(moved)
            return moved if ARRIVAL in idle else stacked_on(sites["arrive"].mesh, moved)

        self.legs = programs._replace(
            depart=list if DEPARTURE in idle else programs.depart,
            cross=across,
            arrive=list if ARRIVAL in idle else programs.arrive,
        )
        self.waiting_legs = self.legs._replace(cross=functools.partial(across, wait=True))

    def __call__(
        self, *storages: Array, on_chunk: Callable[[], object] = lambda: None, wait: bool = False
    ) -> Sequence[Array]:
        """Return the results. With `wait`, what this host sends has left by then."""

        def repeat(count: int, move_chunk: Callable[[Any], Any], state: Any) -> Any:
            # Chunks that were only queued would all hold their scratch at once. Without a limit,
            # the next chunk leaves while the last one arrives.
            for _ in range(count):
                taken, (_, put) = state
                state = move_chunk(state)
                jax.block_until_ready(state if self.is_limited else (taken, put))
                on_chunk()
            return state

        legs = self.waiting_legs if wait else self.legs
        return self._as_storages(legs.run(storages, self.route.chunks, repeat))

    def _as_storages(self, shards: Blocks) -> Blocks:
        return [
            regrouped(x, route.result.geometry.storage_shape, sharding)
            for x, route, sharding in zip(shards, self.wave.routes, self.shardings, strict=True)
        ]
