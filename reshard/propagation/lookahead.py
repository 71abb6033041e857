"""What later ops want of each value, found by walking a graph backwards."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Container, Mapping

import attrs

from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.machine import Topology
from reshard.propagation.factors import Chains, axes_of, chains_of, without
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.markers import pin_p, placements_of
from reshard.propagation.rule import Rule, Strategy
from reshard.propagation.strategies import laid, strategies, whole


def reduction_sites(
    graph: Graph, rule_of: Callable[[Op], Rule], topology: Topology, stuck: Container[Value] = ()
) -> dict[Value, frozenset[Value]]:
    """Return, for each value, the values at which it is best reduced should it be Partial.

    That is the value itself if an op needs it whole, or if reducing it once is cheaper than
    reducing all that linear ops make of it. It is nothing if no op ever needs the sum.

    Args:
        stuck: Values that an earlier pass had to reduce, although their ops may be linear.
    """

    def cost(value: Value) -> float:
        return value.size * value.dtype.itemsize + topology.latency * topology.bandwidth

    sites: dict[Value, frozenset[Value]] = collections.defaultdict(frozenset)
    for op in reversed(graph.ops):
        for value in dict.fromkeys(op.reads):
            after = () if value in stuck else passed_on(op, rule_of(op), value)
            later = sites[value].union(*(sites[v] for v in after)) if after else frozenset([value])
            is_cheaper = after and value not in later and sum(map(cost, later)) <= cost(value)
            sites[value] = later if is_cheaper else frozenset([value])
    return sites


def passed_on(op: Op, rule: Rule, value: Value) -> tuple[Value, ...]:
    """Return the results of `op` that can stay Partial when `value` is."""
    if op.keeps_layouts:
        return (op.outputs[op.inputs.index(value)],)
    if op.primitive is pin_p:
        return op.outputs if any(p.is_partial() for p in placements_of(op.params["target"])) else ()
    is_linear = any(
        len(group) == len(op.inputs)
        or all(n in group for n, v in enumerate(op.inputs) if v is value)
        for group in rule.linear
    )
    return op.outputs if is_linear and value.dtype == op.outputs[0].dtype else ()


@attrs.frozen
class Wish:
    """The cuts that some later op takes a value in, and the axes on which one needs it whole."""

    chains: Chains = ()
    vetoed: frozenset[int] = frozenset()

    def __add__(self, other: Wish) -> Wish:
        chains = max(other.chains, self.chains, key=lambda cuts: len(axes_of(cuts)))
        return Wish(chains, self.vetoed | other.vetoed)

    @property
    def cuts(self) -> Chains:
        return without(self.chains, self.vetoed)

    def applied_to(self, spec: TensorSpec) -> TensorSpec:
        """Return the layout, with nothing Partial, to which a value in `spec` is likely to move."""
        wanted = self.cuts or ((),) * spec.ndim
        kept = without(chains_of(spec), self.vetoed | axes_of(wanted))
        with contextlib.suppress(ValueError):
            return laid(spec, tuple(a + b for a, b in zip(wanted, kept, strict=True)))
        return laid(spec, chains_of(spec))


def wishes_after(
    graph: Graph, rule_of: Callable[[Op], Rule], chosen: Mapping[Op, Strategy], mesh: ProcessMesh
) -> dict[Value, Wish]:
    """Return what is wanted of each value, given the strategies of an earlier pass."""
    wishes: dict[Value, Wish] = collections.defaultdict(Wish)
    every_axis = frozenset(range(mesh.ndim))
    for op in reversed(graph.ops):
        if op.keeps_layouts:
            for value, result in zip(op.inputs, op.outputs, strict=True):
                wishes[value] += wishes[result]
            continue
        rule, later = rule_of(op), [wishes[value] for value in op.outputs]
        strategy = _towards(op, rule, chosen[op], later, mesh)
        vetoed = frozenset().union(*(wish.vetoed for wish in later))
        reduces, slots = rule.reduced(len(op.inputs)), {s for f in rule.factors for s in f.slots}
        if reduces:
            # Cutting what a reduction shrinks costs little. In a product, it costs an all-reduce.
            vetoed = every_axis if len(op.inputs) > 1 else frozenset()
        vetoed |= axes_of(
            [c for s in (*strategy.operands, *strategy.results) for c in s.geometry.chains]
        )
        for number, (value, spec) in enumerate(zip(op.inputs, strategy.operands, strict=True)):
            is_stuck = any(n > 1 and (number, d) not in slots for d, n in enumerate(value.shape))
            unwanted = (every_axis if is_stuck else vetoed) - axes_of(spec.geometry.chains)
            wishes[value] += Wish(chains_of(spec), unwanted - set(spec.geometry.partial_axes))
        for value in op.reads[len(op.inputs) :]:
            wishes[value] += Wish(vetoed=every_axis)
    return wishes


def _towards(
    op: Op, rule: Rule, chosen: Strategy, later: list[Wish], mesh: ProcessMesh
) -> Strategy:
    """Return a strategy whose results are as they are wanted, or else `chosen`."""
    # A veto stops at a cut that was chosen, since the operands came with that cut.
    pairs = zip(later, chosen.results, strict=True)
    wanted = [chains_of(Wish(wish.cuts).applied_to(spec)) for wish, spec in pairs]
    if not rule.factors or wanted == [*map(chains_of, chosen.results)]:
        return chosen
    blank = blank_of(op, mesh)
    seeds = tuple(enumerate([*map(chains_of, chosen.operands), *wanted]))
    summed = [spec.geometry.partial_axes if rule.reduce else () for spec in chosen.results]
    for strategy in strategies(rule, blank, seeds):
        if [*map(chains_of, strategy.results)] == wanted and (
            [spec.geometry.partial_axes for spec in strategy.results] == summed
        ):
            return strategy
    return chosen


def blank_of(op: Op, mesh: ProcessMesh) -> Strategy:
    """Return the strategy in which every device runs all of an op."""
    return Strategy(*(tuple(whole(v, mesh) for v in side) for side in (op.inputs, op.outputs)))
