"""Waves run one after the other, with sources freed and progress shown on the way."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jax
from jax import Array

from reshard.options import Options
from reshard.planner.crossing import Crossing
from reshard.planner.program import program_for
from reshard.planner.waves import Wave
from reshard.progress import progress_bar

_LONG_MOVE_BYTES = 32 << 20


def run_waves(
    waves: Sequence[tuple[Sequence[int], Wave]],
    storages: Sequence[Array],
    options: Options,
    donate: bool = False,
) -> list[Array]:
    """Return the moved storages. One that is already in its layout is returned as it is."""
    results = list(storages)
    idle = [wave.plans[0].source == wave.plans[0].target for _, wave in waves]
    busy = [wave for wave, skip in zip(waves, idle, strict=True) if not skip]
    # Tied weights are one array in several places, which is freed after its last move.
    uses = collections.Counter(map(id, storages)) if donate else None
    sizes = [sum(plan.target.block_bytes for plan in wave.plans) for _, wave in busy]
    eager = not any(isinstance(storage, jax.core.Tracer) for storage in storages)
    limited = options.max_scratch_bytes is not None

    with progress_bar(sum(sizes), "reshard", wanted=eager and sum(sizes) > _LONG_MOVE_BYTES) as bar:
        for (numbers, wave), size in zip(busy, sizes, strict=True):
            sources = [storages[number] for number in numbers]
            reuse = uses is not None and not limited and all(uses[id(x)] == 1 for x in sources)
            program = program_for(wave, reuse)
            if isinstance(program, Crossing):
                for moved in program.stepwise(*sources):  # noqa: B007
                    bar.update(size / wave.plans[0].chunks)
            else:
                moved = program(*sources)
                bar.update(size)
            traced = isinstance(moved[0], jax.core.Tracer)
            if (limited or bar.is_shown) and not traced:
                # Waves that were only queued would all hold their scratch at once.
                jax.block_until_ready(moved)
            for number, result in zip(numbers, moved, strict=True):
                results[number] = result
                if uses is not None and not traced:
                    uses[id(storages[number])] -= 1
                    if not uses[id(storages[number])] and not storages[number].is_deleted():
                        storages[number].delete()
    return results
