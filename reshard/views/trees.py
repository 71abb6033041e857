"""The plan of a tree or a transfer as tables, under the names that its caller knows."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.drawing.plans import ranking
from reshard.drawing.tables import Table
from reshard.layout.mesh import ProcessMesh, describe_mesh
from reshard.planner.axis_names import axes_in_words, renamed
from reshard.planner.tree_plan import Bucket, TransferPlan, TreePlan
from reshard.utils.units import counted, format_bytes, format_table

_MOST_ROWS = 12


def tree_title(plan: TreePlan) -> str:
    tensors = {_name(plan, key) for key in plan.tensors}
    counts = (tensors, "tensor"), (plan.buckets, "bucket"), (plan.waves, "wave")
    return ", ".join(counted(len(things), noun) for things, noun in counts)


def costliest_tensors(tree: TreePlan, count: int) -> Table:
    """A tensor that takes several moves has a row for each."""
    rows = []
    for key, plan in tree.tensors.items():
        name, old, new = _name(tree, key), plan.source, plan.target
        if key != name:
            name += f" (move {key.rpartition('#')[2]})"
        move = f"{old.dist_attr} -> {new.dist_attr}"
        if (end := renamed(new.process_mesh, _final_mesh(tree, key))) != old.process_mesh:
            move += f" on {describe_mesh(end)}"
        cells = name, f"{old.dtype}{list(old.shape)}", move
        rows.append(((*cells, format_bytes(plan.lower_bound_bytes)), plan.received_bytes))
    return ranking(("tensor", "type", "move", "lower bound"), rows, count)


def costliest_buckets(plan: TreePlan, count: int) -> Table:
    rows = [
        ((_members(plan, [b]), b.collective, _axes(plan, b), b.dtype), b.received_bytes)
        for b in plan.buckets
    ]
    return ranking(("bucket", "collective", "axes", "dtype"), rows, count)


def buckets_text(plan: TreePlan) -> str:
    """Equal buckets, such as those of a model's layers, share a row."""
    alike: dict[tuple[object, ...], list[Bucket]] = {}
    for b in plan.buckets:
        alike.setdefault((b.collective, b.mesh_axes, b.dtype, b.received_bytes), []).append(b)
    groups = sorted(alike.values(), key=lambda group: -group[0].received_bytes * len(group))
    rows = []
    for group in groups[:_MOST_ROWS]:
        b = group[0]
        size = f"{len(group)} x " * (len(group) > 1) + format_bytes(b.received_bytes)
        rows.append((b.collective, _axes(plan, b), b.dtype, size, _members(plan, group)))
    header = ("collective", "axes", "dtype", "received", "tensors")
    body = format_table([header, *rows]) if rows else "  nothing moves"
    if rest := [bucket for group in groups[_MOST_ROWS:] for bucket in group]:
        size = format_bytes(sum(bucket.received_bytes for bucket in rest))
        body += f"\n  ... and {counted(len(rest), 'smaller bucket')}, {size}"
    return body


def _name(plan: TreePlan, key: str) -> str:
    return plan.asked[key][0] if isinstance(plan, TransferPlan) else key


def _final_mesh(plan: TreePlan, key: str) -> ProcessMesh:
    """Return the mesh that a tensor ends on, which in a transfer may be several moves away."""
    spec = plan.asked[key][1] if isinstance(plan, TransferPlan) else plan.tensors[key].target
    return spec.process_mesh


def _members(plan: TreePlan, buckets: Sequence[Bucket]) -> str:
    first, *others = dict.fromkeys(_name(plan, key) for b in buckets for key in b.tensors)
    return f"{first} and {len(others):,} more" if others else first


def _axes(plan: TreePlan, bucket: Bucket) -> str:
    key, wanted = bucket.tensors[0], (bucket.collective, bucket.mesh_axes)
    edge = next(
        e for e in plan.tensors[key].route.edges if (e.collective_name, e.mesh_axes) == wanted
    )
    return axes_in_words(edge, _final_mesh(plan, key))
