"""`PreparedMove`: the routes, waves and programs that move some tensors, ready to be run often."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding

from reshard.devices import compat
from reshard.devices.arrays import copy_of, host_memory_of, in_memory, with_sharding
from reshard.devices.hosts.agreement import Agreement, agreement_on
from reshard.devices.hosts.facts import Fact, option_facts
from reshard.devices.meshes import jax_mesh, local_devices, partition_spec, storage_sharding
from reshard.functions.base import ReshardFunction
from reshard.functions.registry import Registry
from reshard.functions.step import Move
from reshard.hardware.options import Options, options_or_default
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr
from reshard.layout.spec import TensorSpec, with_layout
from reshard.planner.route import Route
from reshard.planner.routing import PlanContext, SpecPairs, route_by, route_of, routes_of
from reshard.planner.waves import Wave, form_waves
from reshard.runtime.crossing import Crossing
from reshard.runtime.donation import Donation
from reshard.runtime.program import Program, program_of, trace_foreign_steps
from reshard.utils.caches import cached
from reshard.utils.progress import progress_bar
from reshard.utils.units import quoted

_LONG_MOVE_BYTES = 32 << 20


class Handover(NamedTuple):
    """How a move takes its sources and hands over its results, beyond their layouts.

    Attributes:
        shardings: The very sharding of each result. By default, it is that of its storage.
        offloaded: The tensors that start or end in host memory. They visit their devices one at
            a time.
        waits_for_sends: Whether a host that only sends waits until it has. It gets no result to
            wait for, and could otherwise run far ahead of the links.
        shares_memory: Whether a tensor that is in its layout already is handed on without a copy.
    """

    shardings: tuple[Sharding, ...] = ()
    offloaded: frozenset[int] = frozenset()
    waits_for_sends: bool = False
    shares_memory: bool = False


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
        self.waves: list[tuple[list[int], Wave, Program]] = []
        """Those that have something to do, each with the numbers of its tensors."""
        self.staying: list[int] = []
        """The tensors that are in their layouts, but may need another sharding or memory."""
        for numbers, wave in form_waves(routes, options, handover.offloaded):
            if wave.routes[0].source != wave.routes[0].target:
                self.waves.append((numbers, wave, self._program(numbers, wave)))
                trace_foreign_steps(wave)
            else:
                self.staying += numbers
        self.bytes = sum(_written_bytes(wave) for _, wave, _ in self.waves)
        self.is_long = self.bytes > _LONG_MOVE_BYTES
        """Whether it is worth a progress bar."""
        self.only_program: Program | None = None
        """What does all of the work for a single tensor, if one program does."""
        is_single = len(routes) == len(self.waves) == 1 and not agreement
        if is_single and not isinstance(self.waves[0][2], Crossing):
            self.only_program = self.waves[0][2]

    def _program(self, numbers: list[int], wave: Wave) -> Program:
        if not self.handover.shardings:
            return program_of(wave, tuple(storage_sharding(r.result) for r in wave.routes))
        shardings = tuple(self.handover.shardings[number] for number in numbers)
        if numbers[0] not in self.handover.offloaded:
            return program_of(wave, shardings)
        program = program_of(wave, (shardings[0].with_memory_kind("device"),))

        def by_way_of_devices(source: Array) -> Sequence[Array]:
            (result,) = program(in_memory(source, None))
            return [in_memory(result, host_memory_of(shardings[0])).block_until_ready()]

        return by_way_of_devices

    def run(self, storages: Sequence[Array], donation: Donation | None = None) -> list[Array]:
        """Return the moved storages. They share no memory with sources that are not donated."""
        if self.agreement is None:
            return self._run(storages, donation)
        if any(isinstance(x, compat.Tracer) for x in storages):
            self.agreement.check_once()
            return self._run(storages, donation)
        return self.agreement.run(functools.partial(self._run, storages, donation))

    def _run(self, storages: Sequence[Array], donation: Donation | None) -> list[Array]:
        results, is_limited = list(storages), self.options.max_scratch_bytes is not None
        for number in self.staying:
            results[number] = self._handed_over(storages[number], number, donation)
        is_long = self.is_long and not any(isinstance(x, compat.Tracer) for x in storages)
        traced_last: tuple[Array, TensorSpec] | None = None
        with progress_bar(self.bytes, "reshard", wanted=is_long) as bar:
            for numbers, wave, program in self.waves:
                sources, route = [storages[number] for number in numbers], wave.routes[0]
                advance = functools.partial(bar.update, _written_bytes(wave) / route.chunks)
                if isinstance(program, Crossing):
                    wait = self.handover.waits_for_sends and not local_devices(
                        route.target.process_mesh
                    )
                    moved = program(*sources, on_chunk=advance, wait=wait)
                    if not route.chunking:
                        advance()
                elif is_limited and traced_last:
                    moved = _after(*traced_last, program, sources)
                else:
                    moved = program(*sources)
                    bar.update(_written_bytes(wave))
                if isinstance(moved[0], compat.Tracer):
                    traced_last = (moved[0], route.target) if moved[0].size else traced_last
                elif donation:
                    donation.replace(numbers, moved)
                elif is_limited or bar.is_shown:
                    # Waves that were only queued would all hold their scratch at once.
                    jax.block_until_ready(moved)
                for number, result in zip(numbers, moved, strict=True):
                    results[number] = result
        return results

    def _handed_over(self, source: Array, number: int, donation: Donation | None) -> Array:
        """Return the result for a tensor that is in its layout already."""
        if isinstance(source, compat.Tracer):
            return source
        sharding = self.handover.shardings[number] if self.handover.shardings else source.sharding
        result = with_sharding(source, sharding)
        if source.sharding.memory_kind != sharding.memory_kind:
            if donation:
                donation.replace([number], [result])
            return result
        is_taken = donation.takes(number) if donation else self.handover.shares_memory
        return result if is_taken else copy_of(result)


def _written_bytes(wave: Wave) -> int:
    return sum(route.target.block_bytes for route in wave.routes)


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
        yield "the reshard functions", ", ".join(type(function).__name__ for function in functions)

    agreement = agreement_on((spec.process_mesh for pair in ends for spec in pair), facts)
    try:
        yield agreement
    except (TypeError, ValueError):
        if agreement:
            agreement.check()
        raise


def _after(
    earlier: Array, spec: TensorSpec, program: Program, sources: list[Array]
) -> Sequence[Array]:
    """Run a traced wave once `earlier` is made, so that the two do not hold scratch together.

    XLA may drop a barrier before it orders a program, but must wait for a branch's condition.
    """

    def always(shard: Array) -> Array:
        first = shard[(0,) * shard.ndim]
        return lax.optimization_barrier(np.True_) | (first != 0)

    def never(*sources: Array) -> Sequence[Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(program, *sources))

    mesh, split = jax_mesh(spec.process_mesh), partition_spec(spec)
    ready = jax.shard_map(always, mesh=mesh, in_specs=split, out_specs=jax.P(), check_vma=False)
    return lax.cond(ready(earlier), program, never, *sources)
