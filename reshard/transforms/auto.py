"""`auto_parallel`: an `spmd` function whose layouts are all chosen, within a budget of memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import jax
import numpy as np

from reshard.hardware.links import links_of
from reshard.hardware.machine import Machine
from reshard.hardware.options import Options, options_or_default
from reshard.ir.markers import is_inside_spmd
from reshard.layout.checks import integer
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.search import MOST_AXES
from reshard.partitioner.chooser import Chooser, Scheduler
from reshard.partitioner.report.explanation import Explanation, SearchSummary
from reshard.partitioner.schedule.schedule import Schedule
from reshard.tensor.tree import reshard
from reshard.transforms.abstract import AbstractArguments, as_specs, with_plain_arrays_placed
from reshard.transforms.budget import Budget, Chosen, SearchTask
from reshard.transforms.calls import CallSignature, flattened
from reshard.transforms.results import follows_arguments
from reshard.transforms.spmd import SpmdFunction, argnums_of

AXIS_NAMES = ("outer", "inner")
_MOST_MESHES = 3
_MOST_OTHER_CALLS = 64
T = TypeVar("T")


class _OtherCall(Exception):
    """A call has other shapes, layouts or static arguments than the layouts were chosen for."""


class AutoFunction(SpmdFunction):
    """What `auto_parallel` returns.

    Attributes:
        mesh: The mesh that it runs on.
        in_attrs: The layout of each leaf of its arguments, as a tuple of trees.
    """

    def __init__(self, budget: Budget, arguments: AbstractArguments, chosen: Chosen) -> None:
        def schedule(chooser: Chooser) -> Schedule | None:
            if not chosen.layouts.is_for(chooser):
                raise _OtherCall
            return chosen.layouts.schedule(chooser)

        options, scheduler = budget.options_for(chosen.aim), Scheduler(arguments.mesh, schedule)
        super().__init__(budget.f, budget.out_attrs, False, options, budget.donated, (), scheduler)
        self.mesh, self._budget, self._chosen = arguments.mesh, budget, chosen
        self._layouts, self.in_attrs, self._specs = arguments.laid_out(chosen.arguments)
        self._others: dict[tuple[CallSignature, bool], tuple[SpmdFunction, float]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inside_spmd():
            return super().__call__(*args, **kwargs)
        args, kwargs = self._placed(args, kwargs, reshard)
        return self._apply(SpmdFunction.__call__, args, kwargs)[0]

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Return what was chosen, and why. It needs neither arguments nor devices."""
        args, kwargs = self._placed(args if args or kwargs else self._specs, kwargs, as_specs)
        report, gap = self._apply(SpmdFunction.explain, args, kwargs)
        return attrs.evolve(
            report, choice=SearchSummary(self.mesh, gap), memory_bytes=self._budget.size
        )

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        args, kwargs = self._placed(args if args or kwargs else self._specs, kwargs, as_specs)
        return self._apply(SpmdFunction.lower, args, kwargs)[0]

    def _apply(
        self, method: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[T, float]:
        """Apply a method to the function that has this call's layouts. Also return their gap."""

        def key() -> tuple[CallSignature, bool]:
            # A host may explain or lower a call by itself, and must then wait for no other.
            is_shared = method is SpmdFunction.__call__ and jax.distributed.is_initialized()
            return flattened(args, kwargs, follows_arguments(self._budget.out_attrs))[0], is_shared

        if not (other := self._others and self._others.get(key())):
            with contextlib.suppress(_OtherCall):
                return method(self, *args, **kwargs), self._chosen.gap
            if len(self._others) >= _MOST_OTHER_CALLS:
                del self._others[next(iter(self._others))]
            other = self._others[key()] = self._for_other(*key(), args, kwargs)
        return method(other[0], *args, **kwargs), other[1]

    def _for_other(
        self, call: CallSignature, is_shared: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[SpmdFunction, float]:
        """Reuse the chosen layouts if the call then fits the budget, or else search again."""
        budget = self._budget

        def function(chosen: Chosen) -> SpmdFunction:
            options = budget.options_for(chosen.aim)
            scheduler = Scheduler(self.mesh, chosen.layouts.schedule)
            return SpmdFunction(
                budget.f, budget.out_attrs, False, options, budget.donated, (), scheduler
            )

        kept = function(self._chosen)
        estimate = kept.explain(*args, **kwargs).peak_bytes
        lower = functools.partial(kept.lower, *args, **kwargs)
        if estimate <= budget.size and budget.held(estimate, self.mesh, lower) <= budget.size:
            return kept, 1.0
        try:
            chosen = budget.choose(
                [SearchTask(call, self.mesh)],
                lambda one: function(one).lower(*args, **kwargs),
                is_shared,
            )
        except ValueError as refusal:
            raise ValueError(
                "This call has other shapes, layouts or static arguments than auto_parallel was "
                f"given. Call auto_parallel with these to have their layouts chosen too. {refusal}"
            ) from None
        return function(chosen), chosen.gap

    def _placed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], place: Callable[..., list[Any]]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An argument that was positional when the layouts were chosen may come by its name."""
        names = self._parameters[len(args) : len(self._specs)]
        args += tuple(map(kwargs.pop, itertools.takewhile(kwargs.__contains__, names)))
        return with_plain_arrays_placed(args, self._layouts, place), kwargs

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()


def auto_parallel(
    f: Callable[..., Any],
    args: Sequence[Any],
    mesh: ProcessMesh | jax.sharding.Mesh | int,
    *,
    memory_bytes: int | None = None,
    in_attrs: Any = None,
    out_attrs: Any = None,
    donate_argnums: int | Sequence[int] = (),
    options: Options | None = None,
    time_limit: float = 120,
) -> AutoFunction:
    """Return `f` as an `spmd` function, with the fastest layouts whose peak memory fits.

    Args:
        f: Ordinary JAX code.
        args: Its positional arguments. Only their shapes and dtypes are read, so they may be
            `jax.ShapeDtypeStruct`s, and no devices are needed.
        mesh: The mesh, or a number of devices for which to choose one.
        memory_bytes: The most that a device may hold. By default it is the machine's memory.
            If it is given and JAX has the devices, the choice is compiled to check it.
        in_attrs: The layouts that are decided already: a tuple of trees with None for the others,
            or `Rules` for the paths that they match, which begin with the names of parameters.
        out_attrs: As for `spmd`. With `like(n)`, a state comes back as it went in.
        donate_argnums: As for `spmd`. What is donated counts once against the budget.
        options: The machine to choose for, and how moves are planned.
        time_limit: After so many seconds, the search ends with the best that it has found.
    """
    if not callable(f):
        raise TypeError(f"auto_parallel takes a function, got {f!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args is a tuple of the function's arguments, got a {type(args).__name__}."
        )
    if not isinstance(time_limit, numbers.Real) or not float(time_limit) > 0:
        raise ValueError(f"time_limit is in seconds and above 0, got {time_limit!r}.")
    options, donated = options_or_default(options), argnums_of(donate_argnums, "donate_argnums")
    if memory_bytes is not None:
        machine = attrs.evolve(options.machine, memory_bytes=_whole(memory_bytes))
        options = attrs.evolve(options, machine=machine)
    budget = Budget(f, out_attrs, donated, options, time_limit, memory_bytes is not None)
    tried = [AbstractArguments(f, args, in_attrs, one) for one in _meshes(mesh, options.machine)]
    built: list[tuple[Chosen, AutoFunction]] = []

    def function(chosen: Chosen) -> AutoFunction:
        """Return the function of a choice. The last is kept, since its check has compiled it."""
        if not built or built[-1][0] != chosen:
            built[:] = [(chosen, AutoFunction(budget, tried[chosen.number], chosen))]
        return built[-1][1]

    tasks = [SearchTask(one.call, one.mesh, one.undecided) for one in tried]
    return function(budget.choose(tasks, lambda chosen: function(chosen).lower()))


def _whole(size: Any) -> int:
    """Return a size as an integer, although it may be written as `16e9`."""
    return integer(
        int(size) if isinstance(size, float) and 1 <= size < np.inf else size, "memory_bytes", 1
    )


def _meshes(given: Any, machine: Machine) -> Iterator[ProcessMesh]:
    """Yield the meshes to try. For a count, the inner axis is a host or a part of one."""
    if isinstance(given, jax.sharding.Mesh):
        given = ProcessMesh.from_jax(given)
    if isinstance(given, ProcessMesh):
        if sum(length > 1 for length in given.shape) > MOST_AXES:
            raise ValueError(
                f"auto_parallel takes up to {MOST_AXES} mesh axes that are longer than 1, got the "
                f"shape {given.shape}. Join some of them, or give only the number of devices."
            )
        yield given
        return
    count = integer(given, "mesh, unless it is a ProcessMesh,", 1)
    host = min(links_of(ProcessMesh(range(count)), machine).devices_per_host, count)
    sizes = [n for n in range(host, 1, -1) if count % n == host % n == 0 and n < count]
    # On one host, a mesh and its transpose are as good.
    sizes = [n for n in sizes if host < count or n * n >= count][:_MOST_MESHES]
    for size in sizes or [count]:
        yield ProcessMesh(np.arange(count).reshape(-1, size), AXIS_NAMES)
