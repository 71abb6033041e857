"""Plans as text, and as the plain data that their pictures are drawn from."""

from __future__ import annotations

import attrs
import numpy as np

from reshard.collectives.traffic import InGroups, Pattern, Sends, Traffic
from reshard.drawing import model
from reshard.drawing.page import Picture
from reshard.drawing.plans import Ranking, move_picture, ranking, tree_picture
from reshard.drawing.terminal import ranking_text, traffic_text
from reshard.functions.edges import Edge, is_opaque
from reshard.functions.step import links_in
from reshard.layout.mesh import describe_mesh
from reshard.layout.spec import with_layout
from reshard.planner.plan import Plan, PlannedStep, TensorPlan
from reshard.planner.tree_plan import Bucket, TreePlan
from reshard.units import counted, format_bytes, format_seconds, format_table
from reshard.views.layouts import drawn_spec

_MOST_ROWS = 12


def plan_text(plan: Plan) -> str:
    lines = []
    if isinstance(plan, TensorPlan):
        lines = [str(plan.route), _steps_table(plan), *traffic_text(_drawn_steps(plan))]
    elif isinstance(plan, TreePlan):
        lines = [_title(plan), _buckets_table(plan), *ranking_text(_costliest(plan, 5))]
    return "\n".join([*lines, _totals(plan)])


def plan_picture(plan: Plan) -> Picture:
    scratch = plan.scratch_bytes
    if isinstance(plan, TensorPlan):
        scratch = plan.peak_bytes - plan.route.data_bytes
    traffic = plan.received_bytes, plan.lower_bound_bytes, plan.cross_host_bytes
    totals = model.Totals(*traffic, scratch, plan.peak_bytes, plan.seconds, plan.limit_seconds)
    if isinstance(plan, TensorPlan):
        layouts = [drawn_spec(plan.source)]
        for edge in plan.route.edges:
            try:
                layouts.append(drawn_spec(with_layout(plan.source, edge.target.dist_attr)))
            except ValueError:  # Sections and units on the way may fit only a chunk's length.
                layouts.append(drawn_spec(edge.target))
        return move_picture(str(plan.route), layouts, _drawn_steps(plan), totals)
    if isinstance(plan, TreePlan):
        rows = [
            ((_members(b), b.collective, ",".join(b.mesh_axes), b.dtype), b.received_bytes)
            for b in plan.buckets
        ]
        buckets = ranking(("bucket", "collective", "axes", "dtype"), rows, 10)
        return tree_picture(_title(plan), totals, [_costliest(plan, 10), buckets])
    return tree_picture("Plan", totals, ())


def _totals(plan: Plan) -> str:
    bound, time = format_bytes(plan.lower_bound_bytes), format_seconds(plan.seconds)
    if plan.lower_bound_bytes:
        bound += f" ({plan.received_bytes / plan.lower_bound_bytes:.2f}x)"
    if plan.cross_host_bytes:
        bound += f", between hosts {format_bytes(plan.cross_host_bytes)} in all"
    if limit := plan.limit_seconds:
        time += f", limit of the links {format_seconds(limit)} ({plan.seconds / limit:.2f}x)"
    peak = f"{format_bytes(plan.peak_bytes)} (scratch up to {format_bytes(plan.scratch_bytes)})"
    return (
        f"  received {format_bytes(plan.received_bytes)} per device, lower bound {bound}\n"
        f"  peak memory {peak}\n"
        f"  modelled time {time}"
    )


def _steps_table(plan: TensorPlan) -> str:
    rows = [
        (n, type(s.function).__name__, s.collective, ",".join(s.mesh_axes), s.target, s.rounds)
        + (format_bytes(s.received_bytes),)
        for n, s in enumerate(plan.steps, start=1)
    ]
    header = ("", "function", "collective", "axes", "layout after", "rounds", "received")
    return format_table([header, *rows]) if rows else "  nothing to do"


def _drawn_steps(plan: TensorPlan) -> list[model.Step]:
    def drawn(step: PlannedStep, edge: Edge) -> model.Step:
        figures = edge.name, step.collective, step.mesh_axes, step.rounds, step.received_bytes
        old, new = (np.sort(end.process_mesh.process_ids) for end in (step.source, step.target))
        traffic = _drawn_traffic(edge)
        if isinstance(traffic, model.Pairs):  # Receivers that pass data on are senders too.
            old = np.union1d(old, traffic.senders)
        return model.Step(*figures, old, new, traffic and traffic.times(plan.chunks))

    return list(map(drawn, plan.steps, plan.route.edges))


def _drawn_traffic(edge: Edge) -> model.Groups | model.Pairs | None:
    """Return who sends to whom. A collective that the backend routes is spread evenly."""
    if is_opaque(edge.function) or not edge.traffic:
        return None
    ids, first = links_in(edge.move).mesh.mesh.ravel(), edge.traffic[0]
    if isinstance(first, InGroups) and all(
        isinstance(one, InGroups) and one.pattern is not Pattern.SHIFT and one.group == first.group
        for one in edge.traffic
    ):
        share = round(edge.cost.received / (first.group.size - 1))
        return model.Groups(ids[first.group.members], share)
    columns = zip(*(_as_sends(traffic)[:3] for traffic in edge.traffic), strict=True)
    senders, receivers, sizes = map(np.concatenate, columns)
    return model.Pairs(ids[senders], ids[receivers], sizes)


def _as_sends(traffic: Traffic) -> Sends:
    if isinstance(traffic, Sends):
        return traffic
    members, is_shift = traffic.group.members, traffic.pattern is Pattern.SHIFT
    distances = [traffic.distance] if is_shift else range(1, traffic.group.size)
    senders = np.concatenate([np.roll(members, d, axis=1).ravel() for d in distances])
    sizes = np.full(len(senders), round(traffic.received / len(distances)))
    return Sends(senders, np.tile(members.ravel(), len(distances)), sizes, 1)


def _title(plan: TreePlan) -> str:
    counts = (plan.tensors, "tensor"), (plan.buckets, "bucket"), (plan.waves, "wave")
    return ", ".join(counted(len(things), noun) for things, noun in counts)


def _members(bucket: Bucket) -> str:
    first, *others = bucket.tensors
    return f"{first} and {len(others)} more" if others else first


def _buckets_table(plan: TreePlan) -> str:
    """Equal buckets, such as those of a model's layers, share a row."""
    alike: dict[tuple[object, ...], list[Bucket]] = {}
    for b in plan.buckets:
        alike.setdefault((b.collective, b.mesh_axes, b.dtype, b.received_bytes), []).append(b)
    groups = sorted(alike.values(), key=lambda group: -group[0].received_bytes * len(group))
    rows = []
    for group in groups[:_MOST_ROWS]:
        b = attrs.evolve(group[0], tensors=tuple(name for one in group for name in one.tensors))
        size = f"{len(group)} x " * (len(group) > 1) + format_bytes(b.received_bytes)
        rows.append((b.collective, ",".join(b.mesh_axes), b.dtype, size, _members(b)))
    header = ("collective", "axes", "dtype", "received", "tensors")
    body = format_table([header, *rows]) if rows else "  nothing moves"
    if rest := [bucket for group in groups[_MOST_ROWS:] for bucket in group]:
        size = format_bytes(sum(bucket.received_bytes for bucket in rest))
        body += f"\n  ... and {len(rest)} smaller buckets, {size}"
    return body


def _costliest(tree: TreePlan, count: int) -> Ranking:
    rows = []
    for name, plan in tree.tensors.items():
        old, new = plan.source, plan.target
        move = f"{old.dist_attr} -> {new.dist_attr}"
        if old.process_mesh != new.process_mesh:
            move += f" on {describe_mesh(new.process_mesh)}"
        cells = name, f"{old.dtype}{list(old.shape)}", move
        rows.append(((*cells, format_bytes(plan.lower_bound_bytes)), plan.received_bytes))
    return ranking(("tensor", "type", "move", "lower bound"), rows, count)
