"""`PipelineExplanation`: what each stage holds and does, and the schedule as a timeline."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from reshard.drawing.page import to_html
from reshard.drawing.timelines import Curve, Lane, Span, Timeline, timeline_picture
from reshard.ir.graph import Value
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.memory.kernels import Buffer
from reshard.partitioner.report.accounts import Names, explained
from reshard.partitioner.report.deferred import Deferred
from reshard.partitioner.report.entries import LiveValue, RecomputedOp, SearchSummary, as_data
from reshard.partitioner.report.explanation import Explanation
from reshard.partitioner.report.places import Location, Place
from reshard.partitioner.report.tables import (
    RankedTable,
    short,
    table_of_arguments,
    table_of_recomputed,
    table_of_values,
)
from reshard.pipelines.boundary import Boundary
from reshard.pipelines.execution import partition_of
from reshard.pipelines.plan import PipelinePlan
from reshard.pipelines.tasks import StageTask
from reshard.utils.units import counted, format_bytes, format_seconds

_ONCE = "once a step"
_KINDS = {"forward": "F", "backward": "B", "weights": "W", _ONCE: "#", "transfer": ">"}
_SHOWN_TRANSFERS = 12


@attrs.frozen
class StageReport:
    """One stage.

    Attributes:
        peak_bytes: The most that one of its devices holds.
        live: What that is, the largest first.
        held_beside: For each task, the most that the stage holds besides that task's own peak.
        busy_seconds: The modelled time of its tasks in a step.
        idle_share: The share of the step in which it runs none.
    """

    mesh: ProcessMesh
    peak_bytes: int
    live: tuple[LiveValue, ...] = attrs.field(repr=False)
    held_beside: Mapping[str, int] = attrs.field(repr=False)
    busy_seconds: float
    idle_share: float
    _tasks: Deferred[Mapping[str, Explanation]] = attrs.field(eq=False, repr=False)

    @property
    def tasks(self) -> Mapping[str, Explanation]:
        """The report of one run of each of its programs, by names such as "forward 0"."""
        return self._tasks.get()


@attrs.frozen
class SentValue:
    """A value that goes from one stage to another.

    Attributes:
        line: The source line that needs it.
        name: The path of the argument that it is, if it is one.
        repeats: How often it is sent in a step.
        is_direct: Whether the stages go on computing meanwhile.
    """

    line: str
    name: str
    source: int
    target: int
    spec: TensorSpec
    repeats: int
    is_direct: bool

    @property
    def received_bytes(self) -> int:
        return self.spec.block_bytes * self.repeats


@attrs.frozen(repr=False)
class PipelineExplanation:
    """What a pipeline does in one step. Times are modelled.

    Attributes:
        chunks: The number of parts that the model is in. With more than stages, they interleave.
        memory_bytes: The memory that a device has.
        choice: What is known of a pipeline that `auto_parallel` chose.
    """

    schedule: str
    microbatches: int
    chunks: int
    stages: tuple[StageReport, ...]
    transfers: tuple[SentValue, ...]
    arguments: tuple[tuple[str, TensorSpec], ...]
    seconds: float
    memory_bytes: int
    _timeline: Timeline = attrs.field(eq=False)
    choice: SearchSummary | None = None

    @property
    def peak_bytes(self) -> int:
        return max(stage.peak_bytes for stage in self.stages)

    @property
    def live(self) -> tuple[LiveValue, ...]:
        """What the fullest stage holds at its peak."""
        return max(self.stages, key=lambda stage: stage.peak_bytes).live

    @property
    def recomputed(self) -> tuple[RecomputedOp, ...]:
        """The ops of all stages that run again in the backward pass."""
        reports = (report for stage in self.stages for report in stage.tasks.values())
        return tuple(
            attrs.evolve(
                op, repeats=op.repeats * self.microbatches, seconds=op.seconds * self.microbatches
            )
            for report in reports
            for op in report.recomputed
        )

    @property
    def timeline(self) -> Timeline:
        """A lane for each stage, with its memory. It prints, and draws itself."""
        return attrs.evolve(self._timeline, limit=self.memory_bytes)

    def to_dict(self) -> dict[str, Any]:
        """Return all but the timeline as plain data, ready for JSON."""

        def fields(one: Any, names: str) -> dict[str, Any]:
            return {name: as_data(getattr(one, name)) for name in names.split()}

        stages = [
            fields(stage, "mesh peak_bytes busy_seconds idle_share live")
            | {"tasks": {name: report.to_dict() for name, report in stage.tasks.items()}}
            for stage in self.stages
        ]
        sent = "line name source target spec repeats is_direct received_bytes"
        return fields(
            self, "schedule microbatches chunks seconds peak_bytes memory_bytes choice"
        ) | {
            "stages": stages,
            "transfers": [fields(one, sent) for one in self.transfers],
            "arguments": [{"name": name, "spec": as_data(spec)} for name, spec in self.arguments],
        }

    def __repr__(self) -> str:
        return "\n".join(
            [*(line for one in self._tables() for line in one.lines()), str(self.timeline)]
        )

    def _repr_html_(self) -> str:
        pictures = [*(table.picture() for table in self._tables()), timeline_picture(self.timeline)]
        return f"<div>{''.join(map(to_html, pictures))}</div>"

    def _tables(self) -> Iterator[RankedTable]:
        memory, peak = format_bytes(self.memory_bytes), format_bytes(self.peak_bytes)
        parts = counted(self.microbatches, "microbatch", "microbatches")
        if self.choice:
            mesh = describe_mesh(self.choice.mesh)
            ending = " The time limit ended the search." * self.choice.is_out_of_time
            title = f"Layouts on the mesh {mesh}, within {memory} per device."
            yield table_of_arguments(self.arguments)._replace(title=title + ending)
        title = (
            f"{counted(len(self.stages), 'stage')} and {parts}, "
            f"scheduled as {self.schedule}. A step takes about {format_seconds(self.seconds)}."
        )
        rows = [
            (
                (
                    str(n),
                    describe_mesh(s.mesh),
                    format_seconds(s.busy_seconds),
                    f"{s.idle_share:.0%}",
                    format_bytes(s.peak_bytes),
                ),
                s.peak_bytes,
            )
            for n, s in enumerate(self.stages)
        ]
        yield RankedTable(
            title, ("stage", "mesh", "busy", "idle", "peak"), rows, ["Times are modelled."]
        )
        yield self._table_of_transfers()
        if recomputed := self.recomputed:
            yield table_of_recomputed(recomputed)
        excess = f", which exceeds the machine's {memory}" * (self.peak_bytes > self.memory_bytes)
        title = f"Peak memory is {peak} per device{excess}. The most is held by:"
        yield table_of_values(self.live)._replace(title=title)

    def _table_of_transfers(self) -> RankedTable:
        groups: dict[tuple[str, ...], list[SentValue]] = collections.defaultdict(list)
        for one in self.transfers:
            tensor = f"{one.spec.dtype}{list(one.spec.shape)} {one.name}".strip()
            groups[short(one.line), tensor, str(one.spec.dist_attr), str(one.repeats)].append(one)
        rows = []
        for key, group in groups.items():
            ways = [*dict.fromkeys(f"{one.source}>{one.target}" for one in group)]
            listed = " ".join(ways if len(ways) <= 3 else [*ways[:2], "...", ways[-1]])
            rows.append(
                ((*key, listed, format_bytes(group[0].received_bytes)), group[0].received_bytes)
            )
        rows.sort(key=lambda row: -row[1])
        stopping = sum(not one.is_direct for one in self.transfers)
        notes = [f"Both stages stop computing for {stopping} of these."] * bool(stopping)
        title = f"{counted(len(self.transfers), 'value')} sent between stages"
        header = ("line", "tensor", "layout", "times", "stages", "received")
        return RankedTable(title, header, rows[:_SHOWN_TRANSFERS], notes)


def explained_pipeline(plan: PipelinePlan, boundary: Boundary, names: Names) -> PipelineExplanation:
    count, paths = plan.division.microbatches, names.argument_paths
    seconds = boundary.arrivals.seconds + plan.seconds + boundary.departures.seconds
    named = {
        held.value: paths[number]
        for stage in plan.laid
        for number, held in stage.tasks.arguments.items()
        if number < len(paths)
    }
    transfers = (
        SentValue(
            m.near.source,
            named.get(m.value, ""),
            m.source,
            m.target,
            held.spec,
            count if m.is_in_loop else 1,
            one.is_direct,
        )
        for one in plan.transfers
        for m, held in zip(one.messages, one.writes, strict=True)
    )
    return PipelineExplanation(
        plan.schedule,
        count,
        plan.division.chunks,
        tuple(stage_report(plan, number, named, seconds) for number in range(len(plan.laid))),
        (*transfers,),
        tuple((path, spec) for path, spec in zip(paths, boundary.arguments, strict=False) if spec),
        seconds,
        plan.options.machine.memory_bytes,
        _timeline(plan),
    )


def stage_report(
    plan: PipelinePlan, stage: int, named: Mapping[Value, str], seconds: float
) -> StageReport:
    tasks, mesh, peak = plan.laid[stage].tasks.tasks, plan.stages.meshes[stage], plan.peaks[stage]
    makers = {v: c.op for task in tasks.values() for c in task.plain.computes for v in c.op.outputs}

    def report(task: StageTask) -> Explanation:
        paths = [named.get(value, "") for value, _ in task.plain.inputs]
        return explained(partition_of(task, mesh), Names(argument_paths=[*paths]))

    def live(buffer: Buffer) -> LiveValue:
        op = buffer.op or (buffer.value and makers.get(buffer.value))
        location = Deferred(Place(op).location if op else Location)
        return LiveValue(
            location, named.get(buffer.value, "") if buffer.value else "", buffer.spec, buffer.size
        )

    beside: dict[str, int] = {}
    for (_, event), level in zip(plan.events[stage], plan.memory(stage)[1], strict=True):
        if task := event.task:
            beside[str(task.key)] = max(beside.get(str(task.key), 0), level - task.peak.size)
    busy = sum(run.task.seconds for run in plan.runs[stage] if run.task)
    held = sorted((buffer for buffer in peak.held if buffer.size), key=lambda buffer: -buffer.size)
    reports = Deferred[Mapping[str, Explanation]](
        lambda: {str(key): report(task) for key, task in tasks.items()}
    )
    return StageReport(
        mesh,
        peak.size,
        tuple(map(live, held)),
        beside,
        busy,
        1 - busy / seconds if seconds else 0,
        reports,
    )


def _timeline(plan: PipelinePlan) -> Timeline:
    lanes, curves = [], []
    for stage, events in enumerate(plan.events):
        spans, points = [], []
        for ((work, start, end), _), level in zip(events, plan.memory(stage)[1], strict=True):
            what, label = work.what, "" if work.microbatch is None else str(work.microbatch)
            if isinstance(what, StageTask):
                spans.append(
                    Span(start, end, what.key.kind.value if what.key.is_in_loop else _ONCE, label)
                )
                points.append((start, level))
            elif not what.is_direct:
                spans.append(Span(start, end, "transfer"))
        lanes.append(Lane(f"stage {stage}", spans))
        curves.append(Curve(f"memory {stage}", points))
    return Timeline(
        "The modelled schedule, with the number of each microbatch", lanes, _KINDS, curves
    )
