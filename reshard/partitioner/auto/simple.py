"""A simple plan to start from: every large argument is cut over all devices, as in FSDP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reshard.ir.graph import Op, Value
from reshard.layout.changes import without_trivial_axes
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.placements import Placement, Replicated, Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.auto.decisions import Decisions
from reshard.partitioner.chooser import Chooser
from reshard.partitioner.pins import with_pins
from reshard.partitioner.problem.nodes import flattened
from reshard.partitioner.schedule.regather import Retention
from reshard.rules.strategies import whole

_SMALL = 1 << 12
"""A vector of floats with no more than this share of the largest argument stays whole."""


def fully_cut(chooser: Chooser, is_plain: bool) -> list[TensorSpec]:
    """Return a layout for each argument. Each mesh axis cuts the first dim that it divides.

    Args:
        is_plain: Whether a dim must stay whole, rather than be cut unevenly.
    """
    graph, mesh = chooser.graph, chooser.mesh
    scans = (op for op in graph.all_ops() if op.name == "scan")
    stacks = {stack.shape for op in scans for stack in op.inputs[op.carried :]}
    stacks.update(value.shape for value in chooser.stacks)
    largest = max((value.size for value in graph.inputs), default=0)

    def layout(value: Value) -> TensorDistAttr:
        lengths = dict([*enumerate(value.shape)][value.shape in stacks :])
        is_small = value.is_inexact and len(lengths) < 2 and value.size * _SMALL <= largest
        placements: list[Placement] = []
        for count in mesh.shape:
            even = [dim for dim, length in lengths.items() if length and length % count == 0]
            long = [dim for dim in sorted(lengths, key=lengths.__getitem__) if lengths[dim] > count]
            dims = even or ([] if is_plain else long[::-1])
            if count == 1 or is_small or value.is_opaque or not dims:
                placements.append(Replicated())
            else:
                placements.append(Shard(dims[0]))
                lengths[dims[0]] = -(-lengths[dims[0]] // count)
        return TensorDistAttr(mesh, placements)

    return [with_layout(whole(value, mesh), layout(value)) for value in graph.inputs]


def quick_decisions(
    chooser: Chooser, arguments: Sequence[TensorSpec | None], returned: Mapping[Value, Value]
) -> list[Decisions]:
    """Return what the quick solver chooses for a graph, if its arguments lie so.

    Args:
        returned: For each result that lies as an argument does, that argument.
    """
    graph, options = chooser.graph, chooser.cost_model.options
    targets = dict(zip(graph.inputs, arguments, strict=True))

    def pinned_anew(pin: Op) -> TensorDistAttr:
        spec = targets[returned[pin.outputs[0]]] if pin.outputs[0] in returned else None
        return spec.dist_attr if spec else pin.params["target"]

    entries = [spec and without_trivial_axes(spec) for spec in arguments]
    quick = Chooser(with_pins(graph, pinned_anew), chooser.mesh, options, entries, chooser.ends)
    pairs = [*zip(*(flattened(one.nodes.items) for one in (chooser, quick)), strict=True)]
    found = filter(None, [quick.solution.if_hidden, quick.solution.chosen])
    return [
        Decisions({node: chosen[other] for node, other in pairs}, Retention.BY_LAYER)
        for chosen in found
    ]
