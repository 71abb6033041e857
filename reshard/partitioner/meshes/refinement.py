"""Running on a mesh in which one axis is seen as two, where a reshape needs that.

Sixteen heads on 8 devices may be reshaped to 2 groups of 8, as with 2 KV heads. No layout on the
8 devices says who then holds what, but one on the same devices as 2x4 does.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import attrs
from jax.sharding import PartitionSpec

from reshard.ir.graph import Graph, Value
from reshard.layout.changes import with_axis_split, with_placement
from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.pins import pinned_spec, with_pins
from reshard.partitioner.problem.nodes import LayoutConstraint, Node
from reshard.rules.factors import Regrouped, chains_of, without
from reshard.rules.rule import GIVEN_RULE
from reshard.rules.strategies import laid, whole


class Refinement(NamedTuple):
    """An axis of a mesh as two, of which the second has `size` devices."""

    coarse: ProcessMesh
    axis: int
    size: int

    @property
    def mesh(self) -> ProcessMesh:
        return self.spec(whole(Value((), "int8"), self.coarse)).process_mesh

    def spec(self, spec: TensorSpec) -> TensorSpec:
        """Return the spec of the same blocks on the finer mesh, or raise if there is none."""
        placement, axis = spec.placements[self.axis], self.axis
        if placement.is_partial():
            found = self.spec(with_layout(spec, with_placement(spec.dist_attr, [axis])))
            return with_layout(found, with_placement(found.dist_attr, [axis, axis + 1], placement))
        if (split := with_axis_split(spec, axis, self.size, "major")) is None:
            raise ValueError(f"Two axes would cut {spec} otherwise than one does.")
        return split

    def coarse_spec(self, spec: TensorSpec) -> TensorSpec:
        """Undo `spec`. Where the two axes do not act as one, the result is replicated along it."""
        pair = self.axis, self.axis + 1
        with contextlib.suppress(ValueError):
            placements = [p for axis, p in enumerate(spec.placements) if axis != pair[1]]
            found = with_layout(spec, TensorDistAttr(self.coarse, placements))
            if self.spec(found) == spec:
                return found
        geometry, chains = spec.geometry, without(chains_of(spec), frozenset(pair))
        terms = tuple(axis for axis in geometry.partial_axes if axis not in pair)
        with contextlib.suppress(ValueError):
            return self.coarse_spec(laid(spec, chains, terms, geometry.reduce_type))
        return with_layout(spec, replicated(self.coarse))

    def end(
        self, end: TensorSpec | LayoutConstraint | None
    ) -> TensorSpec | LayoutConstraint | None:
        """Return what a result is held to on the finer mesh."""
        if isinstance(end, TensorSpec):
            return self.spec(end)
        return end and _RefinedConstraint(self, end)

    def partition_spec(self, spec: PartitionSpec) -> PartitionSpec:
        name, both = self.coarse.dim_names[self.axis], self.mesh.dim_names[self.axis :][:2]

        def renamed(part: str | tuple[str, ...] | None) -> tuple[str, ...]:
            names = (part,) if isinstance(part, str) else part or ()
            return tuple(new for old in names for new in (both if old == name else [old]))

        return PartitionSpec(*map(renamed, spec.partitions))

    def graph(self, graph: Graph) -> Graph:
        """Return the graph with its pins on the finer mesh."""
        return with_pins(graph, lambda pin: self.spec(pinned_spec(pin, self.coarse)).dist_attr)


@attrs.frozen
class _RefinedConstraint:
    refinement: Refinement
    constraint: LayoutConstraint

    def __call__(self, spec: TensorSpec) -> TensorSpec:
        return self.refinement.spec(self.constraint(self.refinement.coarse_spec(spec)))


def refinements(nodes: Iterator[Node], naturals: Mapping[Value, TensorSpec]) -> list[Refinement]:
    """Return the refinements that would let some reshape keep the natural cuts of its operand."""
    found: dict[Refinement, None] = {}
    for node in nodes:
        if node.op and GIVEN_RULE in node.op.params:
            # Per-device code names the axes as they are.
            return []
        for factor in node.rule.factors:
            if isinstance(factor, Regrouped) and node.reads[0] in naturals:
                found.update(dict.fromkeys(_for_reshape(factor, naturals[node.reads[0]])))
    return [*found]


def _for_reshape(factor: Regrouped, spec: TensorSpec) -> Iterator[Refinement]:
    (_, dim), (major, *minor), mesh = factor.slots[0], factor.after, spec.process_mesh
    for axis, shard in chains_of(spec)[dim]:
        shared = math.gcd(major, count := mesh.shape[axis])
        if shared == count:
            major //= count
            continue
        is_even = shard == Shard(0, unit=shard.unit) and not spec.geometry.cuts[dim].is_padded
        if is_even and shared == major > 1 and minor and minor[0] % (count // shared) == 0:
            yield Refinement(mesh, axis, count // shared)
        return
