"""Where a publisher splits its transform: which values go into the snapshot, and how they lie.

A `Transfer` splits each expression for the layouts of its one server. A snapshot serves any number
of servers, so this split looks only at the trainer: it keeps the values that take the fewest bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

from reshard.hardware.options import Options
from reshard.layout.changes import with_placement
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.transfer.expressions import Expression, picked_dims, template_of
from reshard.transfer.job_plan import Input
from reshard.transfer.jobs import NamedSpec, read_of
from reshard.transfer.remote.recipe import REARRANGING, VALUE, Line, as_line, can_be_a_line
from reshard.transfer.sides import Splitter
from reshard.utils.recursion import Recursion, without_stack

_SMALL_BYTES = 1 << 20
"""A replicated block of up to this size is not worth sharing out among its replicas."""


class SnapshotSplit:
    """Splits the expressions of all results.

    Args:
        mesh: Where a value is made that reads no source.

    Attributes:
        values: What the trainer makes, each with the number of the first result that needs it.
        recipe: How a server makes the results from those.
        results: The line of the recipe that is each result.
    """

    def __init__(
        self,
        roots: Sequence[Expression],
        sources: Sequence[NamedSpec],
        mesh: ProcessMesh,
        options: Options,
    ) -> None:
        self._sources, self._mesh, self._options = sources, mesh, options
        self._made: dict[object, tuple[TensorSpec, bool]] = {}
        self._lines: dict[Expression, int] = {}
        self.values: dict[Expression, int] = {}
        self.recipe: list[Line] = []
        # An operand has a lower number than its op, so an embedding comes before a tied head.
        for result in sorted(range(len(roots)), key=lambda n: roots[n].number):
            without_stack(self._add(roots[result], result, {}))
        self.results = [self._lines[root] for root in roots]

    def spec_of(self, value: Expression) -> TensorSpec:
        """Return how a value lies in the snapshot: as it is made, but reduced."""
        return self._making(value)[0]

    def _add(self, node: Expression, result: int, least: dict[Expression, int]) -> Recursion[int]:
        if node not in self._lines:
            if self._is_left_to_the_server(node, least):
                operands = []
                for operand in node.operands:
                    operands.append((yield self._add(operand, result, least)))
                line = as_line(node, operands)
            else:
                line, self.values[node] = Line(VALUE, (), [len(self.values)]), result
            self._lines[node] = len(self.recipe)
            self.recipe.append(line)
        return self._lines[node]

    def _is_left_to_the_server(self, node: Expression, least: dict[Expression, int]) -> bool:
        if not can_be_a_line(node):
            return False
        if node.op is None:
            return True
        saved = _bytes(node) - without_stack(self._operand_bytes(node, least))
        # With nothing to save, the trainer does it, unless it would have to communicate.
        return saved > 0 or (saved == 0 and node.op.name in REARRANGING and self._making(node)[1])

    def _operand_bytes(self, node: Expression, least: dict[Expression, int]) -> Recursion[int]:
        """Return the fewest bytes that the snapshot must gain for a server to have the operands."""
        operands = [one for one in dict.fromkeys(node.operands) if one not in self._lines]
        for operand in operands:
            if operand not in least:
                size = _bytes(operand)
                if can_be_a_line(operand):
                    size = min(size, (yield self._operand_bytes(operand, least)))
                least[operand] = size
        return sum(least[operand] for operand in operands)

    def _making(self, node: Expression) -> tuple[TensorSpec, bool]:
        """Return a value's spec in the snapshot, and whether its ops communicate."""
        template = template_of(node, {})
        parts = [read_of(one, self._sources).part for one in template.inputs]
        if (key := (template.key, *parts)) not in self._made:
            pairs = zip(parts, template.inputs, strict=True)
            inputs = [Input(part, picked_dims(one.picks)).spec for part, one in pairs]
            mesh = inputs[0].process_mesh if inputs else self._mesh
            whole = TensorSpec(node.value.shape, node.value.dtype, replicated(mesh))
            splitter = Splitter(template.graph(), inputs, whole, self._options)
            (value,) = splitter.graph.outputs
            spec = _shared_out(splitter.producer_layouts.get(value, whole))
            self._made[key] = spec, splitter.received_bytes[value] > 0
        return self._made[key]


def _bytes(node: Expression) -> int:
    return node.value.size * node.value.dtype.itemsize


def _shared_out(spec: TensorSpec) -> TensorSpec:
    """Reduce a Partial, and give each replica its own part, so that all hosts help to send."""
    spec = with_layout(spec, with_placement(spec.dist_attr, spec.geometry.partial_axes))
    uncut = [dim for dim, axes in enumerate(spec.geometry.dim_axes) if not axes]
    if spec.block_bytes <= _SMALL_BYTES or not uncut:
        return spec
    cut = Shard(max(uncut, key=spec.shape.__getitem__))
    placements = [cut if p.is_replicated() else p for p in spec.placements]
    return with_layout(spec, TensorDistAttr(spec.process_mesh, placements))
