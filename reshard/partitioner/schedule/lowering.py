"""A schedule as code for one device, to be traced inside `shard_map`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from reshard.collectives.group import whole_mesh
from reshard.collectives.reductions import identity
from reshard.functions.blocks import with_padding
from reshard.hardware.machine import Machine
from reshard.hardware.options import Options
from reshard.ir.graph import BARRIER
from reshard.ir.markers import pin_p
from reshard.ir.offloading import in_device_memory
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.schedule.barriers import Barriers, after
from reshard.partitioner.schedule.schedule import Schedule
from reshard.partitioner.schedule.steps import Compute, Copy, after_p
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

    barriers = Barriers(schedule)

    def read(copy: Copy) -> Array:
        return known[copy] if copy in known else jnp.asarray(copy[0].constant)

    def body(inner: Schedule) -> Callable[..., list[Array]]:
        return lambda *operands: run_schedule(inner, operands, known, mesh, options)

    for step in schedule.steps:
        if isinstance(step, Compute):
            operands = [*map(read, step.operands)]
            with step.op.as_traced():
                if step.bodies:
                    results = step.op.run_bodies(operands, [*map(body, step.bodies)])
                elif step.op.primitive is after_p:
                    results = [after(operands[0], operands[1], options.machine.backend)]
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
