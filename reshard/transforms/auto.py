"""`auto_parallel`: an `spmd` function whose layouts are all chosen, within a budget of memory."""

from __future__ import annotations

import itertools
import json
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np

from reshard.garbage import without_collection
from reshard.hosts.agreement import exchanged, hosts_of
from reshard.layout.checks import integer
from reshard.layout.mesh import ProcessMesh
from reshard.links import links_of
from reshard.machine import Machine
from reshard.options import Options, options_or_default
from reshard.progress import step_bar
from reshard.propagation.auto.layouts import ChosenLayouts
from reshard.propagation.auto.outcome import Outcome, outcome_of
from reshard.propagation.auto.search import MOST_AXES
from reshard.propagation.choosing import Scheduler
from reshard.propagation.markers import is_inside_spmd
from reshard.propagation.report.explanation import Choice, Explanation, table_of_values
from reshard.propagation.traced import Traced
from reshard.transforms.abstract import AbstractArguments, as_specs, with_plain_arrays_placed
from reshard.transforms.flat_function import FlatFunction, parameters_of
from reshard.transforms.spmd import SpmdFunction, argnums_of
from reshard.tree import reshard
from reshard.units import format_bytes

AXIS_NAMES = ("outer", "inner")


class AutoFunction(SpmdFunction):
    """What `auto_parallel` returns.

    Attributes:
        mesh: The mesh that it runs on.
        in_attrs: The layout of each leaf of its arguments, as a tuple of trees.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        out_attrs: Any,
        options: Options,
        donate_argnums: tuple[int, ...],
        arguments: AbstractArguments,
        outcome: Outcome,
    ) -> None:
        scheduler = Scheduler(arguments.mesh, outcome.layouts.schedule)
        super().__init__(f, out_attrs, False, options, donate_argnums, (), scheduler)
        self.mesh, self._gap = arguments.mesh, outcome.gap
        self.in_attrs = arguments.in_attrs(outcome.arguments)
        self._layouts, self._parameters = arguments.by_path(outcome.arguments), parameters_of(f)
        self._specs = arguments.placed(outcome.arguments)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_inside_spmd():
            args, kwargs = self._placed(args, kwargs, reshard)
        return super().__call__(*args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Return what was chosen, and why. It needs neither arguments nor devices."""
        args, kwargs = self._placed(args if args or kwargs else self._specs, kwargs, as_specs)
        return attrs.evolve(super().explain(*args, **kwargs), choice=Choice(self.mesh, self._gap))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        args, kwargs = self._placed(args if args or kwargs else self._specs, kwargs, as_specs)
        return super().lower(*args, **kwargs)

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
    budget, deadline = options.machine.memory_bytes, time.monotonic() + time_limit
    tried = [AbstractArguments(f, args, in_attrs, one) for one in _meshes(mesh, options.machine)]

    outcomes = []
    with without_collection(), step_bar("Choosing layouts", "solve") as on_solve:
        for number, arguments in enumerate(tried):
            flat = FlatFunction(f, out_attrs, arguments.call, donated, arguments.undecided)
            traced = Traced(flat, arguments.call.arguments, False, options)
            share = (deadline - time.monotonic()) / (len(tried) - number)
            task = traced, arguments.mesh, arguments.undecided, flat.follows, flat.donated
            outcomes.append(outcome_of(*task, flat.names(), options, share, on_solve))
    best = min(range(len(tried)), key=lambda n: outcomes[n].rank(budget))
    outcome, refusal = outcomes[best], _refusal(outcomes[best], budget)
    # Under a time limit, hosts may end with different layouts.
    text = json.dumps([best, refusal, outcome.arguments, outcome.layouts, outcome.gap])
    hosts = hosts_of([tried[0].mesh]) if jax.distributed.is_initialized() else ()
    best, refusal, *chosen = json.loads(exchanged(text, hosts, "auto_parallel")[0])
    if refusal:
        raise ValueError(refusal)
    outcome = outcome._replace(
        arguments=chosen[0], layouts=ChosenLayouts(*chosen[1]), gap=chosen[2]
    )
    return AutoFunction(f, out_attrs, options, donated, tried[best], outcome)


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


_MOST_MESHES = 3


def _refusal(outcome: Outcome, budget: int) -> str:
    report = outcome.report
    if report.peak_bytes <= budget:
        return ""
    return (
        f"No layouts were found that fit into {format_bytes(budget)} per device. The least is "
        f"{format_bytes(report.peak_bytes)} (memory_bytes={report.peak_bytes}), of which the most "
        f"is held by:\n{table_of_values(report.live)}\n"
        "Use more devices, a smaller batch, jax.checkpoint, or donate_argnums for the state."
    )
