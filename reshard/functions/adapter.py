"""A function that has its own `cost` and `apply`, as one that returns a `Step` like any other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import attrs
from jax import Array

from reshard.collectives.base import Collective, CollectiveCall, Work
from reshard.collectives.cost import Cost
from reshard.collectives.traffic import Declared
from reshard.functions.base import Described, ReshardFunction, specs_of
from reshard.functions.step import Move, Step, changing_group, links_in
from reshard.layout.changes import change_between
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.spec import TensorSpec


@attrs.frozen
class _CustomCollective(Collective):
    """A user's own per-device code, which costs what the user has declared."""

    code: Callable[[Array], Array]
    traffic: Declared
    scratch: int

    name = "custom"
    takes_any_shape = True
    can_be_shared = False
    knows_all_scratch = True

    def run(self, *parts: Array) -> list[Array]:
        return [*map(self.code, parts)]

    def work(self, itemsize: int, *elements: int) -> Work:
        return Work([self.traffic], scratch=self.scratch)


@attrs.frozen(eq=False)
class _Adapter(ReshardFunction):
    function: ReshardFunction

    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        """Refuse chunks: `apply` expects a whole tensor, and a chunk's pieces have other sizes."""
        is_chunk = specs_of(tensor, dist_attr)[0].geometry.chunking
        return not is_chunk and self.function.is_suitable(tensor, dist_attr)

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterable[TensorDistAttr]:
        return self.function.candidates(spec, goal)

    def step(self, move: Move) -> Step:
        source, target, links = move.source, move.target, links_in(move)
        arguments = source, target.dist_attr, move.options
        cost = self.function.cost(*arguments)
        if not isinstance(cost, Cost):
            raise TypeError(f"A reshard function's cost must return a Cost(...), got {cost!r}.")
        participants = links.mesh.size
        if source.process_mesh == target.process_mesh:
            change = change_between(source, target)
            participants = source.geometry.count([*change.joined_axes, *change.reduced])
        collective = _CustomCollective(
            changing_group(move),
            links,
            lambda block: self.function.apply(block, *arguments),
            Declared(cost.rounds, cost.received_bytes, participants),
            cost.scratch_bytes,
        )
        elements = math.prod(source.block_shape)
        return Step(CollectiveCall(collective, source.dtype.itemsize, (elements,)))


def adapted(function: ReshardFunction) -> ReshardFunction:
    """Return a function whose `step` says what it does."""
    own, inherited = ((kind.cost, kind.apply) for kind in (type(function), ReshardFunction))
    return function if own == inherited else _Adapter(function)


def as_written(function: ReshardFunction) -> ReshardFunction:
    """Return the user's own function, given what `adapted` has made of it."""
    return function.function if isinstance(function, _Adapter) else function
