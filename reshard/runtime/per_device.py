"""A wave as code for one device, to be traced inside `shard_map`.

The code that most moves run, here and in the reshard functions, calls `jax.lax` on whole blocks.
JAX would keep the trace of a `jax.numpy` function or an operator for every shape, without a bound.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from reshard.collectives.barriers import materialised
from reshard.functions.edges import Edge
from reshard.functions.step import run_steps
from reshard.planner.route import Route
from reshard.planner.waves import DEPARTURE, Wave
from reshard.runtime.windows import ChunkWindow

Blocks: TypeAlias = Sequence[Array]


def run_wave_on_computed(wave: Wave, blocks: Blocks) -> list[Array]:
    """As `run_wave`, for blocks that the same program computes. Replicas get the same bits."""
    return run_wave(wave, [*map(settled, wave.routes, blocks)])


def settled(route: Route, block: Array) -> Array:
    backend = route.options.machine.backend
    return materialised(block, backend) if route.keeps_what_it_sends else block


def run_wave(wave: Wave, blocks: Blocks) -> list[Array]:
    """Return the target blocks of a wave that stays on one mesh, given its source blocks."""
    route = wave.routes[0]
    if not route.chunking:
        pairs = zip(_run_in_stacks(wave, blocks), wave.routes, strict=True)
        return [block.reshape(one.target.block_shape) for block, one in pairs]
    source = blocks[0].reshape(route.source.block_shape)
    leaving, coming = (ChunkWindow(route.chunking, is_source) for is_source in (True, False))

    def move_chunk(number: Array, block: Array) -> Array:
        (chunk,) = run_leg(wave, DEPARTURE, [leaving.take(source, number)])
        return coming.put(block, chunk, number)

    return [for_each_chunk(route, move_chunk, jnp.zeros(route.target.block_shape, source.dtype))]


def _run_in_stacks(wave: Wave, blocks: Blocks) -> list[Array]:
    """Run a wave of equal tensors as one stack, if each would otherwise launch its own kernels."""
    if not wave.is_stacked:
        return run_leg(wave, DEPARTURE, blocks)
    one, shape = Wave(wave.routes[:1]), wave.routes[0].source.block_shape
    stack = lax.concatenate([block.reshape(1, *shape) for block in blocks], 0)
    moved = jax.vmap(lambda block: run_leg(one, DEPARTURE, [block])[0])(stack)
    return [*lax.split(moved, [1] * len(blocks))]


def for_each_chunk(route: Route, move: Callable[[Array, Array], Array], result: Array) -> Array:
    """Return `result` after `move(number, result)` for each chunk, as a loop in one program."""
    return lax.fori_loop(np.int32(0), np.int32(route.chunks), move, result)


def run_leg(wave: Wave, leg: int, blocks: Blocks) -> list[Array]:
    """Run the stages of one leg. A block may come in any shape that has its elements in order."""
    current = list(blocks)
    for stage in wave.stages_of(leg):
        numbers, edges = zip(*stage.members, strict=True)
        moved = run_edges(edges, [current[number] for number in numbers])
        for number, block in zip(numbers, moved, strict=True):
            current[number] = block
    return current


def run_edges(edges: Sequence[Edge], blocks: Blocks) -> list[Array]:
    """Run edges that share their collective, and check the blocks that their functions return."""
    blocks = [x.reshape(edge.source.block_shape) for x, edge in zip(blocks, edges, strict=True)]
    results = run_steps([edge.step for edge in edges], blocks)
    for edge, result in zip(edges, results, strict=True):
        got, target = (getattr(result, "shape", None), getattr(result, "dtype", None)), edge.target
        if got != (target.block_shape, target.dtype):
            culprit = edge.name + (".apply" if edge.collective_name == "custom" else "'s unpack")
            raise ValueError(
                f"{culprit} returned shape {got[0]} and dtype {got[1]} for {target.dist_attr}. "
                f"It must return the padded block: {target.dtype} of shape {target.block_shape}."
            )
    return results
