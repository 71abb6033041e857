"""A wave between two meshes: a leg on each of them, and one over their union.

Between legs, the blocks of a mesh's devices travel as one array that is cut along dim 0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from reshard.arrays import absent, regrouped, stacked_on
from reshard.devices import jax_mesh, launcher, local_devices, partition_spec, storage_sharding
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.planner.waves import ARRIVAL, DEPARTURE, Wave
from reshard.runtime.per_device import Blocks, Legs, legs_of


class _Place(NamedTuple):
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
            jax.eval_shape(program, *arguments),
        )


def _places(wave: Wave) -> dict[str, _Place]:
    old, new = wave.routes[0].source.process_mesh, wave.routes[0].target.process_mesh
    union = union_mesh(old, new)
    sources = tuple(partition_spec(route.source) for route in wave.routes)
    targets = tuple(partition_spec(route.target) for route in wave.routes)
    on_old, on_union, on_new = (PartitionSpec(mesh.dim_names) for mesh in (old, union, new))
    return {
        "depart": _Place(old, (sources,), on_old),
        "cross": _Place(union, on_union, on_union),
        "arrive": _Place(new, on_new, targets),
        "first": _Place(old, (), on_old),
        "take": _Place(old, (sources, on_old), on_old),
        "blank": _Place(new, (), on_new),
        "put": _Place(new, on_new, on_new),
        "finish": _Place(new, on_new, targets),
    }


def mapped_legs(wave: Wave) -> Legs:
    """Return the legs as parts of one program, for two meshes with the same device list."""
    bodies = legs_of(wave)._asdict()
    return Legs(**{name: place.mapped(bodies[name]) for name, place in _places(wave).items()})


class Crossing:
    """Runs a wave between different device lists, with a program for each leg.

    The blocks are handed from one leg to the next without a copy.
    """

    def __init__(self, wave: Wave) -> None:
        self.wave, self.route = wave, wave.routes[0]
        places, bodies = _places(wave), legs_of(wave)
        donated = {"put": [0], "finish": [0]}
        self.legs = Legs(
            *(places[n].compiled(body, donated.get(n, ())) for n, body in bodies._asdict().items())
        )
        cross, union, new = self.legs.cross, places["cross"].mesh, places["arrive"].mesh
        # A leg with no steps needs no program, unless a scalar has to gain or lose a dim.
        busy = {stage.leg for stage in wave.stages}
        is_plain = all(route.source.shape and not route.chunking for route in wave.routes)
        if is_plain and DEPARTURE not in busy:
            self.legs = self.legs._replace(depart=lambda storages: storages)
        if is_plain and ARRIVAL not in busy:
            cross = places["cross"].compiled(lambda blocks: bodies.arrive(bodies.cross(blocks)))
            self.legs = self.legs._replace(
                cross=lambda blocks: cross(stacked_on(union, blocks)), arrive=lambda shards: shards
            )
        else:
            self.legs = self.legs._replace(
                cross=lambda blocks: stacked_on(new, cross(stacked_on(union, blocks)))
            )

    def __call__(
        self, *storages: Array, on_chunk: Callable[[], object] = lambda: None
    ) -> Sequence[Array]:
        def repeat(count: int, move_chunk: Callable[[Any], Any], state: Any) -> Any:
            # Chunks that were only queued would all hold their scratch at once. Without a limit,
            # the next chunk leaves while the last one arrives.
            is_limited = self.route.options.max_scratch_bytes is not None
            for _ in range(count):
                _, (_, chunks_put) = state
                state = move_chunk(state)
                jax.block_until_ready(state if is_limited else chunks_put)
                on_chunk()
            return state

        return self._as_storages(self.legs.run(storages, self.route.chunks, repeat))

    def _as_storages(self, shards: Blocks) -> Blocks:
        targets = (route.result for route in self.wave.routes)
        return [
            regrouped(x, target.geometry.storage_shape, storage_sharding(target))
            for x, target in zip(shards, targets, strict=True)
        ]
