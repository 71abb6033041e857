"""A function of trees as one of flat lists, whose results are pinned where `out_attrs` says."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from reshard.devices.arrays import is_key
from reshard.ir.markers import captured, note_layout, pin
from reshard.layout.dist_attr import replicated
from reshard.layout.spec import TensorSpec
from reshard.partitioner.report.accounts import Names
from reshard.storage.locations import Location
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor, storage_of
from reshard.transforms.calls import CallSignature, dotted_path
from reshard.transforms.results import PLAIN, Results, flat_results
from reshard.transforms.updates import Recorder, ReturnedArray, Updates


class FlatFunction:
    """It returns the function's results, and then the arrays that it has put into NNX models.

    Args:
        undecided: The arguments whose layouts are yet to be chosen.

    Attributes:
        results: What it has returned. This and the others are known once it is traced.
        updates: With NNX models among the arguments, what turns `results` into the function's own.
        donated: The arguments whose memory the results may take over.
        follows: For each result that is to lie as an argument does, the number of that argument.
    """

    results: Results

    def __init__(
        self,
        f: Callable[..., Any],
        out_attrs: Any,
        call: CallSignature,
        donate_argnums: Sequence[int],
        undecided: Collection[int] = (),
    ) -> None:
        self._f, self._out_attrs, self._call, self._undecided = f, out_attrs, call, undecided
        self.donated = set(call.arrays_of(donate_argnums).values())
        self.updates: Updates | None = None
        self.follows: dict[int, int] = {}
        self._names: list[str] = []
        self._paths: list[str] = []

    def __call__(self, *arrays: Any) -> list[Any]:
        return [pinned_result(x, target) for x, target in self.with_targets(arrays)]

    def with_targets(self, arrays: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Run the function, and return each result with its target."""
        for number in self._undecided:
            note_layout(arrays[number], None)
        call = self._call
        arguments = args, kwargs = call.rebuilt(arrays)
        recorder = Recorder(call, arguments) if call.outline.nodes else None
        returned = self._f(*args, **kwargs)
        models.mark_tracers_as_data((arguments, returned))
        made, self.results = flat_results(returned, self._out_attrs, call)
        self.follows, self._names = self.results.follows, self.results.names()
        self._paths = [f"result.{n}" if n else "the result" for n in self.results.flat.names]
        if recorder:
            self.updates = recorder.updates(returned, made, self.results)
            self.donated.difference_update(recorder.still_held())
            made = self._with_updates(recorder.outputs)
        return [*zip(made, self.results.targets, strict=True)]

    def _with_updates(self, outputs: Sequence[ReturnedArray]) -> list[Any]:
        """Take `outputs` for the results, and return their arrays."""
        arrays = {number: x.array for number, x in enumerate(outputs)}
        targets = {number: x.target for number, x in enumerate(outputs)}
        made, self.results = flat_results(arrays, targets, self._call)
        self.follows = {n: x.follows for n, x in enumerate(outputs) if x.follows is not None}
        parameters, names, paths = parameters_of(self._f), [], []
        for x in outputs:
            if x.result is None:
                paths.append(f"the new {dotted_path(x.path, parameters)}")
                names.append(f"({paths[-1]})")
            else:
                paths.append(self._paths[x.result])
                names.append(self._names[x.result])
        self._names, self._paths = names, paths
        return made

    def names(self) -> Names:
        parameters = parameters_of(self._f)
        paths = [dotted_path(path, parameters) for path in self._call.paths]
        return Names(self._call.names(), self._names, paths, self._paths)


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
    if isinstance(target, Location):
        # Keys are made whole on every device, and cut afterwards.
        target = replicated(target.layout.process_mesh) if is_key(x.dtype) else target.layout
    return pin(x, target.dist_attr if isinstance(target, TensorSpec) else target, is_result=True)
