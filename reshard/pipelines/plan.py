"""`PipelinePlan`: a divided step with its layouts, in one order, with its times and its memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from reshard.hardware.options import Options
from reshard.partitioner.memory.peak import Peak
from reshard.pipelines.dividing.division import Division
from reshard.pipelines.layouts import LaidStage
from reshard.pipelines.memory import Event, memory_of_stage, runs_of
from reshard.pipelines.simulation import Timed, simulated
from reshard.pipelines.stages import Stages
from reshard.pipelines.transfers import StageTransfer, transfers_of


@attrs.frozen(eq=False)
class PipelinePlan:
    stages: Stages
    schedule: str
    options: Options
    division: Division
    laid: Sequence[LaidStage]

    @functools.cached_property
    def transfers(self) -> list[StageTransfer]:
        return transfers_of([stage.tasks for stage in self.laid], self.options)

    @functools.cached_property
    def runs(self) -> list[list[Event]]:
        return [runs_of(stage.tasks, stage.judge.order) for stage in self.laid]

    @functools.cached_property
    def order(self) -> list[Timed]:
        return simulated(self.runs, self.transfers, self.division.microbatches)

    @property
    def seconds(self) -> float:
        return max((one.end for one in self.order), default=0)

    @functools.cached_property
    def events(self) -> list[list[tuple[Timed, Event]]]:
        """What each stage sees of that order."""
        found: list[list[tuple[Timed, Event]]] = [[] for _ in self.laid]
        for timed in self.order:
            for stage, event in timed.work.events():
                found[stage].append((timed, event))
        return found

    def memory(self, stage: int) -> tuple[Peak, list[int]]:
        return memory_of_stage(self.laid[stage].tasks, [event for _, event in self.events[stage]])

    @functools.cached_property
    def peaks(self) -> list[Peak]:
        return [self.memory(stage)[0] for stage in range(len(self.laid))]
