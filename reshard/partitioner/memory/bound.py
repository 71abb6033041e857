"""A bound on the temporaries of a schedule, for a limit that must hold whatever XLA fuses."""

from __future__ import annotations

from reshard.ir.graph import REGION
from reshard.layout.dtypes import is_narrow_float
from reshard.partitioner.memory.fusion import unread_bodies, wide_bytes, workspace
from reshard.partitioner.memory.peak import peak_of
from reshard.partitioner.problem.work import is_matmul
from reshard.partitioner.schedule.schedule import Schedule, as_it_stands
from reshard.partitioner.schedule.steps import Compute, ScheduledMove, members_of
from reshard.planner.liveness import LiveRange, peak_of_ranges
from reshard.rules import shapes

_MARGIN = 1.25
"""XLA's temporaries may be a little more than `peak_of` expects."""
_SMALL_BYTES = 256
"""The scalars and the tuple tables of one step, each of which XLA aligns to 64 bytes."""


def most_scratch(schedule: Schedule) -> int:
    """Return the most that a device holds besides the inputs and the results.

    It is the larger of two figures: with nothing fused, and in the order that XLA is likely to
    take, which may have several branches of the graph under way at once.
    """
    if not schedule.steps:
        return 0
    likely = int(_MARGIN * _widening(schedule) * (peak_of(schedule).size - _ends_bytes(schedule)))
    return max(_unfused(schedule), likely) + _SMALL_BYTES * len(schedule.steps)


def _widening(schedule: Schedule) -> int:
    """On CPU, what passes from one matmul of narrow floats to the next may stay float32."""
    matmuls = (c for c in schedule.computes if is_matmul(c.op, c.rule))
    dtypes = (spec.dtype for compute in matmuls for _, spec in compute.reads)
    is_widened = schedule.options.machine.backend.widens_bfloat16
    return max((4 // d.itemsize for d in dtypes if is_widened and is_narrow_float(d)), default=1)


def _ends_bytes(schedule: Schedule) -> int:
    return sum(spec.block_bytes for _, spec in (*schedule.inputs, *schedule.outputs))


def _unfused(schedule: Schedule) -> int:
    steps = [one for step in schedule.steps for one in members_of(step)]
    last_reads = {copy: number for number, step in enumerate(steps) for copy in step.reads}
    ranges = [LiveRange(_most_workspace(step, schedule), n, n) for n, step in enumerate(steps)]
    for number, step in enumerate(steps):
        temporaries = (copy for copy in step.writes if copy not in schedule.outputs)
        ranges += [
            LiveRange(c[1].block_bytes, number, last_reads.get(c, number)) for c in temporaries
        ]
    return peak_of_ranges(ranges)[0]


def _most_workspace(step: Compute | ScheduledMove, around: Schedule) -> int:
    """An op that does not only cast or rearrange may copy its largest block, or widen it."""
    options = around.options
    if isinstance(step, ScheduledMove):
        return step.plan(options).scratch_bytes
    specs = [spec for _, spec in (*step.reads, *step.writes)]
    is_padded = any(spec.geometry.is_padded for spec in specs)
    if step.op.name == "convert_element_type" or (step.op.name in shapes.RULES and not is_padded):
        return step.rule.scratch(step.op, step.strategy) if step.rule.scratch else 0
    bodies = [*step.bodies, *unread_bodies(step, options)]
    if REGION in step.op.params and specs:
        bodies.append(as_it_stands(step.op.params[REGION], specs[0].process_mesh, options))
    # A body may work on copies of what it takes and of what it returns.
    inside = max((most_scratch(body) + _ends_bytes(body) for body in bodies), default=0)
    largest = max(map(wide_bytes, specs), default=0)
    return inside + max(workspace(step, options.machine.backend), largest)
