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

from reshard.devices.hosts.agreement import exchanged, hosts_of
from reshard.ir.markers import is_inside_spmd
from reshard.partitioner.report.explanation import Explanation, SearchSummary
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor, is_tensor, storage_of
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.tree import reshard
from reshard.transforms.auto_parallel.abstract import (
    AbstractArguments,
    as_specs,
    with_plain_arrays_placed,
)
from reshard.transforms.auto_parallel.budget import Budget
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.auto_parallel.plan_file import model_of, write_plan
from reshard.transforms.auto_parallel.planned import (
    OtherCall,
    applies,
    compiled_peak,
    planned_function,
)
from reshard.transforms.auto_parallel.step import SearchTask
from reshard.transforms.calls import CallSignature, flattened, with_static
from reshard.transforms.results import follows_arguments
from reshard.transforms.spmd import SpmdFunction
from reshard.utils.units import format_bytes

_MOST_OTHER_CALLS = 64
_MOST_AIMS = 3
T = TypeVar("T")


class AutoFunction:
    """What `auto_parallel` returns. It is called as the function is.

    Attributes:
        mesh: The mesh that it runs on.
        stages: The mesh of each stage of its pipeline. Without one, that is only `mesh`.
        in_attrs: The layout of each leaf of its arguments, as a tuple of trees.
    """

    def __init__(
        self, budget: Budget, arguments: AbstractArguments, chosen: Chosen, function: SpmdFunction
    ) -> None:
        functools.update_wrapper(self, budget.step.f, updated=())
        self.mesh, self.stages = chosen.mesh, chosen.stages
        self._budget, self._step, self._arguments = budget, budget.step, arguments
        self._layouts, self.in_attrs, self._specs = arguments.laid_out(chosen)
        self._chosen, self._function = chosen, function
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
        return self._arguments.shardings(self._chosen)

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

    def _apply(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Chosen]:
        """Apply a method of the function that has this call's plan, and return that plan too."""

        def key() -> tuple[CallSignature, bool]:
            given = with_static(args, self._step.static)
            return flattened(given, kwargs, follows_arguments(self._step.out_attrs))[0], is_shared

        # A host may explain or lower a call by itself, and must then wait for no other.
        is_shared = method == "__call__" and jax.distributed.is_initialized()
        is_alone = (
            bool(self._chosen.pipeline) and jax.distributed.is_initialized() and not is_shared
        )
        if self._is_over is None and method != "explain" and not is_alone:
            # There was no time for this check while the plan was chosen, or it comes from a file.
            is_due = self._budget.needs_check(self._chosen) and applies(
                self._function, *self._specs
            )
            self._is_over = (
                is_due
                and self._held(self._function, self._specs, {}, is_shared) > self._budget.size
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
            if self._chosen.pipeline:
                chosen = self._refitted(function, args, kwargs, is_shared)
            else:
                chosen = attrs.evolve(self._budget, step=attrs.evolve(self._step, stages=1)).choose(
                    [SearchTask(call, self.mesh)],
                    lambda one: compiled_peak(function(one), *args, **kwargs),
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

    def _refitted(
        self, function: LastBuilt[SpmdFunction], args: Any, kwargs: Any, is_shared: bool
    ) -> Chosen:
        """Return the same pipeline, with an aim for which its stages' new layouts fit."""
        size = held = self._budget.size
        chosen = self._chosen._replace(aim=size, is_checked=False)
        for _ in range(_MOST_AIMS):
            held = estimate = function(chosen).explain(*args, **kwargs).peak_bytes
            is_whole = is_shared or not jax.distributed.is_initialized()
            if held <= size and is_whole and self._budget.needs_check(chosen):
                held = max(held, self._held(function(chosen), args, kwargs, is_shared))
            if held <= size:
                return chosen
            chosen = chosen._replace(aim=max(min(chosen.aim, estimate) * size // held, 1))
        raise ValueError(
            f"The pipeline takes {format_bytes(held)} per device, and the budget is "
            f"{format_bytes(size)}."
        )

    def _held(self, function: SpmdFunction, args: Any, kwargs: Any, is_shared: bool) -> int:
        """Return the memory that the compiler counts. In a pipeline, each host knows its own."""
        hosts = hosts_of([self.mesh]) if is_shared and self._chosen.pipeline else ()
        own = str(compiled_peak(function, *args, **kwargs))
        return max(map(int, exchanged(own, hosts, "to check the memory of a pipeline")))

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
