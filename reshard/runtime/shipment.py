"""Waves between meshes that share no device, with only their collectives on the union of both.

A device runs one program at a time, so its links are idle while it packs or unpacks. In a
`Crossing`, every device does both, one of them on dummies. Here the senders only pack and the
receivers only unpack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from reshard.collectives.base import Collective, concatenated, separated
from reshard.collectives.wire import from_bits, to_bits
from reshard.devices.arrays import stacked_on
from reshard.devices.meshes import jax_mesh, local_devices
from reshard.devices.programs import outside_set_mesh
from reshard.functions.assembly import Assembly
from reshard.functions.edges import Edge
from reshard.functions.exchange import ExchangeStep
from reshard.functions.registry import is_built_in
from reshard.planner.route import Route
from reshard.planner.waves import CROSSING, Stage, Wave
from reshard.runtime.crossing import Site, sites_of
from reshard.runtime.per_device import Blocks, legs_of

Parcels: TypeAlias = list[list[Array]]
"""The payload or the result of each collective. Each array has a row for each device."""
Assembled: TypeAlias = list[list[Array]]
"""For each wave, the bits of the blocks that have crossed."""


def can_ship(waves: Sequence[Wave]) -> bool:
    """Whether all go whole, by exchanges, from one list of devices to a separate one."""
    routes = {route for wave in waves for route in wave.routes}
    ends = {(r.source.process_mesh.process_ids, r.target.process_mesh.process_ids) for r in routes}
    if len(ends) != 1:
        return False
    ((senders, receivers),) = ends
    if not set(senders).isdisjoint(receivers) or not all(map(_is_one_exchange, routes)):
        return False
    return not any(_needs_no_packing(stage) for wave in waves for stage in _crossings(wave))


def _is_one_exchange(route: Route) -> bool:
    crossings = [e for e in route.edges if e.source.process_mesh != e.target.process_mesh]
    if route.chunking or 0 in route.source.shape or len(crossings) != 1:
        return False
    is_ours = all(is_built_in(edge.function) for edge in route.edges)
    return is_ours and isinstance(crossings[0].step, ExchangeStep)


def _needs_no_packing(stage: Stage) -> bool:
    """A block that travels alone and as it is would only be copied at both ends."""
    return len(stage.members) == 1 and not stage.members[0][1].step.copied_bytes


class Shipment:
    """Moves some tensors in three parts. `pack` and `finish` are to be traced by the caller.

    Args:
        waves: Those that `can_ship`, each with the numbers of its tensors.
    """

    def __init__(self, waves: Sequence[tuple[list[int], Wave]]) -> None:
        self._waves = waves
        self._sites = sites = sites_of(waves[0][1])
        self.talking_legs = {
            stage.leg
            for _, wave in waves
            for stage in wave.stages
            if any(edge.cost.rounds for _, edge in stage.members)
        }
        """The legs that communicate."""

        def cross(parcels: Parcels) -> Parcels:
            stages = (stage for _, wave in waves for stage in _crossings(wave))
            return [*map(_crossed, stages, parcels)]

        def assemble(parcels: Parcels) -> Assembled:
            rest = iter(parcels)
            return [_assembled(w, [next(rest) for _ in _crossings(w)]) for _, w in waves]

        self._cross = sites["cross"].compiled(cross)
        # XLA writes messages in place only at the end of a program. If it can fuse them with
        # anything after, even a change of type, it picks element by element, several times slower.
        self._assemble = outside_set_mesh(jax.jit(assemble, out_shardings=_rows(sites["arrive"])))

    def packed_types(self) -> list[list[jax.ShapeDtypeStruct]]:
        """Return the shapes, dtypes and shardings of what `pack` returns."""
        sources = {
            number: jax.ShapeDtypeStruct(route.source.geometry.storage_shape, route.source.dtype)
            for numbers, wave in self._waves
            for number, route in zip(numbers, wave.routes, strict=True)
        }
        sharding = _rows(self._sites["depart"])
        return [
            [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in parcel]
            for parcel in jax.eval_shape(self.pack, [sources[n] for n in sorted(sources)])
        ]

    def pack(self, storages: Sequence[Array]) -> Parcels:
        return [
            parcel
            for numbers, wave in self._waves
            for parcel in _packed(wave, tuple(storages[number] for number in numbers))
        ]

    def send(self, parcels: Parcels) -> Assembled:
        """A host that only sends waits until it has, or it could run far ahead of the links."""
        union, receivers = self._sites["cross"].mesh, self._sites["arrive"].mesh
        arrays, structure = jax.tree.flatten(parcels)
        moved = self._cross(jax.tree.unflatten(structure, stacked_on(union, arrays)))
        if not local_devices(receivers):
            jax.block_until_ready(moved)
            return []
        return self._assemble([stacked_on(receivers, parcel) for parcel in moved])

    def finish(self, assembled: Assembled) -> list[Array]:
        """Return the storages of the targets."""
        storages: dict[int, Array] = {}
        for (numbers, wave), bits in zip(self._waves, assembled, strict=True):
            storages.update(zip(numbers, _finished(wave, bits), strict=True))
        return [storages[number] for number in sorted(storages)]


def _packed(wave: Wave, storages: tuple[Array, ...]) -> Parcels:
    def on_shards(shards: Blocks) -> Parcels:
        blocks, parcels = legs_of(wave).depart(shards), []
        for stage in _crossings(wave):
            payloads = [
                attrs.evolve(_assembly(edge), site=edge.source.process_mesh).pack(
                    to_bits(blocks[number].reshape(edge.source.block_shape))
                )
                for number, edge in stage.members
            ]
            parts = concatenated(_collective(stage), payloads)
            parcels.append([parts[number][None] for number in sorted({*_first_rounds(stage)})])
        return parcels

    return sites_of(wave)["depart"].mapped(on_shards)(storages)


def _crossed(stage: Stage, parcel: list[Array]) -> list[Array]:
    firsts = _first_rounds(stage)
    parts = {number: x[0] for number, x in zip(sorted({*firsts}), parcel, strict=True)}
    return [x[None] for x in _collective(stage).run(*(parts[number] for number in firsts))]


def _first_rounds(stage: Stage) -> list[int]:
    """Return, for each round, the first that sends the same. Whole blocks are packed only once."""
    sends_whole = [
        [shape == edge.source.block_shape for shape in _assembly(edge).message_shapes]
        for _, edge in stage.members
    ]
    is_whole = [*map(all, zip(*sends_whole, strict=True))]
    return [is_whole.index(True) if whole else n for n, whole in enumerate(is_whole)]


def _assembled(wave: Wave, parcels: Parcels) -> list[Array]:
    def on_shards(parcels: Parcels) -> list[Array]:
        bits = {}
        for stage, parcel in zip(_crossings(wave), parcels, strict=True):
            shapes = [_assembly(edge).message_shapes for _, edge in stage.members]
            received = separated(_collective(stage), [x[0] for x in parcel], shapes)
            for (number, edge), messages in zip(stage.members, received, strict=True):
                assembly = attrs.evolve(_assembly(edge), site=edge.target.process_mesh)
                bits[number] = jnp.atleast_1d(assembly.unpack(messages, None))
        return [bits[number] for number in sorted(bits)]

    site = sites_of(wave)["arrive"]
    return site._replace(out_specs=site.in_specs).mapped(on_shards)(parcels)


def _finished(wave: Wave, assembled: list[Array]) -> Blocks:
    def on_shards(bits: list[Array]) -> Blocks:
        pairs = zip(bits, wave.routes, strict=True)
        return legs_of(wave).arrive([from_bits(x, route.target.dtype) for x, route in pairs])

    return sites_of(wave)["arrive"].mapped(on_shards)(assembled)


def _rows(site: Site) -> NamedSharding:
    return NamedSharding(jax_mesh(site.mesh), jax.P(site.mesh.dim_names))


def _crossings(wave: Wave) -> list[Stage]:
    return [stage for stage in wave.stages if stage.leg == CROSSING]


def _collective(stage: Stage) -> Collective:
    call = stage.members[0][1].step.collective
    assert call
    return call.collective


def _assembly(edge: Edge) -> Assembly:
    assert isinstance(edge.step, ExchangeStep)
    return edge.step.assembly
