"""The functions that the planner may use."""

from __future__ import annotations

import threading
from collections.abc import Callable

import attrs

from reshard.functions.base import Described, ReshardFunction, specs_of
from reshard.functions.cost import in_full
from reshard.functions.exchange import ExchangeReshardFunction
from reshard.functions.p_to_p import PToPReshardFunction
from reshard.functions.p_to_r import PToRReshardFunction
from reshard.functions.p_to_s import PToSReshardFunction
from reshard.functions.r_to_p import RToPReshardFunction
from reshard.functions.r_to_s import RToSReshardFunction
from reshard.functions.s_to_p import SToPReshardFunction
from reshard.functions.s_to_r import SToRReshardFunction
from reshard.functions.s_to_s import SToSReshardFunction
from reshard.layout.dist_attr import Placements, TensorDistAttr
from reshard.options import Options, options_or_default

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
class Registration:
    """The handle of a registered function. As a context manager, it removes it on exit."""

    function: ReshardFunction

    def remove(self) -> None:
        """Take the function out of the registry. A second call does nothing."""
        _update(lambda entries: tuple(entry for entry in entries if entry is not self))

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_lock = threading.Lock()
_entries: tuple[Registration, ...] = ()
_listeners: list[Callable[[], None]] = []


def _update(change: Callable[[tuple[Registration, ...]], tuple[Registration, ...]]) -> None:
    global _entries
    with _lock:
        _entries = change(_entries)
    for listener in _listeners:
        listener()


def on_change(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


def registrations() -> tuple[Registration, ...]:
    """Return what has been registered, as a value that is fit for a cache key."""
    return _entries


def all_functions() -> tuple[ReshardFunction, ...]:
    """Return the registry, newest first, which is the order in which ties are won."""
    return (*(entry.function for entry in reversed(_entries)), *BUILT_IN)


def register_reshard_function(function: ReshardFunction) -> Registration:
    """Let the planner use `function` wherever it is the cheapest. Cached plans are cleared."""
    if not isinstance(function, ReshardFunction):
        raise TypeError(f"Got {function!r}. Register an instance of a subclass of ReshardFunction.")
    entry = Registration(function)
    _update(lambda entries: (*entries, entry))
    return entry


def choose_reshard_function(
    tensor: Described, dist_attr: TensorDistAttr | Placements, *, options: Options | None = None
) -> ReshardFunction:
    """Return the cheapest function that makes the move in one step."""
    (source, target), chosen = specs_of(tensor, dist_attr), options_or_default(options)
    suitable = [f for f in all_functions() if f.is_suitable(source, target.dist_attr)]
    if not suitable:
        raise ValueError(
            f"No single function moves {source.dist_attr} to {target.dist_attr}. "
            "tensor.reshard(...) finds a route of several."
        )

    def score(function: ReshardFunction) -> tuple[float, ...]:
        cost = function.cost(source, target.dist_attr, chosen)
        return in_full(cost, source, target).score(chosen.topology)

    return min(suitable, key=score)
