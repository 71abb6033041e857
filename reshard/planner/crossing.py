"""A wave between two meshes: a leg on each of them, and one over their union.

Between legs, every device's block travels as an array that is declared replicated although the
blocks differ. Nothing reads such an array but the next leg, device by device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from reshard.arrays import absent, regrouped
from reshard.devices import jax_mesh, launcher, local_devices, partition_spec, storage_sharding
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.planner.per_device import blank_block, put_chunk, run_legs, take_chunk
from reshard.planner.waves import ARRIVAL, CROSSING, DEPARTURE, Wave

_OWN = PartitionSpec()


class Crossing:
    """Runs such a wave, eagerly as several programs or, on one device list, as one."""

    def __init__(self, wave: Wave) -> None:
        self.wave, self.plan = wave, wave.plans[0]
        self.old, self.new = self.plan.source.process_mesh, self.plan.target.process_mesh
        self.union = union_mesh(self.old, self.new)
        legs = {batch.leg for batch in wave.batches}
        self.departs = DEPARTURE in legs or bool(self.plan._chunking)
        self.arrives = ARRIVAL in legs or bool(self.plan._chunking)

        sources = tuple(partition_spec(plan.source) for plan in wave.plans)
        targets = tuple(partition_spec(plan.target) for plan in wave.plans)
        self.legs = {
            "depart": _Leg(self._depart, self.old, (sources, _OWN), _OWN),
            "cross": _Leg(self._cross, self.union, _OWN, _OWN),
            "arrive": _Leg(self._arrive, self.new, _OWN, targets),
            "first": _Leg(_first_chunk, self.old, (), _OWN),
            "blank": _Leg(self._blank, self.new, (), _OWN),
            "put": _Leg(self._put, self.new, _OWN, _OWN, donate=(0,)),
            "finish": _Leg(self._finish, self.new, _OWN, targets, donate=(0,)),
        }

    def __call__(self, *storages: Array) -> Sequence[Array]:
        *_, results = self.stepwise(*storages)
        return results

    def stepwise(self, *storages: Array) -> Iterator[Sequence[Array]]:
        """Run eagerly, yielding once for each chunk. The last yield holds the results."""
        legs = self.legs
        if not self.plan._chunking:
            blocks = legs["depart"](storages, None)[0] if self.departs else storages
            blocks = legs["cross"](self._onto(self.union, blocks))
            if self.arrives:
                yield legs["arrive"](self._onto(self.new, blocks))
            else:
                targets = [plan.target for plan in self.wave.plans]
                yield [
                    regrouped(block, target.geometry.storage_shape, storage_sharding(target))
                    for block, target in zip(blocks, targets, strict=True)
                ]
            return
        # The counters live on the devices, so that not even a scalar comes from the host.
        k, state = legs["first"](), legs["blank"]()
        for number in range(self.plan.chunks):
            if number:
                yield ()
            blocks, k = legs["depart"](storages, k)
            blocks = legs["cross"](self._onto(self.union, blocks))
            state = legs["put"](state, self._onto(self.new, blocks))
            jax.block_until_ready((state, blocks))
            del blocks
        yield legs["finish"](state[0])

    def in_one_program(self, *storages: Array) -> Sequence[Array]:
        """Return the results as traceable code, where both meshes have one device list."""
        legs = {name: leg.mapped for name, leg in self.legs.items()}
        if not self.plan._chunking:
            return legs["arrive"](legs["cross"](legs["depart"](storages, None)[0]))

        def move_chunk(k: Array, state: Any) -> Any:
            return legs["put"](state, legs["cross"](legs["depart"](storages, k)[0]))

        return legs["finish"](lax.fori_loop(0, self.plan.chunks, move_chunk, legs["blank"]())[0])

    def _onto(self, mesh: ProcessMesh, blocks: Sequence[Array]) -> list[Array]:
        sharding = NamedSharding(jax_mesh(mesh), _OWN)
        return [regrouped(block, None, sharding) for block in blocks]

    def _depart(self, shards: Sequence[Array], k: Array | None) -> tuple[list[Array], Array | None]:
        pairs = zip(shards, self.wave.plans, strict=True)
        blocks = [shard.reshape(plan.source.block_shape) for shard, plan in pairs]
        if self.plan._chunking and k is not None:
            blocks, k = [take_chunk(self.plan._chunking, blocks[0], k)], k + 1
        return run_legs(self.wave, [DEPARTURE], blocks), k

    def _cross(self, shards: Sequence[Array]) -> list[Array]:
        # Where a leg has no steps, the shards on that side keep their leading Partial dims.
        ranks = [plan.source.ndim for plan in self.wave.plans]
        blocks = [x.reshape(x.shape[x.ndim - n :]) for x, n in zip(shards, ranks, strict=True)]
        blocks = run_legs(self.wave, [CROSSING], blocks)
        return blocks if self.arrives else list(self._as_shards(blocks))

    def _arrive(self, blocks: Sequence[Array]) -> tuple[Array, ...]:
        return self._as_shards(run_legs(self.wave, [ARRIVAL], blocks))

    def _blank(self) -> tuple[Array, Array]:
        return blank_block(self.plan.target), _first_chunk()

    def _put(self, state: tuple[Array, Array], blocks: Sequence[Array]) -> tuple[Array, Array]:
        assert self.plan._chunking
        (block, k), (chunk,) = state, run_legs(self.wave, [ARRIVAL], blocks)
        return put_chunk(self.plan._chunking, block, chunk, k), k + 1

    def _finish(self, block: Array) -> tuple[Array, ...]:
        return self._as_shards([block])

    def _as_shards(self, blocks: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(blocks, self.wave.plans, strict=True)
        return tuple(block.reshape(plan.target.geometry.shard_shape) for block, plan in pairs)


def _first_chunk() -> Array:
    return jnp.zeros((), jnp.int32)


class _Leg:
    """Per-device code on one mesh. A process with no device there gets arrays with no shards."""

    def __init__(
        self,
        body: Callable[..., Any],
        mesh: ProcessMesh,
        in_specs: Any,
        out_specs: Any,
        donate: tuple[int, ...] = (),
    ) -> None:
        self.mesh, devices = mesh, jax_mesh(mesh)
        self.mapped = jax.shard_map(
            body, mesh=devices, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        self.shardings = jax.tree.map(functools.partial(NamedSharding, devices), out_specs)
        self.compiled = jax.jit(self.mapped, out_shardings=self.shardings, donate_argnums=donate)
        self.launch = launcher(self.compiled, mesh)

    def __call__(self, *arguments: Any) -> Any:
        if local_devices(self.mesh):
            return self.launch(*arguments)
        return jax.tree.map(
            lambda sharding, part: jax.tree.map(lambda x: absent(x.shape, x.dtype, sharding), part),
            self.shardings,
            jax.eval_shape(self.compiled, *arguments),
        )
