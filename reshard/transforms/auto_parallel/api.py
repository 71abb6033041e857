"""`auto_parallel`: checks its arguments, and then searches for a plan or reads one."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np

from reshard.hardware.links import links_of
from reshard.hardware.machine import Machine
from reshard.hardware.options import Options, options_or_default
from reshard.layout.checks import integer
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.search import MOST_AXES
from reshard.transforms.auto_parallel.abstract import AbstractArguments
from reshard.transforms.auto_parallel.budget import Budget
from reshard.transforms.auto_parallel.chosen import Chosen
from reshard.transforms.auto_parallel.function import AutoFunction, LastBuilt
from reshard.transforms.auto_parallel.loading import loaded
from reshard.transforms.auto_parallel.planned import compiled_peak, planned_function
from reshard.transforms.auto_parallel.step import AXIS_NAMES, SearchTask, Step
from reshard.transforms.calls import with_static
from reshard.transforms.spmd import argnums_of

_MOST_MESHES = 3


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
    stages: int | None = None,
    recompute: bool = True,
    jax_compatible: bool = False,
    plan: str | os.PathLike[str] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> AutoFunction:
    """Return `f` as a parallel function, with the fastest plan whose peak memory fits.

    It chooses the layouts, what to recompute, the count of a `microbatched` that has none, and
    whether to run a pipeline.

    Args:
        f: Ordinary JAX code.
        args: Its positional arguments. Only their shapes and dtypes are read, so they may be
            `jax.ShapeDtypeStruct`s, and no devices are needed.
        mesh: The mesh, or a number of devices for which to choose one.
        memory_bytes: The most that a device may hold. By default it is the machine's memory.
            If JAX has the devices, the plan is compiled to check it.
        in_attrs: The layouts that are decided already: a tuple of trees with None for the others,
            or `Rules` for the paths that they match, which begin with the names of parameters.
        out_attrs: As for `spmd`. With `like(n)`, a state comes back as it went in.
        donate_argnums: As for `spmd`. What is donated counts once against the budget.
        options: The machine to choose for, and how moves are planned.
        time_limit: After so many seconds, the search ends with the best that it has found.
        stages: The number of pipeline stages. None chooses it, and 1 means no pipeline.
        recompute: Whether the backward pass may compute values again, or fetch them from the host.
        jax_compatible: Lay arguments and results out only as a `NamedSharding` can say.
        plan: The path of a file from `save_plan`, to use in place of a search.
        static_argnums: As for `spmd`.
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
    for name, flag in {"recompute": recompute, "jax_compatible": jax_compatible}.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} is True or False, got {flag!r}.")
    static = argnums_of(static_argnums, "static_argnums")
    step = Step(
        f,
        out_attrs,
        donated,
        static,
        options,
        bool(recompute),
        bool(jax_compatible),
        None if stages is None else integer(stages, "stages", 1),
    )
    budget, given = (
        Budget(step, time_limit, memory_bytes is not None),
        with_static((*args,), static),
    )

    def arguments_on(one: ProcessMesh) -> AbstractArguments:
        return AbstractArguments(f, given, in_attrs, one, step.is_plain)

    meshes = [*_meshes(mesh, options.machine)]
    if plan is not None:
        is_count = not isinstance(mesh, ProcessMesh | jax.sharding.Mesh)
        return loaded(plan, budget, meshes[0], is_count, arguments_on)
    tried = {one: arguments_on(one) for one in meshes}
    tasks = [SearchTask(one.call, one.mesh, one.undecided) for one in tried.values()]
    function = LastBuilt(lambda chosen: planned_function(step, chosen, True))

    def arguments_of(chosen: Chosen) -> AbstractArguments:
        return tried[meshes[0] if chosen.pipeline else chosen.mesh]

    def peak_of(chosen: Chosen) -> int:
        return compiled_peak(function(chosen), *arguments_of(chosen).laid_out(chosen)[2])

    chosen = budget.choose(tasks, peak_of)
    return AutoFunction(budget, arguments_of(chosen), chosen, function(chosen))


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
