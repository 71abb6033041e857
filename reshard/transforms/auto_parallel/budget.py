"""A plan for one call that keeps within a budget, by the estimate and by XLA's own count."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence

import attrs
import jax

from reshard.devices.hosts.agreement import exchanged, hosts_of
from reshard.devices.meshes import has_devices_for, jax_mesh, local_devices
from reshard.hardware.platforms import expected_platform
from reshard.layout.mesh import ProcessMesh
from reshard.partitioner.auto.clock import Clock
from reshard.partitioner.report.explanation import table_of_values
from reshard.planner.memory import with_least_checked
from reshard.transforms.auto_parallel.chosen import Chosen, chosen_from
from reshard.transforms.auto_parallel.pipeline_search import FoundPipeline
from reshard.transforms.auto_parallel.step import SearchTask, Step
from reshard.transforms.auto_parallel.step_search import Found, StepSearch
from reshard.utils import compat
from reshard.utils.garbage_collection import without_collection
from reshard.utils.progress import step_bar
from reshard.utils.units import format_bytes

_MOST_AIMS = 4
"""How often the search runs for a budget, each time lower by what XLA took beyond the estimate."""
_SECONDS_TO_COMPILE = {"cpu": 0.005, "gpu": 0.02, "tpu": 0.02}
"""About how long the compiler takes for each op."""
_OVERTIME = 0.4
"""The share of the time limit by which the compiler's check may run past it."""


@attrs.frozen
class Budget:
    """A step, with the memory that it may take: that of the machine in its options.

    Attributes:
        is_given: Whether the user has named it.
    """

    step: Step
    time_limit: float
    is_given: bool

    @property
    def size(self) -> int:
        return self.step.options.machine.memory_bytes

    def needs_check(self, chosen: Chosen) -> bool:
        """Whether to compile a plan. Without a budget, that is done only if memory is short."""
        is_close = self.is_given or chosen.peak_bytes > self.size / 2
        return is_close and not chosen.is_checked and _can_compile(chosen.mesh, self.step)

    def choose(
        self,
        tasks: Sequence[SearchTask],
        compiled_peak: Callable[[Chosen], int],
        *,
        is_shared: bool = True,
        is_for_a_call: bool = False,
    ) -> Chosen:
        """Return the fastest choice that fits, or refuse.

        Args:
            compiled_peak: Returns the memory that the compiler counts for a choice.
            is_shared: Whether all hosts make this call. Under a time limit they may end with
                different plans, so all take that of the first.
            is_for_a_call: Take a simple plan if that fits, and check it whatever the time.
        """

        def search(limit: int | None) -> tuple[Chosen, str]:
            # Another limit on the moves' scratch is only tried, for an error to name it.
            step = attrs.evolve(
                self.step, options=attrs.evolve(self.step.options, max_scratch_bytes=limit)
            )
            clock = Clock(time.monotonic() + self.time_limit, on_step)
            is_real = step.options == self.step.options
            fitter = _Fitter(self, clock, compiled_peak if is_real else None, is_for_a_call)
            return fitter.fitted(StepSearch(step, tasks, clock))

        with without_collection(), step_bar("Planning the step", "plan") as on_step:
            chosen, refusal = with_least_checked(search, self.step.options.max_scratch_bytes)
        if is_shared and jax.distributed.is_initialized():
            hosts, text = hosts_of([tasks[0].mesh]), json.dumps([refusal, chosen.to_data()])
            refusal, data = json.loads(exchanged(text, hosts, "auto_parallel")[0])
            chosen = chosen_from(data)
        if refusal:
            raise ValueError(refusal)
        return chosen


@attrs.frozen
class _Fitter:
    budget: Budget
    clock: Clock
    compiled_peak: Callable[[Chosen], int] | None
    is_for_a_call: bool

    def fitted(self, search: StepSearch) -> tuple[Chosen, str]:
        """Return a choice, and why it is refused, if it is."""
        size = aim = self.budget.size
        found: Found | FoundPipeline | None
        found = search.simple(aim)[-1] if self.is_for_a_call else None
        for _ in range(_MOST_AIMS):
            found = found if found and found.peak <= aim else search.best(aim)
            if found.peak > aim:
                break
            held, chosen = self._checked(found, aim)
            if held <= size:
                return chosen, ""
            aim = max(min(found.peak * size // held, found.peak - 1), 1)
            found = found.refitted(aim, self.clock)
        # The leanest plan does not depend on the budget, so a budget of its peak will be met.
        leanest = found if found and (aim == 1 or self.clock.is_out()) else search.best(1)
        leanest = leanest.refitted(leanest.peak, self.clock)
        held, chosen = self._checked(leanest, leanest.peak)
        # What is leanest by the estimate need not be so for XLA, which may let a simple plan fit.
        is_allowed = (self.budget.step.stages or 1) == 1
        if (
            is_allowed
            and leanest.peak <= size < held
            and (simple := search.simple(size)[-1]).peak <= size
        ):
            held, chosen = min((held, chosen), self._checked(simple, size), key=lambda x: x[0])
        return chosen, "" if held <= size else self._refusal(leanest, held)

    def _checked(self, found: Found | FoundPipeline, aim: int) -> tuple[int, Chosen]:
        """Return the larger of the estimated peak and, if there is time to have it, XLA's."""
        budget = self.budget
        chosen = found.chosen(aim)._replace(is_out_of_time=self.clock.has_run_out)
        # Each host can compile only its own stages, and they check those together before a call.
        is_spread = chosen.pipeline and jax.distributed.is_initialized()
        if not self.compiled_peak or is_spread or not budget.needs_check(chosen):
            return found.peak, chosen
        seconds = found.size * _SECONDS_TO_COMPILE[budget.step.options.machine.backend.platform]
        if not self.is_for_a_call and self.clock.left + _OVERTIME * budget.time_limit < seconds:
            return found.peak, chosen
        chosen = chosen._replace(is_checked=True)
        return max(found.peak, self.compiled_peak(chosen)), chosen

    def _refusal(self, leanest: Found | FoundPipeline, least: int) -> str:
        step, limit = self.budget.step, self.budget.time_limit
        ways = ["more devices", "a smaller batch", *["donate_argnums"] * (not step.donated)]
        ways += ["recompute=True"] * (not step.can_recompute)
        ways += ["reshard.microbatched"] * (leanest.microbatches is None)
        late = f" The search was ended by time_limit={limit:g}." * self.clock.has_run_out
        return (
            f"No layouts were found that fit into {format_bytes(self.budget.size)} per device. The "
            f"least is {format_bytes(least)} (memory_bytes={least}), of which the most is held "
            f"by:\n{table_of_values(leanest.live())}\n"
            f"Use {', '.join(ways[:-1])} or {ways[-1]}.{late}"
        )


def _can_compile(mesh: ProcessMesh, step: Step) -> bool:
    """Whether the devices at hand are those that the plan is for."""
    # To count the devices starts JAX, after which it would be too late to simulate any.
    flags = os.environ.get("XLA_FLAGS", "")
    is_settled = (
        expected_platform() != "cpu"
        or compat.has_started()
        or jax.distributed.is_initialized()
        or getattr(jax.config, "jax_num_cpu_devices", 0) > 0
        or "xla_force_host_platform_device_count" in flags
    )
    if not is_settled or not has_devices_for(mesh):
        return False
    platform = jax_mesh(mesh).devices.flat[0].platform
    return platform == step.options.machine.backend.platform and bool(local_devices(mesh))
