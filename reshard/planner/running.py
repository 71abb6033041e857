"""Waves run one after the other, with sources freed and progress shown on the way."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from reshard.arrays import memory_of
from reshard.devices import jax_mesh, partition_spec
from reshard.layout.spec import TensorSpec
from reshard.options import Options
from reshard.planner.crossing import Crossing
from reshard.planner.program import Program, program_for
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
    eager = not any(isinstance(storage, Tracer) for storage in storages)
    # Tied weights are the same memory in several places, which is freed after its last move.
    places = list(map(memory_of, storages)) if donate and eager else []
    uses = collections.Counter(places)
    sizes = [sum(plan.target.block_bytes for plan in wave.plans) for _, wave in busy]
    limited = options.max_scratch_bytes is not None
    traced_last: tuple[Array, TensorSpec] | None = None

    with progress_bar(sum(sizes), "reshard", wanted=eager and sum(sizes) > _LONG_MOVE_BYTES) as bar:
        for (numbers, wave), size in zip(busy, sizes, strict=True):
            sources = [storages[number] for number in numbers]
            reuse = bool(places) and not limited and all(uses[places[n]] == 1 for n in numbers)
            program = program_for(wave, reuse)
            if isinstance(program, Crossing):
                for moved in program.stepwise(*sources):  # noqa: B007
                    bar.update(size / wave.plans[0].chunks)
            elif limited and traced_last:
                moved = _after(*traced_last, program, sources)
            else:
                moved = program(*sources)
                bar.update(size)
            if (traced := isinstance(moved[0], Tracer)) and size:
                traced_last = moved[0], wave.plans[0].target
            if (limited or bar.is_shown) and not traced:
                # Waves that were only queued would all hold their scratch at once.
                jax.block_until_ready(moved)
            for number, result in zip(numbers, moved, strict=True):
                results[number] = result
                if places and not traced:
                    uses[places[number]] -= 1
                    if not uses[places[number]] and not storages[number].is_deleted():
                        storages[number].delete()
    return results


def _after(
    earlier: Array, spec: TensorSpec, program: Program, sources: list[Array]
) -> Sequence[Array]:
    """Run a traced wave once `earlier` is made, so that the two do not hold scratch together.

    XLA may drop a barrier before it orders a program, but must wait for a branch's condition.
    """

    def always(shard: Array) -> Array:
        first = shard[(0,) * shard.ndim]
        return lax.optimization_barrier(np.True_) | (first != 0)

    def never(*sources: Array) -> Sequence[Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(program, *sources))

    mesh, split = jax_mesh(spec.process_mesh), partition_spec(spec)
    ready = jax.shard_map(always, mesh=mesh, in_specs=split, out_specs=jax.P(), check_vma=False)
    return lax.cond(ready(earlier), program, never, *sources)
