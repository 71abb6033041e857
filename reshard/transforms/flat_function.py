"""A function of trees as one of flat lists, whose results are pinned where `out_attrs` says."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from reshard.arrays import is_key
from reshard.layout.dist_attr import replicated
from reshard.layout.spec import TensorSpec
from reshard.propagation.known_layouts import note_layout
from reshard.propagation.markers import captured, pin
from reshard.propagation.report.accounts import Names
from reshard.storage.places import Place
from reshard.tensor import DistTensor, storage_of
from reshard.transforms import updates
from reshard.transforms.calls import Call
from reshard.transforms.results import PLAIN, Results, flat_results, following


class FlatFunction:
    """It returns the function's results, and then the variables that the function has updated.

    Args:
        undecided: The arguments whose layouts are yet to be chosen.

    Attributes:
        results, updated: What it has returned. These and the others are known once it is traced.
        donated: The arguments whose memory the results may take over.
        follows: For each result that is to lie as an argument does, the number of that argument.
    """

    results: Results

    def __init__(
        self,
        f: Callable[..., Any],
        out_attrs: Any,
        call: Call,
        donate_argnums: Sequence[int],
        undecided: Collection[int] = (),
    ) -> None:
        self._f, self._out_attrs, self._call, self._undecided = f, out_attrs, call, undecided
        self.donated = set(call.arrays_of(donate_argnums))
        self.updated: Results | None = None
        self.follows: dict[int, int] = {}

    def __call__(self, *arrays: Any) -> list[Any]:
        for number in self._undecided:
            note_layout(arrays[number], None)
        call = self._call
        arguments = args, kwargs = call.rebuilt(arrays)
        before = updates.held_by(arguments) if call.outline.variables else None
        returned = self._f(*args, **kwargs)
        made, self.results = flat_results(returned, self._out_attrs, call)
        targets, self.follows = self.results.targets, dict(self.results.follows)
        if before and (values := updates.updated(call, before, arguments, returned)):
            places = {number: following(call.leaves[number]) for number in values}
            more, self.updated = flat_results(values, places, call)
            self.follows.update(enumerate(sorted(values), len(made)))
            made, targets = made + more, targets + self.updated.targets
        if before:
            # If variables are updated in place, the caller goes on with all of them.
            handed_on = () if self.updated else made
            self.donated.difference_update(updates.still_in_use(call, before, arguments, handed_on))
        return [*map(pinned_result, made, targets)]

    def names(self) -> Names:
        paths = self._call.dotted_paths(parameters_of(self._f))
        ends = [f"result.{name}" if name else "the result" for name in self.results.flat.names]
        return Names(self._call.names(), self.results.names(), paths, ends)


def parameters_of(f: Callable[..., Any]) -> list[str]:
    """Return the names of a function's positional parameters, as far as it has any."""
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def as_value(x: Any) -> Any:
    """Return a DistTensor that a function closes over as an array of the trace."""
    return captured(*storage_of(x)) if isinstance(x, DistTensor) else x


def pinned_result(x: Any, target: Any) -> Any:
    """Return a result, pinned at its target."""
    x = as_value(x)
    if target is None:
        return x
    if target is PLAIN:
        return pin(x, "R", is_result=True, is_plain=True)
    if isinstance(target, Place):
        # Keys are made whole on every device, and cut afterwards.
        target = replicated(target.layout.process_mesh) if is_key(x.dtype) else target.layout
    return pin(x, target.dist_attr if isinstance(target, TensorSpec) else target, is_result=True)
