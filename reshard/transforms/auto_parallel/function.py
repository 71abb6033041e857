"""`AutoFunction`: runs by a chosen plan, and finds another for a call of other shapes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import types
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import attrs
import jax

from reshard.ir.markers import is_inside_spmd
from reshard.ir.microbatches import with_count
from reshard.partitioner.chooser import Chooser, Scheduler
from reshard.partitioner.report.explanation import Explanation, SearchSummary
from reshard.partitioner.schedule.schedule import Schedule
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor, is_tensor, storage_of
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.tree import reshard
from reshard.transforms.auto_parallel.abstract import (
    AbstractArguments,
    as_specs,
    with_plain_arrays_placed,
)
from reshard.transforms.auto_parallel.budget import Budget, peak_of_compiled
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.auto_parallel.plan_file import model_of, write_plan
from reshard.transforms.auto_parallel.step_search import SearchTask, Step
from reshard.transforms.calls import CallSignature, flattened, with_static
from reshard.transforms.results import follows_arguments
from reshard.transforms.spmd import SpmdFunction

_MOST_OTHER_CALLS = 64
T = TypeVar("T")


class OtherCall(Exception):
    """A call has other code, shapes or layouts than a plan was chosen for."""


def planned_function(step: Step, chosen: Chosen, is_strict: bool) -> SpmdFunction:
    """Return the function that runs by a plan.

    Args:
        is_strict: Raise `OtherCall` where the plan does not apply, and do not use the quick solver.
    """

    def schedule(chooser: Chooser) -> Schedule | None:
        if found := chosen.records[0].decisions(chooser):
            return found[0].schedule(chooser, found[1])
        if is_strict:
            raise OtherCall
        return None

    f, scheduler = (
        with_count(step.f, chosen.microbatches),
        Scheduler(chosen.mesh, schedule, chosen.aim),
    )
    return SpmdFunction(
        f, step.out_attrs, False, step.options, step.donated, step.static, scheduler
    )


class AutoFunction:
    """What `auto_parallel` returns. It is called as the function is.

    Attributes:
        mesh: The mesh that it runs on.
        stages: The mesh of each stage of its pipeline. Without one, that is only `mesh`.
        in_attrs: The layout of each leaf of its arguments, as a tuple of trees.
    """

    def __init__(self, budget: Budget, arguments: AbstractArguments, chosen: Chosen) -> None:
        functools.update_wrapper(self, budget.step.f, updated=())
        self.mesh, self.stages = chosen.mesh, (chosen.mesh,)
        self._budget, self._step, self._arguments = budget, budget.step, arguments
        self._layouts, self.in_attrs, self._specs = arguments.laid_out(chosen.arguments)
        self._chosen, self._function = chosen, planned_function(budget.step, chosen, True)
        self._others: dict[tuple[CallSignature, bool], tuple[SpmdFunction, Chosen]] = {}
        self._is_over: bool | None = None
        """Whether the compiler takes more than the budget, once that is known."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inside_spmd():
            return self._function(*args, **kwargs)
        wants_arrays = self._step.is_plain and not any(
            isinstance(x, DistTensor) for x in jax.tree.leaves((args, kwargs), is_tensor)
        )
        results = self._apply("__call__", *self._placed(args, kwargs, reshard))[0]
        return _as_arrays(results) if wants_arrays else results

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def in_shardings(self) -> Any:
        """`in_attrs` as `NamedSharding`s, for `jax.device_put` and `jax.jit`."""
        return self._arguments.shardings(self._chosen.arguments)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Return what was chosen, and why. It needs neither arguments nor devices."""
        given = self._placed(args if args or kwargs else self._specs, kwargs, as_specs)
        report, chosen = self._apply("explain", *given)
        choice = SearchSummary(
            self.mesh, chosen.gap, chosen.microbatches or 1, chosen.is_out_of_time
        )
        return attrs.evolve(report, choice=choice, memory_bytes=self._budget.size)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        given = self._placed(args if args or kwargs else self._specs, kwargs, as_specs)
        return self._apply("lower", *given)[0]

    def save_plan(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. `auto_parallel(..., plan=path)` then needs no search."""
        chosen = self._apply("explain", self._specs, {})[1]
        write_plan(
            path, chosen, model_of(self._step, self._arguments, chosen.microbatches), self._step
        )

    def has_own_plan(self) -> bool:
        """Return whether the plan applies to the call that it was given with."""
        try:
            self._function.explain(*self._specs)
        except OtherCall:
            return False
        return True

    def compiled_peak(self) -> int:
        return peak_of_compiled(self._function.lower(*self._specs))

    def _apply(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Chosen]:
        """Apply a method of the function that has this call's plan, and return that plan too."""

        def key() -> tuple[CallSignature, bool]:
            # A host may explain or lower a call by itself, and must then wait for no other.
            is_shared = method == "__call__" and jax.distributed.is_initialized()
            given = with_static(args, self._step.static)
            return flattened(given, kwargs, follows_arguments(self._step.out_attrs))[0], is_shared

        if self._is_over is None and method != "explain":
            # There was no time for this check while the plan was chosen, or it comes from a file.
            is_due = self._budget.needs_check(self._chosen)
            self._is_over = (
                is_due and self.has_own_plan() and self.compiled_peak() > self._budget.size
            )
        if not (other := self._others and self._others.get(key())):
            with contextlib.suppress(OtherCall):
                if not self._is_over:
                    return getattr(self._function, method)(*args, **kwargs), self._chosen
            if len(self._others) >= _MOST_OTHER_CALLS:
                del self._others[next(iter(self._others))]
            other = self._others[key()] = self._for_other(*key(), args, kwargs)
        return getattr(other[0], method)(*args, **kwargs), other[1]

    def _for_other(
        self, call: CallSignature, is_shared: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[SpmdFunction, Chosen]:
        """Plan a call whose arguments stay as they lie."""
        function = LastBuilt(lambda chosen: planned_function(self._step, chosen, False))
        try:
            chosen = self._budget.choose(
                [SearchTask(call, self.mesh)],
                lambda one: peak_of_compiled(function(one).lower(*args, **kwargs)),
                is_shared=is_shared,
                is_for_a_call=True,
            )
        except ValueError as refusal:
            cause = (
                "The compiler takes more memory for the plan than the budget."
                if self._is_over
                else "This call has other shapes, layouts or static arguments than auto_parallel "
                "was given. Call auto_parallel with these to have their layouts chosen too."
            )
            raise ValueError(f"{cause} {refusal}") from None
        return function(chosen), chosen

    def _placed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], place: Callable[..., list[Any]]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An argument that was positional when the layouts were chosen may come by its name."""
        names = self._arguments.parameters[len(args) : len(self._specs)]
        args += tuple(map(kwargs.pop, itertools.takewhile(kwargs.__contains__, names)))
        args = with_static(args, self._step.static)
        return with_plain_arrays_placed(args, self._layouts, place, self._step.is_plain), kwargs

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()


class LastBuilt(Generic[T]):
    """Builds the function of a plan. It keeps the last, since its check has compiled that."""

    def __init__(self, build: Callable[[Chosen], T]) -> None:
        self._build, self._last = build, list[tuple[Chosen, T]]()

    def __call__(self, chosen: Chosen) -> T:
        if not self._last or self._last[0][0] != chosen:
            self._last[:] = [(chosen, self._build(chosen))]
        return self._last[0][1]


def _as_arrays(results: Any) -> Any:
    """Return the tensors among some results as JAX arrays, where JAX can express their layouts."""
    flat = FlatTree(results)
    numbers = [n for n, x in enumerate(flat.arrays) if isinstance(x, DistTensor)]
    arrays = [*flat.arrays]
    for number in numbers:
        if storage_of(arrays[number])[1].geometry.is_plain:
            arrays[number] = arrays[number].to_jax()
    return models.with_nodes_of(results, flat.rebuilt(arrays)) if numbers else results
