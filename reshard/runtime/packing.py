"""Legs for meshes that share no device, in which only the collectives run on the union of both.

A device runs one program at a time, so its links are idle while it packs or unpacks. In the general
legs every device does both, one of them on dummies. Here the senders only pack their send buffers,
and the receivers only unpack theirs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import attrs
from jax import Array

from reshard.collectives.base import Collective, concatenated, separated
from reshard.collectives.wire import from_bits, to_bits, travels_as_bits
from reshard.functions.assembly import Assembly
from reshard.functions.edges import Edge
from reshard.functions.exchange import ExchangeStep
from reshard.functions.registry import is_built_in
from reshard.layout.mesh import ProcessMesh, union_mesh
from reshard.planner.route import Route
from reshard.planner.waves import ARRIVAL, CROSSING, DEPARTURE, NumberedWaves, Stage, Wave
from reshard.runtime.legs import Legs, as_shards, leg
from reshard.runtime.per_device import Blocks, run_leg


def can_pack_apart(waves: NumberedWaves) -> bool:
    """Whether all go whole, by exchanges, from one list of devices to a separate one.

    It is for moves without a memory limit, since the planner counts the general legs' scratch.
    """
    routes = {route for _, wave in waves for route in wave.routes}
    ends = {(r.source.process_mesh.process_ids, r.target.process_mesh.process_ids) for r in routes}
    if len(ends) != 1:
        return False
    ((senders, receivers),) = ends
    if not set(senders).isdisjoint(receivers) or not all(map(_is_one_exchange, routes)):
        return False
    return not any(map(_needs_no_packing, _crossings(waves)))


def packing_legs(waves: NumberedWaves) -> Legs:
    """Return the legs of waves that `can_pack_apart`. They take the tensors by their numbers."""
    by_number = {n: route for ns, wave in waves for n, route in zip(ns, wave.routes, strict=True)}
    routes = [by_number[number] for number in sorted(by_number)]
    targets = [route.target for route in routes]
    old, new = routes[0].source.process_mesh, targets[0].process_mesh
    rounds = [(stage, _first_rounds(stage)) for stage in _crossings(waves)]

    def pack(*shards: Array) -> Blocks:
        return [x for ns, wave in waves for x in _send_buffers(wave, [shards[n] for n in ns])]

    def exchange(*buffers: Array) -> Blocks:
        rest = iter(buffers)
        return [x for stage, firsts in rounds for x in _exchanged(stage, firsts, rest)]

    def unpack(*buffers: Array) -> Blocks:
        rest = iter(buffers)
        bits = {ns[member]: x for ns, wave in waves for member, x in _unpacked(wave, rest)}
        return [bits[number] for number in sorted(bits)]

    def arrive(*bits: Array) -> Blocks:
        blocks = [from_bits(x, spec.dtype) for x, spec in zip(bits, targets, strict=True)]
        moved: dict[int, Array] = {}
        for numbers, wave in waves:
            results = run_leg(wave, ARRIVAL, [blocks[number] for number in numbers])
            moved.update(zip(numbers, results, strict=True))
        return as_shards([moved[number] for number in sorted(moved)], targets)

    def communicates(part: int) -> bool:
        return any(wave.communicates_in(part) for _, wave in waves)

    sent, received = (sum(len(kind(firsts)) for _, firsts in rounds) for kind in (set, list))
    # XLA writes messages in place only at the end of a program. If it can fuse them with anything
    # after, even a change of type, it picks element by element, several times slower.
    arrives = any(wave.stages_of(ARRIVAL) for _, wave in waves) or not all(map(_is_shard, routes))
    return Legs(
        leg("pack", old, pack, [route.source for route in routes], sent, communicates(DEPARTURE)),
        leg("exchange", union_mesh(old, new), exchange, None, received, True),
        leg("unpack", new, unpack, None, len(routes)),
        leg("arrive", new, arrive, None, targets, communicates(ARRIVAL)) if arrives else None,
    )


def _is_one_exchange(route: Route) -> bool:
    crossings = [e for e in route.edges if e.source.process_mesh != e.target.process_mesh]
    if route.chunking or 0 in route.source.shape or len(crossings) != 1:
        return False
    is_ours = all(is_built_in(edge.function) for edge in route.edges)
    return is_ours and isinstance(crossings[0].step, ExchangeStep)


def _needs_no_packing(stage: Stage) -> bool:
    """A block that travels alone and as it is would only be copied at both ends."""
    return len(stage.members) == 1 and not stage.members[0][1].step.copied_bytes


def _is_shard(route: Route) -> bool:
    """Whether an unpacked block has the shape and the dtype of the target's shards."""
    spec = route.target
    return bool(spec.shape) and not spec.geometry.partial_axes and not travels_as_bits(spec.dtype)


def _send_buffers(wave: Wave, shards: Blocks) -> Iterator[Array]:
    blocks = run_leg(wave, DEPARTURE, shards)
    for stage in wave.stages_of(CROSSING):
        payloads = [
            _assembly(edge, edge.source.process_mesh).pack(
                to_bits(blocks[number].reshape(edge.source.block_shape))
            )
            for number, edge in stage.members
        ]
        parts = concatenated(_collective(stage), payloads)
        yield from (parts[number][None] for number in sorted({*_first_rounds(stage)}))


def _exchanged(stage: Stage, firsts: list[int], buffers: Iterator[Array]) -> list[Array]:
    parts = {number: next(buffers)[0] for number in sorted({*firsts})}
    return [x[None] for x in _collective(stage).run(*(parts[number] for number in firsts))]


def _unpacked(wave: Wave, buffers: Iterator[Array]) -> Iterator[tuple[int, Array]]:
    """Yield the number of each tensor in the wave, with the bits of its block."""
    for stage in wave.stages_of(CROSSING):
        assemblies = [_assembly(edge, edge.target.process_mesh) for _, edge in stage.members]
        shapes = [assembly.message_shapes for assembly in assemblies]
        joint = [x[0] for x in itertools.islice(buffers, len(shapes[0]))]
        rows = zip(
            stage.members, assemblies, separated(_collective(stage), joint, shapes), strict=True
        )
        yield from ((number, one.unpack(messages, None)) for (number, _), one, messages in rows)


def _first_rounds(stage: Stage) -> list[int]:
    """Return, for each round, the first that sends the same. Whole blocks are packed only once."""
    sends_whole = [
        [shape == edge.source.block_shape for shape in _assembly(edge).message_shapes]
        for _, edge in stage.members
    ]
    is_whole = [*map(all, zip(*sends_whole, strict=True))]
    return [is_whole.index(True) if whole else n for n, whole in enumerate(is_whole)]


def _crossings(waves: NumberedWaves) -> list[Stage]:
    return [stage for _, wave in waves for stage in wave.stages_of(CROSSING)]


def _collective(stage: Stage) -> Collective:
    call = stage.members[0][1].step.collective
    assert call
    return call.collective


def _assembly(edge: Edge, site: ProcessMesh | None = None) -> Assembly:
    """Return the code of an exchange, for one of its ends alone if `site` is that end's mesh."""
    assert isinstance(edge.step, ExchangeStep)
    return attrs.evolve(edge.step.assembly, site=site) if site else edge.step.assembly
