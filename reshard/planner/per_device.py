"""A wave's steps as code for one device, to be traced inside `shard_map`."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from reshard.functions.staged import apply_together
from reshard.layout.chunks import Chunking
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import Step
from reshard.planner.waves import ARRIVAL, CROSSING, DEPARTURE, Wave
from reshard.planner.windows import Window

ALL_LEGS = (DEPARTURE, CROSSING, ARRIVAL)


def run_wave(wave: Wave, blocks: Sequence[Array]) -> list[Array]:
    """Return the target blocks of a wave that stays on one mesh, given its source blocks."""
    first = wave.plans[0]
    if not first.steps:
        return [jnp.reshape(blocks[0], first.target.block_shape)]
    if not (chunking := first._chunking):
        return run_legs(wave, ALL_LEGS, blocks)

    def move_chunk(k: Array, result: Array) -> Array:
        (chunk,) = run_legs(wave, ALL_LEGS, [take_chunk(chunking, blocks[0], k)])
        return put_chunk(chunking, result, chunk, k)

    return [lax.fori_loop(0, chunking.count, move_chunk, blank_block(first.target))]


def run_legs(wave: Wave, legs: Sequence[int], blocks: Sequence[Array]) -> list[Array]:
    """Return the blocks after the wave's steps on these legs, which must share a mesh."""
    current = list(blocks)
    for batch in (batch for batch in wave.batches if batch.leg in legs):
        jobs = [(step._stock, step._move, current[n]) for n, step in batch.members if step._stock]
        results = apply_together(jobs) if jobs else [_custom(*batch.members[0], current)]
        for (number, _), result in zip(batch.members, results, strict=True):
            current[number] = result
    return current


def take_chunk(chunking: Chunking, block: Array, k: Array) -> Array:
    return Window(chunking, is_source=True).take(block, k)


def put_chunk(chunking: Chunking, block: Array, chunk: Array, k: Array) -> Array:
    return Window(chunking, is_source=False).put(block, chunk, k)


def blank_block(spec: TensorSpec) -> Array:
    return jnp.zeros(spec.block_shape, spec.dtype)


def _custom(number: int, step: Step, blocks: Sequence[Array]) -> Array:
    source, target = step._edge.source, step._edge.target
    result = step.function.apply(blocks[number], source, step.target, step._options)
    got = getattr(result, "shape", None), getattr(result, "dtype", None)
    if got != (target.block_shape, target.dtype):
        raise ValueError(
            f"{step._name}.apply returned shape {got[0]} and dtype {got[1]} for {step.target}. "
            f"It must return the padded block: {target.dtype} of shape {target.block_shape}."
        )
    return result
