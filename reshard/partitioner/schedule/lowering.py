"""A schedule as code for one device, to be traced inside `shard_map`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from reshard.collectives.barriers import block_after, drops_barriers
from reshard.collectives.group import whole_mesh
from reshard.collectives.reductions import identity
from reshard.functions.blocks import with_padding
from reshard.hardware.backends import Backend
from reshard.hardware.machine import Machine
from reshard.hardware.options import Options
from reshard.ir.graph import BARRIER
from reshard.ir.markers import pin_p
from reshard.ir.offloading import fetched, in_device_memory, is_offloaded
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, Copy, Tie, after_p
from reshard.planner.waves import form_waves
from reshard.runtime.per_device import run_wave_on_computed


def run_schedule(
    schedule: Schedule,
    blocks: Sequence[Array],
    outer: dict[Copy, Array],
    mesh: ProcessMesh,
    options: Options,
) -> list[Array]:
    """Return the blocks of the results, whose padding may hold anything."""
    known = {copy: outer[copy] for copy in schedule.free}
    known.update(zip(schedule.inputs, blocks, strict=True))

    barriers = _Barriers(schedule)

    def read(copy: Copy) -> Array:
        return known[copy] if copy in known else jnp.asarray(copy[0].constant)

    def body(inner: Schedule) -> Callable[..., list[Array]]:
        return lambda *operands: run_schedule(inner, operands, known, mesh, options)

    for step in schedule.steps_and_ties:
        if isinstance(step, Tie):
            tied = lax.optimization_barrier([*map(read, step.copies)])
            known.update(zip(step.copies, tied, strict=True))
            continue
        if isinstance(step, Compute):
            operands = [*map(read, step.operands)]
            with step.op.as_traced():
                if step.bodies:
                    results = step.op.run_bodies(operands, [*map(body, step.bodies)])
                elif step.op.primitive is after_p:
                    results = [_after(operands[0], operands[1], options.machine.backend)]
                elif step.op.name == BARRIER:
                    results = barriers.run(step, operands)
                elif step.op.keeps_layouts:
                    results = step.op.bind(*operands)
                elif step.op.primitive is pin_p:
                    results = operands
                else:
                    offloads = [value.is_offloaded for value in step.op.outputs]
                    compute = functools.partial(_compute, step, mesh, options.machine)
                    results = in_device_memory(compute, operands, offloads)
            known.update(zip(step.writes, results, strict=True))
            continue
        for numbers, wave in form_waves(
            [move.plan(options).route for move in step], options, in_one_program=True
        ):
            sources = [read(step[n].reads[0]) for n in numbers]
            offloads = [step[n].value.is_offloaded for n in numbers]
            moved = in_device_memory(
                functools.partial(run_wave_on_computed, wave), sources, offloads
            )
            known.update(zip((step[n].writes[0] for n in numbers), moved, strict=True))
    return [*map(read, schedule.outputs)]


def _compute(
    step: Compute, mesh: ProcessMesh, machine: Machine, blocks: list[Array]
) -> Sequence[Any]:
    op, rule, strategy = step.op, step.rule, step.strategy
    if op.has_effects:
        # Every device has the whole operands, and one of them prints.
        return lax.cond(whole_mesh(mesh).rank() == 0, lambda: op.bind(*blocks), list)
    reduced = {slot for factor in rule.reduced(len(blocks)) for slot in factor.slots}
    for number in rule.masked:
        spec, kind = strategy.operands[number], rule.mask_as or rule.reduce
        if kind and any(
            c.is_padded and (number, d) in reduced for d, c in enumerate(spec.geometry.cuts)
        ):
            blocks[number] = with_padding(blocks[number], spec, identity(kind, spec.dtype))
    return rule.run(op, strategy, blocks, machine)


def _after(block: Array, anchor: Array, backend: Backend) -> Array:
    """Return `block`, such that XLA can use it only once `anchor` has been computed."""
    if is_offloaded(block):
        return lax.optimization_barrier((block, anchor))[0]
    return block_after(fetched(anchor) if drops_barriers(backend) else anchor, block, backend)


class _Barriers:
    """Runs the barriers of one schedule, so that a remat recomputes even where XLA drops them."""

    def __init__(self, schedule: Schedule) -> None:
        self._backend = schedule.options.machine.backend
        computes = schedule.computes if drops_barriers(self._backend) else ()
        self._ages = {v: age for age, c in enumerate(computes) for v in c.op.outputs}
        self._reads = collections.Counter(value for c in computes for value in c.op.reads)

    def run(self, step: Compute, blocks: Sequence[Array]) -> list[Array]:
        pairs = [*zip(step.op.inputs, blocks, strict=True)]
        floats = [(v, x) for v, x in pairs if v in self._ages and v.size and v.is_inexact]
        if floats:
            newest, anchor = max(floats, key=lambda pair: self._ages[pair[0]])
            blocks = [
                _after(x, anchor, self._backend)
                if self._reads[v] > 1 and v is not newest and v.is_inexact
                else x
                for v, x in pairs
            ]
        return step.op.bind(*blocks)
