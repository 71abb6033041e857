"""`Plan`: the steps of a move with their costs, as data that can be read before it runs."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from reshard.drawing import model
from reshard.drawing.page import Picture, to_html
from reshard.drawing.plans import move_picture, tree_picture
from reshard.drawing.terminal import traffic_text
from reshard.functions.base import ReshardFunction
from reshard.functions.staged import Move, StagedFunction, as_stock
from reshard.layout.bound import lower_bound
from reshard.layout.chunks import Chunking
from reshard.layout.cuts import Ints
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import describe_mesh, union_mesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options
from reshard.planner.peak import likely_scratch
from reshard.planner.search import Edge, scratch_of
from reshard.planner.windows import window_scratch
from reshard.units import format_bytes, format_seconds, format_table


@attrs.frozen(eq=False, repr=False)
class Step:
    """One function's part in a plan. Figures are for the busiest device, over all chunks."""

    _edge: Edge
    _options: Options
    _repeats: int

    @property
    def function(self) -> ReshardFunction:
        return self._edge.function

    @property
    def source(self) -> TensorDistAttr:
        return self._edge.source.dist_attr

    @property
    def target(self) -> TensorDistAttr:
        return self._edge.target.dist_attr

    @property
    def collective(self) -> str:
        """Its name; "local" if nothing moves, and "custom" for a user's function."""
        return self._description[0]

    @property
    def mesh_axes(self) -> tuple[str, ...]:
        return self._description[1]

    @property
    def rounds(self) -> int:
        return self._edge.cost.rounds * self._repeats

    @property
    def received_bytes(self) -> int:
        return self._edge.cost.received_bytes * self._repeats

    @property
    def seconds(self) -> float:
        return self._edge.cost.seconds(self._options.topology) * self._repeats

    def __repr__(self) -> str:
        return f"Step({type(self.function).__name__}, {self.source} -> {self.target})"

    @property
    def _name(self) -> str:
        return type(self.function).__name__

    @property
    def _move(self) -> Move:
        return Move(self._edge.source, self._edge.target, self._options)

    @property
    def _stock(self) -> StagedFunction | None:
        """The function, if its stages can be looked into."""
        return as_stock(self.function)

    @property
    def _processes(self) -> Ints:
        return union_mesh(self.source.process_mesh, self.target.process_mesh).mesh.ravel()

    @functools.cached_property
    def _description(self) -> tuple[str, tuple[str, ...]]:
        if self._stock:
            return self._stock._describe(self._move)
        mesh = self.source.process_mesh
        axes = zip(mesh.dim_names, self.source.placements, self.target.placements, strict=False)
        return "custom", tuple(name for name, old, new in axes if old != new)

    @functools.cached_property
    def _inbox(self) -> tuple[Ints, int]:
        """The bytes for each of `_processes`, and all bytes between hosts."""
        received = self._edge.cost.received_bytes
        inbox, far = np.full(len(self._processes), received), 0
        if self._stock:
            inbox, far = self._stock._inbox(self._move, received)
        return inbox * self._repeats, far * self._repeats

    @property
    def _drawn(self) -> model.Step:
        stock, received = self._stock, self._edge.cost.received_bytes
        traffic = stock._traffic(self._move, received) if stock else None
        figures = self._name, self.collective, self.mesh_axes, self.rounds, self.received_bytes
        old, new = (np.sort(end.process_mesh.process_ids) for end in (self.source, self.target))
        return model.Step(*figures, old, new, traffic and traffic.times(self._repeats))


@attrs.frozen(eq=False, repr=False)
class Plan:
    """What a move will do. Bytes and seconds are those of the busiest device.

    Attributes:
        steps: The steps, in order.
        received_bytes: The most that any device receives, padding included.
        lower_bound_bytes: What some device must receive under any plan.
        cross_host_bytes: What all devices together receive from other hosts.
        scratch_bytes: The most memory that a device may need beyond the source and the target.
        peak_bytes: The memory that it is likely to need, with the source and the target.
        seconds: The time, as the topology models it.
    """

    steps: tuple[Step, ...]
    received_bytes: int
    lower_bound_bytes: int
    cross_host_bytes: int
    scratch_bytes: int
    peak_bytes: int
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain data, ready for JSON."""
        return {field.name: getattr(self, field.name) for field in attrs.fields(Plan)[1:]}

    def __repr__(self) -> str:
        return str(self)

    def _totals(self) -> str:
        bound = format_bytes(self.lower_bound_bytes)
        if self.lower_bound_bytes:
            bound += f" ({self.received_bytes / self.lower_bound_bytes:.2f}x)"
        peak = f"{format_bytes(self.peak_bytes)} (scratch up to {format_bytes(self.scratch_bytes)})"
        far = f", between hosts {format_bytes(self.cross_host_bytes)} in all"
        return (
            f"  received {format_bytes(self.received_bytes)} per device, lower bound {bound}"
            f"{far if self.cross_host_bytes else ''}\n"
            f"  peak memory {peak}, modelled time {format_seconds(self.seconds)}"
        )

    def __str__(self) -> str:
        return self._totals()

    def _repr_html_(self) -> str:
        return to_html(self._picture())

    def _picture(self) -> Picture:
        return tree_picture("Plan", self._drawn, ())

    @property
    def _drawn(self) -> model.Totals:
        traffic = self.received_bytes, self.lower_bound_bytes, self.cross_host_bytes
        likely = self.peak_bytes - self._data_bytes
        return model.Totals(*traffic, likely, self.peak_bytes, self.seconds)

    @property
    def _data_bytes(self) -> int:
        """What the source and the target take on a device."""
        return self.peak_bytes - self.scratch_bytes


@attrs.frozen(eq=False, repr=False)
class TensorPlan(Plan):
    """The plan for one tensor."""

    source: TensorSpec
    target: TensorSpec
    _options: Options
    _chunking: Chunking | None

    @property
    def chunks(self) -> int:
        """How many times the steps run, each time on a slice of the tensor."""
        return self._chunking.count if self._chunking else 1

    def to_dict(self) -> dict[str, Any]:
        steps = [
            {
                "function": step._name,
                "collective": step.collective,
                "mesh_axes": list(step.mesh_axes),
                "source": str(step.source),
                "target": str(step.target),
                "rounds": step.rounds,
                "received_bytes": step.received_bytes,
            }
            for step in self.steps
        ]
        return {
            "shape": list(self.source.shape),
            "dtype": self.source.dtype.name,
            "source": str(self.source.dist_attr),
            "target": str(self.target.dist_attr),
            "chunks": self.chunks,
            "steps": steps,
            **Plan.to_dict(self),
        }

    def _title(self) -> str:
        old, new = self.source, self.target
        start = f"{old.dist_attr}"
        if old.process_mesh != new.process_mesh:
            start += f" on {describe_mesh(old.process_mesh)}"
        chunks = f", in {self.chunks} chunks" if self._chunking else ""
        return (
            f"{old.dtype}{list(old.shape)}: {start} -> {new.dist_attr} "
            f"on {describe_mesh(new.process_mesh)}{chunks}"
        )

    def __str__(self) -> str:
        rows = [
            (n, s._name, s.collective, ",".join(s.mesh_axes), s.target, s.rounds)
            + (format_bytes(s.received_bytes),)
            for n, s in enumerate(self.steps, start=1)
        ]
        header = ("", "function", "collective", "axes", "layout after", "rounds", "received")
        body = format_table([header, *rows]) if rows else "  nothing to do"
        traffic = traffic_text([step._drawn for step in self.steps])
        return "\n".join([self._title(), body, *traffic, self._totals()])

    def _picture(self) -> Picture:
        from reshard.views.layouts import drawn_spec

        layouts, steps = [drawn_spec(self.source)], [step._drawn for step in self.steps]
        for step in self.steps:
            try:
                layouts.append(drawn_spec(with_layout(self.source, step.target)))
            except ValueError:  # Sections and units on the way may fit only a chunk's length.
                layouts.append(drawn_spec(step._edge.target))
        return move_picture(self._title(), layouts, steps, self._drawn)

    @property
    def _data_bytes(self) -> int:
        return self.source.block_bytes + self.target.block_bytes * bool(self.steps)

    @property
    def _score(self) -> tuple[float, ...]:
        scores = [step._edge.cost.score(self._options.topology) for step in self.steps]
        return tuple(sum(column) * self.chunks for column in zip(*scores, strict=True))


def plan_of(
    source: TensorSpec, target: TensorSpec, edges: Sequence[Edge], options: Options
) -> TensorPlan:
    """Return the plan that takes `edges`, which move either the tensor or one chunk of it."""
    first = edges[0].source if edges else None
    chunking = first.geometry.chunking if first else None
    steps = tuple(Step(edge, options, chunking.count if chunking else 1) for edge in edges)
    needs = [scratch_of(edge, edge is edges[0], edge is edges[-1]) for edge in edges]
    scratch = max(needs, default=0) + (window_scratch(chunking) if chunking else 0)
    in_one_pass = not chunking and source.process_mesh == target.process_mesh
    likely = likely_scratch(edges) if in_one_pass else scratch
    return TensorPlan(
        steps=steps,
        received_bytes=busiest_inbox(steps),
        lower_bound_bytes=lower_bound(source, target).busiest,
        cross_host_bytes=sum(step._inbox[1] for step in steps),
        scratch_bytes=scratch,
        peak_bytes=source.block_bytes + target.block_bytes * bool(steps) + likely,
        seconds=sum(step.seconds for step in steps),
        source=source,
        target=target,
        options=options,
        chunking=chunking,
    )


def busiest_inbox(steps: Sequence[Step]) -> int:
    """Return the largest total that any one process receives over `steps`."""
    totals: dict[int, int] = collections.defaultdict(int)
    for step, count in collections.Counter(steps).items():
        for process, size in zip(step._processes.tolist(), step._inbox[0].tolist(), strict=True):
            totals[process] += size * count
    return max(totals.values(), default=0)
