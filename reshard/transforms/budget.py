"""Layouts for one call that keep within a budget, by the estimate and by XLA's own count."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import attrs
import jax

from reshard.devices.hosts.agreement import exchanged, hosts_of
from reshard.devices.meshes import has_devices_for, local_devices
from reshard.hardware.options import Options
from reshard.hardware.platforms import expected_platform
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import MAX_BYTES
from reshard.partitioner.auto.outcome import ChosenLayouts, Outcome, outcome_of
from reshard.partitioner.report.explanation import table_of_values
from reshard.partitioner.traced_function import TracedFunction
from reshard.planner.memory import with_least_checked
from reshard.transforms.calls import CallSignature
from reshard.transforms.flat_function import FlatFunction
from reshard.utils.garbage_collection import without_collection
from reshard.utils.progress import step_bar
from reshard.utils.units import format_bytes

_MOST_AIMS = 3
"""How often the search runs for a budget, each time lower by what XLA took beyond the estimate."""


class Chosen(NamedTuple):
    """What a search ends with. It holds only numbers and text, so that hosts can share it.

    Attributes:
        number: Which of the searched calls it is for.
        arguments: The layout of each array of that call.
        aim: The memory that it was searched for, on which the quick solver's schedule depends.
    """

    number: int
    arguments: Sequence[str]
    layouts: ChosenLayouts
    gap: float
    aim: int


class SearchTask(NamedTuple):
    """A call on a mesh, with the numbers of the arguments whose layouts are to be chosen."""

    call: CallSignature
    mesh: ProcessMesh
    undecided: Collection[int] = ()


@attrs.frozen
class Budget:
    """A function, with the memory that it may take: that of the machine in `options`.

    Attributes:
        is_given: Whether the user has named it. Only then is a choice compiled to check it.
    """

    f: Callable[..., Any]
    out_attrs: Any
    donated: tuple[int, ...]
    options: Options
    time_limit: float
    is_given: bool

    @property
    def size(self) -> int:
        return self.options.machine.memory_bytes

    def options_for(self, aim: int) -> Options:
        machine = attrs.evolve(self.options.machine, memory_bytes=aim)
        return attrs.evolve(self.options, machine=machine)

    def held(self, estimate: int, mesh: ProcessMesh, lower: Callable[[], Any]) -> int:
        """Return the larger of a program's estimated peak and, where it can be had, XLA's."""
        if not self.is_given or not _can_compile(mesh, self.options):
            return estimate
        if (sizes := lower().compile().memory_analysis()) is None:
            return estimate
        ends = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return max(estimate, int(ends + sizes.temp_size_in_bytes))

    def choose(
        self, tasks: Sequence[SearchTask], lower: Callable[[Chosen], Any], is_shared: bool = True
    ) -> Chosen:
        """Return the fastest choice that fits, or refuse.

        Args:
            lower: Returns the lowered program of a choice.
            is_shared: Whether all hosts make this call. Under a time limit they may end with
                different layouts, so all take those of the first.
        """

        def search(limit: int | None) -> tuple[Chosen, str]:
            # Another limit on the moves' scratch is only tried, for an error to name it.
            options = attrs.evolve(self.options, max_scratch_bytes=limit)
            trial = attrs.evolve(self, options=options, is_given=False)
            return _fitted(self if options == self.options else trial, tasks, lower, on_solve)

        with without_collection(), step_bar("Choosing layouts", "solve") as on_solve:
            chosen, refusal = with_least_checked(search, self.options.max_scratch_bytes)
        if is_shared:
            hosts = hosts_of([tasks[0].mesh]) if jax.distributed.is_initialized() else ()
            text = exchanged(json.dumps([refusal, *chosen]), hosts, "auto_parallel")[0]
            refusal, number, arguments, layouts, gap, aim = json.loads(text)
            chosen = Chosen(number, arguments, ChosenLayouts(*layouts), gap, aim)
        if refusal:
            raise ValueError(refusal)
        return chosen


def _fitted(
    budget: Budget,
    tasks: Sequence[SearchTask],
    lower: Callable[[Chosen], Any],
    on_solve: Callable[[], object],
) -> tuple[Chosen, str]:
    """Return a choice, and why it is refused, if it is."""
    end, traces = time.monotonic() + budget.time_limit, []
    for call, _, undecided in tasks:
        flat = FlatFunction(budget.f, budget.out_attrs, call, budget.donated, undecided)
        traced = TracedFunction(flat, call.arguments, False, budget.options, call.weak)
        traces.append((flat, traced))

    def best(aim: int) -> tuple[Chosen, Outcome]:
        deadline, outcomes = max(end, time.monotonic() + budget.time_limit / 4), list[Outcome]()
        for task, (flat, traced) in zip(tasks, traces, strict=True):
            share = (deadline - time.monotonic()) / (len(tasks) - len(outcomes))
            problem = traced, task.mesh, task.undecided, flat.follows, flat.donated, flat.names()
            outcomes.append(outcome_of(*problem, budget.options_for(aim), share, on_solve))
        number, outcome = min(enumerate(outcomes), key=lambda pair: pair[1].rank(aim))
        return Chosen(number, outcome.arguments, outcome.layouts, outcome.gap, aim), outcome

    def peak(chosen: Chosen, outcome: Outcome) -> int:
        mesh = tasks[chosen.number].mesh
        return budget.held(outcome.report.peak_bytes, mesh, lambda: lower(chosen))

    size = aim = budget.size
    for _attempt in range(_MOST_AIMS):
        chosen, outcome = best(aim)
        if (estimate := outcome.report.peak_bytes) > aim:
            break
        if (held := peak(chosen, outcome)) <= size:
            return chosen, ""
        aim = max(estimate * size // held, 1)
    # Neither of these depends on the budget, so a budget of the lesser peak will be met.
    extremes = [(peak(*pair), *pair) for pair in map(best, (1, MAX_BYTES))]
    held, chosen, outcome = min(extremes, key=lambda e: (max(e[0], size), e[2].report.seconds))
    return chosen, "" if held <= size else _refusal(outcome, held, size)


def _can_compile(mesh: ProcessMesh, options: Options) -> bool:
    """Whether the devices at hand are those that the layouts are for."""
    platform = expected_platform()
    if options.machine.backend.platform != platform:
        return False
    # To count the devices starts JAX, after which it would be too late to simulate any.
    is_simulated = getattr(
        jax.config, "jax_num_cpu_devices", 0
    ) > 0 or "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if platform == "cpu" and not is_simulated and not jax.distributed.is_initialized():
        return False
    return has_devices_for(mesh) and bool(local_devices(mesh))


def _refusal(outcome: Outcome, least: int, budget: int) -> str:
    return (
        f"No layouts were found that fit into {format_bytes(budget)} per device. The least is "
        f"{format_bytes(least)} (memory_bytes={least}), of which the most "
        f"is held by:\n{table_of_values(outcome.report.live)}\n"
        "Use more devices, a smaller batch, jax.checkpoint, or donate_argnums for the state."
    )
