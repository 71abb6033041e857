"""The one algorithm: op by op, the cheapest strategy that the rule allows."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Container, Iterator, Mapping, Sequence

from reshard.layout.changes import change_between
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options
from reshard.propagation.control import through_control_flow
from reshard.propagation.factors import axes_of, chains_of, without
from reshard.propagation.graph import Graph, Op, Value
from reshard.propagation.lookahead import Wish, blank_of, reduction_sites, wishes_after
from reshard.propagation.markers import pin_p
from reshard.propagation.pending import NO_AXES, Axes, Guard, Unasked, unasked_after
from reshard.propagation.prices import Prices, only_narrows, work_of
from reshard.propagation.rule import Strategy
from reshard.propagation.rules.registry import rule_for
from reshard.propagation.schedule import Compute, Schedule, scheduled
from reshard.propagation.strategies import Pending, laid, strategies, whole
from reshard.propagation.unit_axes import without_unit_axes

_PASSES = 4


class Solver:
    """Chooses the layouts of one program, and of the bodies inside it."""

    def __init__(
        self,
        program: Graph,
        mesh: ProcessMesh,
        options: Options,
        strict: bool,
        plain_results: Sequence[Value],
    ) -> None:
        self.mesh, self.prices, self.strict = mesh, Prices(options), strict
        self.rule = functools.cache(rule_for)
        self.guard = Guard(program, self.rule, mesh, strict, plain_results)
        self._solved: dict[object, Schedule] = {}

    def sites(self, graph: Graph, stuck: Container[Value] = ()) -> Mapping[Value, frozenset[Value]]:
        return reduction_sites(graph, self.rule, self.prices.options.topology, stuck)

    def solve(
        self,
        graph: Graph,
        inputs: Sequence[TensorSpec],
        outer: Mapping[Value, TensorSpec],
        outputs: Sequence[TensorSpec | None],
        unasked: Unasked,
    ) -> Schedule:
        """Return the cheapest of a few passes.

        Args:
            outer: The layouts of the values around the graph.
            outputs: The layout that each result must have, or None for any.
            unasked: The unasked sums among the inputs and the values around the graph.
        """
        homes = {v: outer[v] for v in graph.free} | dict(zip(graph.inputs, inputs, strict=True))
        unasked = {v: unasked.get(v, NO_AXES) for v in homes}
        key = graph, tuple(homes.values()), tuple(outputs), tuple(unasked.values())
        if key not in self._solved:
            found = [*self._passes(graph, homes, outputs, unasked, follows=True)]
            if any(schedule.cost(self.prices)[0] for schedule in found):
                found += self._passes(graph, homes, outputs, unasked, follows=False)
            self._solved[key] = min(found, key=self._rank)
        return self._solved[key]

    def _passes(
        self,
        graph: Graph,
        homes: dict[Value, TensorSpec],
        outputs: Sequence[TensorSpec | None],
        unasked: Unasked,
        follows: bool,
    ) -> Iterator[Schedule]:
        """Yield the schedule of each pass. Each knows what those before it came to want."""
        wishes: Mapping[Value, Wish] = collections.defaultdict(Wish)
        chosen: dict[Op, Strategy] | None = None
        stuck: set[Value] = set()
        for _ in range(_PASSES):
            run = _Pass(self, dict(homes), dict(unasked), self.sites(graph, stuck), wishes, follows)
            computes = [*map(run.step, graph.ops)]
            earlier, chosen = chosen, {compute.op: compute.strategy for compute in computes}
            if earlier == chosen:
                return
            ends = [spec or run.home(v) for v, spec in zip(graph.outputs, outputs, strict=True)]
            inputs = [homes[value] for value in graph.inputs]
            yield scheduled(graph, inputs, computes, ends, run.unasked, self.prices)
            wishes = wishes_after(graph, self.rule, chosen, self.mesh)
            stuck.update(
                v for v, made in run.copies.items() if made and run.home(v).geometry.partial_axes
            )

    def _rank(self, schedule: Schedule) -> tuple[float, ...]:
        price, work = schedule.cost(self.prices)
        unasked = [m for m in schedule.moves if not m.reader or m.reader.primitive is not pin_p]
        refused = self.strict and any(self.prices(m.source, m.target) for m in unasked)
        return refused, price + self.prices.of_work(work), work


def _loosened(pinned: TensorSpec, home: TensorSpec, free_dims: Sequence[int]) -> TensorSpec:
    """Return `pinned`, with the cuts that `home` makes in the free dims by axes that it leaves."""
    geometry, chains = pinned.geometry, chains_of(pinned)
    taken = axes_of(chains) | {*geometry.partial_axes}
    kept = without(chains_of(home), taken)
    both = tuple(kept[d] + chain if d in free_dims else chain for d, chain in enumerate(chains))
    with contextlib.suppress(ValueError):
        return laid(pinned, both, geometry.partial_axes, geometry.reduce_type)
    return pinned


class _Pass:
    """One walk through a graph, which remembers the layouts that each value has been put in.

    Args:
        follows: Where operands disagree, keep the cuts of the one that is furthest from the
            inputs. Moving a weight to the activations can cost more at one op than the reverse,
            and still be cheaper for all those that follow.
    """

    def __init__(
        self,
        solver: Solver,
        homes: dict[Value, TensorSpec],
        unasked: dict[Value, Axes],
        sites: Mapping[Value, frozenset[Value]],
        wishes: Mapping[Value, Wish],
        follows: bool,
    ) -> None:
        self.solver, self.homes, self.wishes, self.follows = solver, homes, wishes, follows
        self.depths: collections.Counter[Value] = collections.Counter()
        self.sites, self.unasked = sites, unasked
        self.copies: dict[Value, dict[TensorSpec, None]] = collections.defaultdict(dict)

    def home(self, value: Value) -> TensorSpec:
        """Return the layout in which a value is made."""
        return self.homes.get(value) or whole(value, self.solver.mesh)

    def step(self, op: Op) -> Compute:
        bodies: tuple[Schedule, ...] = ()
        if op.bodies:
            operands = [*map(self._best_copy, op.inputs)]
            strategy, bodies = through_control_flow(
                self.solver, op, operands, self.homes, self.unasked
            )
        elif op.keeps_layouts:
            strategy = Strategy(*[tuple(map(self._best_copy, op.inputs))] * 2)
        elif op.primitive is pin_p:
            strategy = Strategy(*[(self._pinned(op),)] * 2)
        else:
            strategy = self._cheapest(op)
        compute = Compute(
            op, self.solver.rule(op), strategy, bodies, self._reduced_for(op, strategy)
        )
        for value, spec in compute.reads:
            if not spec.geometry.partial_axes:
                self.copies[value][spec] = None
        self.homes.update(compute.writes)
        self.unasked.update(zip(op.outputs, unasked_after(compute, self.unasked), strict=True))
        depth = 1 + max((self.depths[value] for value in op.reads), default=0)
        self.depths.update(dict.fromkeys(op.outputs, depth))
        return compute

    def _blocked_axes(self, op: Op, operand: int) -> Axes:
        unasked = self.unasked.get(op.inputs[operand], NO_AXES)
        return self.solver.guard.blocked_axes(op, operand, unasked)

    def _reduced_for(self, op: Op, strategy: Strategy) -> dict[Value, Op]:
        """Return the operands whose only move is a reduction that a later pin asks for."""
        pin = self.solver.guard.pin_after(op)
        return {
            value: pin
            for number, (value, spec) in enumerate(zip(op.inputs, strategy.operands, strict=True))
            if pin
            and self._blocked_axes(op, number)
            and not change_between(self.home(value), spec).joined_axes
        }

    def _best_copy(self, value: Value) -> TensorSpec:
        """Return the home of a value or, if that is Partial, a copy that is already reduced."""
        home = self.home(value)
        return next(iter(self.copies[value]), home) if home.geometry.partial_axes else home

    def _pinned(self, op: Op) -> TensorSpec:
        spec = whole(op.inputs[0], self.solver.mesh)
        try:
            pinned = with_layout(spec, op.params["target"])
            if op.inputs[0].is_opaque and pinned != spec:
                raise ValueError(f"{op.inputs[0].dtype} is always replicated. Use R on every axis.")
        except ValueError as error:
            where = "In out_attrs" if op.params["is_result"] else f"At {op.source}"
            raise ValueError(f"{where}: {error}") from None
        if free_dims := op.params.get("free_dims"):
            pinned = _loosened(pinned, self.home(op.inputs[0]), free_dims)
        return without_unit_axes(pinned)

    def _cheapest(self, op: Op) -> Strategy:
        homes, count = [*map(self.home, op.inputs)], len(op.inputs)
        seeds, pending, spared = [], [], []
        for number, (value, home) in enumerate(zip(op.inputs, homes, strict=True)):
            seeds += [(number, chains_of(spec)) for spec in (home, *self.copies[value])]
            if home.geometry.reduce_type:
                seeds.append((number, self.wishes[value].cuts))
                if self.solver.strict or value not in self.sites[value]:
                    blocked = self._blocked_axes(op, number)
                    axes = tuple(a for a in home.geometry.partial_axes if a not in blocked)
                    pending.append(Pending(number, axes, home.geometry.reduce_type))
                    spared += [(number, axis) for axis in axes] if blocked else []
        seeds += [(count + n, self.wishes[value].cuts) for n, value in enumerate(op.outputs)]
        found: Sequence[Strategy] = strategies(
            self.solver.rule(op),
            blank_of(op, self.solver.mesh),
            tuple(dict.fromkeys(seed for seed in seeds if any(seed[1]))),
            tuple(pending),
        )
        # A sum that is reduced for safety's sake stays pending along the caller's own axes.
        found = [
            s for s in found if all(a in s.operands[n].geometry.partial_axes for n, a in spared)
        ] or found
        # Operands that fit as they lie stay there, so the user's layouts decide who computes what.
        found = [s for s in found if self._fits(op, s)] or self._following(op, found) or found
        return min(found, key=lambda s: self._rank(op, s)) if found[1:] else found[0]

    def _following(self, op: Op, found: Sequence[Strategy]) -> list[Strategy]:
        cut = [n for n, value in enumerate(op.inputs) if any(self.home(value).geometry.chains)]
        if not self.follows or not cut:
            return []
        leader = max(cut, key=lambda number: self.depths[op.inputs[number]])
        home = self.home(op.inputs[leader])
        return [s for s in found if not change_between(home, s.operands[leader]).joined_axes]

    def _fits(self, op: Op, strategy: Strategy) -> bool:
        pairs = [*zip(op.inputs, strategy.operands, strict=True)]
        for value, spec in pairs:
            if not any(only_narrows(c, spec) for c in (self.home(value), *self.copies[value])):
                return False
        terms = [value for value, spec in pairs if spec.geometry.partial_axes]
        pending = [value.size for value in terms if self.home(value).geometry.partial_axes]
        if self.solver.strict or not pending or self.solver.rule(op).addends:
            return True
        # A small pending sum is not worth turning a large operand into terms.
        return max(pending) == max(value.size for value in terms)

    def _rank(self, op: Op, strategy: Strategy) -> tuple[float, ...]:
        prices = self.solver.prices
        now = sum(
            min(prices(copy, spec) for copy in (self.home(value), *self.copies[value]))
            for value, spec in dict.fromkeys(zip(op.inputs, strategy.operands, strict=True))
        )
        later = sum(
            prices(spec, self.wishes[value].applied_to(spec))
            for value, spec in zip(op.outputs, strategy.results, strict=True)
        )
        work = work_of(self.solver.rule(op), strategy, self.solver.prices.options.machine.backend)
        # Sums of equal times differ in their last bits, which must not decide a tie.
        return round(now + later + prices.of_work(work), 12), later, work
