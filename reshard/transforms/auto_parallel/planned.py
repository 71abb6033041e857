"""The function that runs by a plan, on one mesh or as a pipeline, and its memory under XLA."""

from __future__ import annotations

import math
from typing import Any

import attrs

from reshard.devices.meshes import local_devices
from reshard.ir.microbatches import with_count
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.auto.decisions import Decisions
from reshard.partitioner.chooser import Chooser, Scheduler
from reshard.partitioner.schedule.schedule import Schedule
from reshard.pipelines.layouts import StageJudge
from reshard.pipelines.search import Deciding, recorded
from reshard.pipelines.stages import as_stages
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.auto_parallel.step import Step
from reshard.transforms.pipeline import PipelineFunction
from reshard.transforms.spmd import SpmdFunction


class OtherCall(Exception):
    """A call has other code, shapes or layouts than a plan was chosen for."""


def planned_function(step: Step, chosen: Chosen, is_strict: bool) -> SpmdFunction:
    """Return the function that runs by a plan.

    Args:
        is_strict: Raise `OtherCall` where the plan does not apply, and do not plan that part anew.
    """

    def schedule(chooser: Chooser) -> Schedule | None:
        if found := chosen.records[0].decisions(chooser):
            return found[0].schedule(chooser, found[1])
        if is_strict:
            raise OtherCall
        return None

    def decide(judge: StageJudge) -> tuple[Decisions, int]:
        if not is_strict:
            # Without a clock, every host comes to the same plan.
            judge = attrs.evolve(judge, can_recompute=step.can_recompute)
            return Deciding(chosen.aim, Clock(math.inf), len(chosen.stages), is_quick=True)(judge)
        if found := recorded(judge, chosen.records[judge.stage.number]):
            return found, chosen.aim
        raise OtherCall

    f, rest = with_count(step.f, chosen.microbatches), (step.options, step.donated, step.static)
    if chosen.pipeline:
        return PipelineFunction(
            f, as_stages(chosen.mesh), step.out_attrs, chosen.pipeline, *rest, decide
        )
    return SpmdFunction(
        f, step.out_attrs, False, *rest, Scheduler(chosen.mesh, schedule, chosen.aim)
    )


def applies(function: SpmdFunction, *args: Any) -> bool:
    try:
        function.explain(*args)
    except OtherCall:
        return False
    return True


def compiled_peak(function: SpmdFunction, *args: Any, **kwargs: Any) -> int:
    """Return the memory that XLA counts for a call. Of a pipeline, this host's stages count."""
    lowered: Any = function.lower(*args, **kwargs)
    if not isinstance(function, PipelineFunction):
        return _peak_of(lowered)
    report: Any = function.explain(*args, **kwargs)
    peaks = (
        _peak_of(program) + stage.held_beside[name]
        for stage, programs in zip(report.stages, lowered, strict=True)
        if local_devices(stage.mesh)
        for name, program in programs.items()
    )
    return max(peaks, default=0)


def _peak_of(lowered: Any) -> int:
    if (sizes := lowered.compile().memory_analysis()) is None:
        return 0
    ends = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(ends + sizes.temp_size_in_bytes)
