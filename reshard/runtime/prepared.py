"""`PreparedMove`: the routes, waves and programs that move some tensors, ready to be run often."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.sharding import Sharding

from reshard.collectives.barriers import run_after
from reshard.devices.arrays import copy_of, host_memory_of, is_traced, with_sharding
from reshard.devices.hosts.agreement import Agreement, agreement_on
from reshard.devices.hosts.facts import Fact, option_facts
from reshard.devices.meshes import storage_sharding
from reshard.devices.programs import per_device
from reshard.functions.adapter import as_written
from reshard.functions.base import ReshardFunction
from reshard.functions.registry import Registry
from reshard.functions.step import Move
from reshard.hardware.options import Options, options_or_default
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.route import Route
from reshard.planner.routing import PlanContext, SpecPairs, route_by, route_of, routes_of
from reshard.planner.waves import Wave, form_waves
from reshard.runtime.actions import ActionList, Buffers, Copy, Finish, Wait
from reshard.runtime.donation import Donation
from reshard.runtime.per_device import settled
from reshard.runtime.program import ArrayFunction
from reshard.runtime.runner import Runner
from reshard.runtime.wave_programs import OneProgram, WavePrograms, crosses_devices, programs_of
from reshard.utils.caches import cached
from reshard.utils.units import quoted


class Handover(NamedTuple):
    """How a move takes its sources and hands over its results, beyond their layouts.

    Attributes:
        shardings: The very sharding of each result. By default, it is that of its storage.
        offloaded: The tensors that start or end in host memory. They visit their devices one at
            a time.
    """

    shardings: tuple[Sharding, ...] = ()
    offloaded: frozenset[int] = frozenset()


_PLAINLY = Handover()


class PreparedMove:
    """Whatever can be checked without running is checked when one is made.

    Args:
        agreement: What several hosts compare before each run.
    """

    def __init__(
        self,
        routes: Sequence[Route],
        options: Options,
        handover: Handover = _PLAINLY,
        agreement: Agreement | None = None,
    ) -> None:
        self.agreement = agreement
        self.routes, self.options, self.handover = routes, options, handover
        self._waves: list[tuple[list[int], Wave, WavePrograms]] = []
        """Those that have something to do, each with the numbers of its tensors."""
        self._staying: list[int] = []
        """The tensors that are in their layouts, but may need another sharding or memory."""
        actions, results = ActionList(len(routes)), [*range(len(routes))]
        for numbers, wave in form_waves(routes, options, handover.offloaded):
            if wave.routes[0].source == wave.routes[0].target:
                self._staying += numbers
                continue
            for number, buffer in zip(numbers, self._add(actions, numbers, wave), strict=True):
                results[number] = buffer
        self.runner = Runner(actions, results, "reshard")
        self.only_program: ArrayFunction | None = None
        """What does all of the work for a single tensor, if one program does."""
        if len(routes) == len(self._waves) == 1 and not agreement and not handover.offloaded:
            programs = self._waves[0][2]
            self.only_program = programs.program.call if isinstance(programs, OneProgram) else None

    def _add(self, actions: ActionList, numbers: list[int], wave: Wave) -> Buffers:
        """Add the actions of a wave, and return the buffers of its results."""
        given, is_offloaded = self.handover.shardings, numbers[0] in self.handover.offloaded
        pairs = zip(numbers, wave.routes, strict=True)
        shardings = [given[n] if given else storage_sharding(route.result) for n, route in pairs]
        on_devices = (
            [one.with_memory_kind("device") for one in shardings] if is_offloaded else shardings
        )
        programs = programs_of(wave, tuple(on_devices))
        self._waves.append((numbers, wave, programs))
        results = programs.add_to(
            actions, actions.add(Copy(None), numbers, 1) if is_offloaded else numbers
        )
        if is_offloaded:
            results = actions.add(Copy(host_memory_of(shardings[0])), results, 1)
        if is_offloaded or self.options.max_scratch_bytes is not None:
            actions.add(Wait(), results)
        is_reported = wave.routes[0].chunking and crosses_devices(wave.routes[0])
        size = 0 if is_reported else sum(route.target.block_bytes for route in wave.routes)
        actions.add(Finish(tuple(numbers), size), results)
        return results

    def run(self, storages: Sequence[Array], donation: Donation | None = None) -> list[Array]:
        """Return the moved storages. They share no memory with sources that are not donated."""
        if any(map(is_traced, storages)):
            if self.agreement:
                self.agreement.check_once()
            return self._traced(storages)
        if self.agreement is None:
            return self._run(storages, donation)
        return self.agreement.run(functools.partial(self._run, storages, donation))

    def _run(self, storages: Sequence[Array], donation: Donation | None) -> list[Array]:
        return self.runner.run(
            self._with_staying(storages, donation), donation.replace if donation else None
        )

    def _traced(self, storages: Sequence[Array]) -> list[Array]:
        """Return the results as a part of the caller's program, which XLA orders."""
        results, backend = self._with_staying(storages, None), self.options.machine.backend
        last: tuple[Array, TensorSpec] | None = None
        for numbers, wave, programs in self._waves:
            sources = [_settled(self.routes[number], storages[number]) for number in numbers]
            if not isinstance(programs, OneProgram):
                if any(map(is_traced, sources)):
                    raise ValueError(
                        "A move between different device lists runs as several programs, so it "
                        "cannot be traced by jax.jit, vmap or scan. Call reshard outside the "
                        "jitted function."
                    )
                actions = ActionList(len(sources))
                outputs = programs.add_to(actions, range(len(sources)))
                moved: Sequence[Array] = Runner(actions, outputs, "reshard").run(sources)
            elif last and self.options.max_scratch_bytes is not None:
                moved = run_after(*last, programs.program.call, sources, backend)
            else:
                moved = programs.program.call(*sources)
            if is_traced(moved[0]) and moved[0].size:
                last = moved[0], wave.routes[0].target
            for number, result in zip(numbers, moved, strict=True):
                results[number] = result
        return results

    def _with_staying(self, storages: Sequence[Array], donation: Donation | None) -> list[Array]:
        results = list(storages)
        for number in self._staying:
            results[number] = self._handed_over(storages[number], number, donation)
        return results

    def _handed_over(self, source: Array, number: int, donation: Donation | None) -> Array:
        """Return the result for a tensor that is in its layout already."""
        if is_traced(source):
            return source
        sharding = self.handover.shardings[number] if self.handover.shardings else source.sharding
        result = with_sharding(source, sharding)
        if source.sharding.memory_kind != sharding.memory_kind:
            if donation:
                donation.replace([number], [result.block_until_ready()])
            return result
        return result if donation and donation.takes(number) else copy_of(result)


@cached(256)
def prepare(
    names: tuple[str, ...],
    ends: SpecPairs,
    options: Options,
    now: PlanContext,
    handover: Handover = _PLAINLY,
) -> PreparedMove:
    """Return the move of named tensors."""
    with _agreement(names, ends, options, now.registry.functions) as agreement:
        return PreparedMove(routes_of(names, ends, options, now), options, handover, agreement)


@cached(256)
def prepare_one(
    source: TensorSpec,
    target: TensorDistAttr | str,
    options: Options | None,
    registry: Registry,
) -> PreparedMove:
    """Return the move of one tensor. Its key is the arguments as typed, which are quick to hash."""
    end = with_layout(source, as_dist_attr(target, source.process_mesh))
    move = Move(source, end, options_or_default(options))
    with _agreement([""], ((source, end),), move.options, registry.functions) as agreement:
        route = route_of(move, PlanContext(registry, jax.distributed.is_initialized()))
        return PreparedMove([route], move.options, agreement=agreement)


def prepare_step(function: ReshardFunction, move: Move, now: PlanContext) -> PreparedMove:
    """Return the move by one function. One that has no hash is compiled every time."""
    prepare = _prepare_step if isinstance(function, Hashable) else _prepare_step.__wrapped__
    return prepare(function, move, now)


@cached(256)
def _prepare_step(function: ReshardFunction, move: Move, _: PlanContext) -> PreparedMove:
    with _agreement([""], ((move.source, move.target),), move.options, [function]) as agreement:
        return PreparedMove([route_by(function, move)], move.options, agreement=agreement)


@contextlib.contextmanager
def _agreement(
    names: Sequence[str], ends: SpecPairs, options: Options, functions: Sequence[ReshardFunction]
) -> Iterator[Agreement | None]:
    """Give what hosts compare. One that cannot prepare the move compares it before it raises."""

    def facts() -> Iterator[Fact]:
        yield "the call", "a move"
        yield "the number of tensors to move", str(len(names))
        for number, (name, (source, target)) in enumerate(zip(names, ends, strict=True)):
            tensor = quoted(name)
            yield f"which tensor is number {number}", tensor
            yield f"the type of {tensor}", f"{source.dtype}{list(source.shape)}"
            yield (
                f"the layout of {tensor}",
                f"{source.dist_attr} on {source.process_mesh.mesh.tolist()}",
            )
            yield (
                f"the target of {tensor}",
                f"{target.dist_attr} on {target.process_mesh.mesh.tolist()}",
            )
        yield from option_facts(options)
        yield (
            "the reshard functions",
            ", ".join(type(as_written(function)).__name__ for function in functions),
        )

    agreement = agreement_on((spec.process_mesh for pair in ends for spec in pair), facts)
    try:
        yield agreement
    except (TypeError, ValueError):
        if agreement:
            agreement.check()
        raise


def _settled(route: Route, storage: Array) -> Array:
    if not (is_traced(storage) and route.keeps_what_it_sends):
        return storage
    source, settle = route.source, functools.partial(settled, route)
    return per_device(settle, source.process_mesh, source, source)(storage)
