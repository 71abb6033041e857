"""The functions that the planner may use."""

from __future__ import annotations

import functools

import attrs

from reshard.functions.adapter import adapted, as_written
from reshard.functions.base import Described, ReshardFunction, specs_of
from reshard.functions.edges import edge_of
from reshard.functions.exchange import ExchangeReshardFunction
from reshard.functions.p_to_p import PToPReshardFunction
from reshard.functions.p_to_r import PToRReshardFunction
from reshard.functions.p_to_s import PToSReshardFunction
from reshard.functions.r_to_p import RToPReshardFunction
from reshard.functions.r_to_s import RToSReshardFunction
from reshard.functions.s_to_p import SToPReshardFunction
from reshard.functions.s_to_r import SToRReshardFunction
from reshard.functions.s_to_s import SToSReshardFunction
from reshard.functions.step import Move
from reshard.hardware.options import Options, options_or_default
from reshard.layout.dist_attr import Placements, TensorDistAttr
from reshard.utils.registry import Handle, Registrar

BUILT_IN: tuple[ReshardFunction, ...] = (
    RToSReshardFunction(),
    SToRReshardFunction(),
    RToPReshardFunction(),
    PToRReshardFunction(),
    PToSReshardFunction(),
    SToSReshardFunction(),
    SToPReshardFunction(),
    PToPReshardFunction(),
    ExchangeReshardFunction(),
)


@attrs.frozen(eq=False)
class Registration(Handle):
    """The handle of a registered function."""

    function: ReshardFunction


@attrs.frozen(eq=False)
class Registry:
    """What is registered at one moment. Every change makes a new one, so it serves as a key."""

    entries: tuple[ReshardFunction, ...] = ()

    @functools.cached_property
    def functions(self) -> tuple[ReshardFunction, ...]:
        """All functions, newest first, which is the order in which ties are won."""
        return (*map(adapted, reversed(self.entries)), *BUILT_IN)


_registrar = Registrar(Registry)


def current_registry() -> Registry:
    return _registrar.current


def register_reshard_function(function: ReshardFunction) -> Registration:
    """Let the planner use `function` wherever it is the cheapest. Moves are planned afresh."""
    if not isinstance(function, ReshardFunction):
        raise TypeError(f"Got {function!r}. Register an instance of a subclass of ReshardFunction.")
    kind, base = type(function), ReshardFunction
    if kind.step is base.step and (kind.cost is base.cost or kind.apply is base.apply):
        raise TypeError(f"{kind.__name__} needs a step method, or both cost and apply.")
    return Registration(_registrar.add(function), function)


def choose_reshard_function(
    tensor: Described, dist_attr: TensorDistAttr | Placements, *, options: Options | None = None
) -> ReshardFunction:
    """Return the cheapest function that makes the move in one step."""
    (source, target), chosen = specs_of(tensor, dist_attr), options_or_default(options)
    suitable = [f for f in current_registry().functions if f.is_suitable(source, target.dist_attr)]
    if not suitable:
        raise ValueError(
            f"No single function moves {source.dist_attr} to {target.dist_attr}. "
            "tensor.reshard(...) finds a route of several."
        )

    if 0 in source.shape:
        return as_written(suitable[0])
    move = Move(source, target, chosen)
    return as_written(min(suitable, key=lambda f: edge_of(f, move).cost.score(chosen.machine)))


def is_built_in(function: ReshardFunction) -> bool:
    return any(function is ours for ours in BUILT_IN)
