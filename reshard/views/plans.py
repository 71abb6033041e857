"""Plans as text, and as the plain data that their pictures are drawn from."""

from __future__ import annotations

import numpy as np

from reshard.collectives.traffic import Declared, InGroups, Pattern, Sends, Traffic
from reshard.drawing import model
from reshard.drawing.page import Picture
from reshard.drawing.plans import memory_words, move_picture, tree_picture
from reshard.drawing.terminal import ranking_text
from reshard.drawing.traffic import traffic_text
from reshard.functions.edges import Edge
from reshard.functions.step import links_in
from reshard.hardware.machine import PRESETS, Machine, wants_fewest_bytes
from reshard.layout.mesh import describe_axes
from reshard.layout.spec import with_layout
from reshard.planner.axis_names import BETWEEN_MESHES, axes_in_words, renamed
from reshard.planner.plan import Plan, PlannedStep, TensorPlan
from reshard.planner.tree_plan import TreePlan
from reshard.utils.units import counted, format_bytes, format_ratio, format_seconds, format_table
from reshard.views.layouts import drawn_mesh, drawn_spec
from reshard.views.trees import buckets_text, costliest_buckets, costliest_tensors, tree_title


def plan_text(plan: Plan) -> str:
    lines = []
    if isinstance(plan, TensorPlan):
        lines = [str(plan.route), _steps_table(plan), *traffic_text(_drawn_steps(plan))]
    elif isinstance(plan, TreePlan):
        lines = [tree_title(plan), buckets_text(plan), *ranking_text(costliest_tensors(plan, 5))]
    return "\n".join([*lines, _totals_text(plan)])


def plan_picture(plan: Plan) -> Picture:
    tensors = plan.tensors.values() if isinstance(plan, TreePlan) else [plan]
    machines = (one.route.options.machine for one in tensors if isinstance(one, TensorPlan))
    return _moves_picture(plan)._replace(notes=[*map(_machine_words, dict.fromkeys(machines))])


def _machine_words(machine: Machine) -> str:
    """Return whose figures a plan's route and time rest on."""
    links, name = machine.topology, machine.chip
    if name in PRESETS and machine != Machine.named(name):
        name += ", with changes"
    words = [f"{links.bandwidth / 1e9:g} GB/s and {format_seconds(links.latency)} a round"]
    if links.devices_per_host:
        words[0] += f" inside a host of {counted(links.devices_per_host, 'device')}"
        words.append(
            f"{links.host_bandwidth / 1e9:g} GB/s and {format_seconds(links.host_latency)} "
            "between hosts"
        )
    goal = " At that latency, the fewest bytes win." * wants_fewest_bytes(machine)
    return f"Planned for the machine {name}: {'; '.join(words)}.{goal}"


def _moves_picture(plan: Plan) -> Picture:
    totals = _drawn_totals(plan)
    if isinstance(plan, TensorPlan):
        layouts = [drawn_spec(plan.source), *(_drawn_after(e, plan) for e in plan.route.edges)]
        return move_picture(str(plan.route), layouts, _drawn_steps(plan), totals)
    if isinstance(plan, TreePlan):
        tables = [costliest_tensors(plan, 10), costliest_buckets(plan, 10)]
        return tree_picture(tree_title(plan), totals, tables)
    return tree_picture("Plan", totals, ())


def _drawn_totals(plan: Plan) -> model.Totals:
    likely = plan.scratch_bytes
    if isinstance(plan, TensorPlan):
        likely = plan.peak_bytes - plan.route.data_bytes
    traffic = plan.received_bytes, plan.lower_bound_bytes, plan.cross_host_bytes
    memory = likely, plan.scratch_bytes, plan.peak_bytes
    return model.Totals(*traffic, *memory, plan.seconds, plan.limit_seconds)


def _totals_text(plan: Plan) -> str:
    bound, time = format_bytes(plan.lower_bound_bytes), format_seconds(plan.seconds)
    if plan.lower_bound_bytes:
        bound += f" ({format_ratio(plan.received_bytes / plan.lower_bound_bytes)})"
    if plan.cross_host_bytes:
        bound += f", between hosts {format_bytes(plan.cross_host_bytes)} in all"
    if limit := plan.limit_seconds:
        ratio = format_ratio(plan.seconds / limit)
        time += f", limit of the links {format_seconds(limit)} ({ratio})"
    parts = " ".join(memory_words(_drawn_totals(plan)))
    return (
        f"  received {format_bytes(plan.received_bytes)} per device, lower bound {bound}\n"
        f"  peak memory {format_bytes(plan.peak_bytes)}: {parts}\n"
        f"  modelled time {time}"
    )


def _steps_table(plan: TensorPlan) -> str:
    rows, asked = [], plan.target.process_mesh
    for n, (step, edge) in enumerate(zip(plan.steps, plan.route.edges, strict=True), start=1):
        after, mesh = str(step.target), step.target.process_mesh
        if mesh not in (plan.source.process_mesh, asked):
            after += f" on {describe_axes(renamed(mesh, asked))}"
        axes, size = axes_in_words(edge, asked), format_bytes(step.received_bytes)
        rows.append((n, edge.name, step.collective, axes, after, step.rounds, size))
    header = ("", "function", "collective", "axes", "layout after", "rounds", "received")
    return format_table([header, *rows]) if rows else "  nothing to do"


def _drawn_after(edge: Edge, plan: TensorPlan) -> model.DrawnTensor:
    """Return the tensor as an edge leaves it. After the last edge, that is the caller's target."""
    if edge is plan.route.edges[-1]:
        return drawn_spec(plan.target)
    try:
        tensor = drawn_spec(with_layout(plan.source, edge.target.dist_attr))
    except ValueError:  # Sections and units on the way may fit only a chunk's length.
        tensor = drawn_spec(edge.target)
    grid = drawn_mesh(renamed(edge.target.process_mesh, plan.target.process_mesh))
    return tensor._replace(layout=tensor.layout._replace(grid=grid))


def _drawn_steps(plan: TensorPlan) -> list[model.DrawnStep]:
    def drawn(step: PlannedStep, edge: Edge) -> model.DrawnStep:
        axes = axes_in_words(edge, plan.target.process_mesh)
        where = axes if axes in ("", BETWEEN_MESHES) else f"on {axes}"
        figures = edge.name, f"{step.collective} {where}", step.rounds, step.received_bytes
        old, new = (np.sort(end.process_mesh.process_ids) for end in (step.source, step.target))
        traffic = _drawn_traffic(edge, plan.chunks)
        if isinstance(traffic, model.PairTraffic):  # Receivers that pass data on are senders too.
            old = np.union1d(old, traffic.senders)
        return model.DrawnStep(*figures, old, new, traffic)

    return list(map(drawn, plan.steps, plan.route.edges))


def _drawn_traffic(edge: Edge, chunks: int) -> model.GroupTraffic | model.PairTraffic | None:
    """Return who sends to whom. A collective that the backend routes is spread evenly."""
    if not edge.traffic or isinstance(edge.traffic[0], Declared):
        return None
    ids, first = links_in(edge.move).mesh.mesh.ravel(), edge.traffic[0]
    if isinstance(first, InGroups) and all(
        isinstance(one, InGroups) and one.pattern is not Pattern.SHIFT and one.group == first.group
        for one in edge.traffic
    ):
        return model.GroupTraffic(ids[first.group.members], edge.cost.received * chunks)
    columns = zip(*(_as_sends(traffic)[:3] for traffic in edge.traffic), strict=True)
    senders, receivers, sizes = map(np.concatenate, columns)
    sent = sizes > 0
    return model.PairTraffic(ids[senders[sent]], ids[receivers[sent]], sizes[sent] * chunks)


def _as_sends(traffic: Traffic) -> Sends:
    if isinstance(traffic, Sends):
        return traffic
    assert isinstance(traffic, InGroups)
    members, is_shift = traffic.group.members, traffic.pattern is Pattern.SHIFT
    distances = [traffic.distance] if is_shift else range(1, traffic.group.size)
    senders = np.concatenate([np.roll(members, d, axis=1).ravel() for d in distances])
    share, left_over = divmod(traffic.received, len(distances))
    sizes = np.repeat(share + (np.arange(len(distances)) < left_over), members.size)
    return Sends(senders, np.tile(members.ravel(), len(distances)), sizes, 1)
