"""The layouts of the results that `out_attrs` leaves open. None is Partial unasked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from reshard.ir.graph import Graph
from reshard.ir.markers import pin_p
from reshard.layout.changes import with_placement
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Partial
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.problem.nodes import LayoutConstraint
from reshard.partitioner.problem.partial_guard import PartialGuard, Partials


def open_results(
    graph: Graph,
    mesh: ProcessMesh,
    arguments: Sequence[TensorSpec],
    gradients: Mapping[int, TensorSpec],
    keeps_products: bool,
) -> list[TensorSpec | LayoutConstraint]:
    """Return the layout of each result, or the function that gives it from the one it is made in.

    A gradient lies like its argument. Any other result keeps its cuts, and the terms that the
    caller has passed or asked for. A scalar is replicated unless it is pinned otherwise, so that
    one host can read it alone.

    Args:
        gradients: The layouts of their arguments, by the numbers of the results.
        keeps_products: Whether a result may be `Partial("prod")`, which no gradient passes.
    """
    terms = PartialGuard(graph, mesh).callers_terms(arguments)
    pinned = {op.outputs[0] for op in graph.ops if op.primitive is pin_p}
    ends: list[TensorSpec | LayoutConstraint] = []
    for number, value in enumerate(graph.outputs):
        reaching = terms.get(value, ()) if value.ndim or value in pinned else ()
        kept = [(axis, p) for axis, p in reaching if keeps_products or p != Partial("prod")]
        follows = number in gradients and value.ndim and value not in pinned
        ends.append(gradients[number] if follows else _OnlyPartials(frozenset(kept)))
    return ends


@attrs.frozen
class _OnlyPartials:
    """Gives a layout with the same cuts, and with only these of its Partial axes."""

    partials: Partials

    def __call__(self, spec: TensorSpec) -> TensorSpec:
        others = [
            a for a in spec.geometry.partial_axes if (a, spec.placements[a]) not in self.partials
        ]
        return with_layout(spec, with_placement(spec.dist_attr, others)) if others else spec
