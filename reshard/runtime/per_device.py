"""A wave as code for one device, to be traced inside `shard_map`.

The code that most moves run, here and in the reshard functions, calls `jax.lax` on whole blocks.
JAX would keep the trace of a `jax.numpy` function or an operator for every shape, without a bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from reshard.functions.edges import Edge, is_opaque
from reshard.functions.step import run_steps
from reshard.planner.waves import ARRIVAL, CROSSING, DEPARTURE, Wave
from reshard.runtime.windows import ChunkWindow

Blocks: TypeAlias = Sequence[Array]
Repeat: TypeAlias = Callable[[int, Callable[[Any], Any], Any], Any]
"""Applies a function to a state so many times."""


class Legs(NamedTuple):
    """The pieces of a wave's code. Each stays on one mesh: the source's, the union or the target's.

    Between meshes, the blocks and counters that pass from piece to piece have at least one dim.
    """

    depart: Callable[[Blocks], Blocks]
    cross: Callable[[Blocks], Blocks]
    arrive: Callable[[Blocks], Blocks]
    # A wave in chunks has one tensor. Both of its ends count the chunks for themselves.
    first: Callable[[], Array]
    take: Callable[[Blocks, Array], tuple[Blocks, Array]]
    blank: Callable[[], tuple[Array, Array]]
    put: Callable[[Array, Array, Blocks], tuple[Array, Array]]
    finish: Callable[[Array], Blocks]

    def run(self, sources: Blocks, chunks: int, repeat: Repeat) -> Blocks:
        if chunks == 1:
            return self.arrive(self.cross(self.depart(sources)))

        def move_chunk(state: Any) -> Any:
            taken, (block, put) = state
            chunk, taken = self.take(sources, taken)
            return taken, self.put(block, put, self.cross(chunk))

        _, (block, _) = repeat(chunks, move_chunk, (self.first(), self.blank()))
        return self.finish(block)


def in_a_loop(count: int, body: Callable[[Any], Any], state: Any) -> Any:
    return lax.fori_loop(0, count, lambda _, state: body(state), state)


def run_wave(wave: Wave, blocks: Blocks) -> list[Array]:
    """Return the target blocks of a wave that stays on one mesh, given its source blocks."""
    shards = legs_of(wave).run(blocks, wave.routes[0].chunks, in_a_loop)
    return [x.reshape(r.target.block_shape) for x, r in zip(shards, wave.routes, strict=True)]


def legs_of(wave: Wave) -> Legs:
    """The first piece takes blocks or shards of storage, and the last one returns shards."""
    route = wave.routes[0]
    is_crossing = route.source.process_mesh != route.target.process_mesh

    def along(leg: int, blocks: Blocks) -> Blocks:
        current = list(blocks)
        for stage in (stage for stage in wave.stages if stage.leg == leg):
            numbers, edges = zip(*stage.members, strict=True)
            for number, block in zip(
                numbers, run_edges(edges, [current[n] for n in numbers]), strict=True
            ):
                current[number] = block
        return [x.reshape(x.shape or 1) for x in current] if is_crossing else current

    def as_shards(blocks: Blocks) -> Blocks:
        pairs = zip(blocks, wave.routes, strict=True)
        return tuple(block.reshape(route.target.geometry.shard_shape) for block, route in pairs)

    def first() -> Array:
        return jnp.zeros(1, jnp.int32)

    def take(sources: Blocks, count: Array) -> tuple[Blocks, Array]:
        assert route.chunking
        block = sources[0].reshape(route.source.block_shape)
        chunk = ChunkWindow(route.chunking, is_source=True).take(block, count[0])
        return along(DEPARTURE, [chunk]), count + 1

    def put(block: Array, count: Array, chunk: Blocks) -> tuple[Array, Array]:
        assert route.chunking
        window = ChunkWindow(route.chunking, is_source=False)
        return window.put(block, along(ARRIVAL, chunk)[0], count[0]), count + 1

    return Legs(
        depart=lambda blocks: along(DEPARTURE, blocks),
        cross=lambda blocks: along(CROSSING, blocks),
        arrive=lambda blocks: as_shards(along(ARRIVAL, blocks)),
        first=first,
        take=take,
        blank=lambda: (jnp.zeros(route.target.block_shape, route.target.dtype), first()),
        put=put,
        finish=lambda block: as_shards([block]),
    )


def run_edges(edges: Sequence[Edge], blocks: Blocks) -> list[Array]:
    """Run edges that share their collective, and check the blocks that their functions return."""
    blocks = [x.reshape(edge.source.block_shape) for x, edge in zip(blocks, edges, strict=True)]
    results = run_steps([edge.step for edge in edges], blocks)
    for edge, result in zip(edges, results, strict=True):
        got, target = (getattr(result, "shape", None), getattr(result, "dtype", None)), edge.target
        if got != (target.block_shape, target.dtype):
            culprit = f"{edge.name}.apply" if is_opaque(edge.function) else f"{edge.name}'s unpack"
            raise ValueError(
                f"{culprit} returned shape {got[0]} and dtype {got[1]} for {target.dist_attr}. "
                f"It must return the padded block: {target.dtype} of shape {target.block_shape}."
            )
    return results
