"""Arrays that go from mesh to mesh together: between two tasks, or to and from the caller."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence

import attrs
import jax

from reshard.devices.meshes import has_devices_for, jax_mesh, storage_sharding
from reshard.hardware.options import Options
from reshard.layout.mesh import ProcessMesh
from reshard.pipelines.dividing.stage_graphs import Message
from reshard.pipelines.tasks import Held, StageTasks
from reshard.planner.routing import SpecPairs, context, routes_of
from reshard.planner.waves import Wave, form_waves
from reshard.runtime.actions import ActionList, Buffers, Put
from reshard.runtime.wave_programs import WavePrograms, programs_of
from reshard.utils import compat


@attrs.frozen(eq=False)
class Moves:
    """Some moves, as the planner has them."""

    ends: SpecPairs
    options: Options

    @functools.cached_property
    def _waves(self) -> list[tuple[list[int], Wave]]:
        routes = routes_of([""] * len(self.ends), self.ends, self.options, context())
        return [*form_waves(routes, self.options)]

    @functools.cached_property
    def seconds(self) -> float:
        return sum(wave.seconds for _, wave in self._waves)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return max(
            (sum(route.scratch_bytes for route in w.routes) for _, w in self._waves), default=0
        )

    @functools.cached_property
    def _programs(self) -> list[WavePrograms]:
        return [
            programs_of(wave, tuple(storage_sharding(route.result) for route in wave.routes))
            for _, wave in self._waves
        ]

    def add_to(self, actions: ActionList, sources: Iterable[int]) -> Buffers:
        buffers = [*sources]
        for (numbers, _), programs in zip(self._waves, self._programs, strict=True):
            moved = programs.add_to(actions, [buffers[number] for number in numbers])
            for number, buffer in zip(numbers, moved, strict=True):
                buffers[number] = buffer
        return (*buffers,)


@attrs.frozen(eq=False)
class StageTransfer:
    """What one task sends to one of another stage."""

    messages: Sequence[Message]
    reads: Sequence[Held]
    writes: Sequence[Held]
    moves: Moves

    @property
    def source(self) -> int:
        return self.messages[0].source

    @property
    def target(self) -> int:
        return self.messages[0].target

    @functools.cached_property
    def is_direct(self) -> bool:
        """Whether each device copies its block to its counterpart, while both go on computing.

        Any other transfer is a collective, for which both stages stop.
        """
        old, new = (spec.process_mesh for spec in self.moves.ends[0])
        is_alike = old.shape == new.shape and all(
            a.placements == b.placements for a, b in self.moves.ends
        )
        return is_alike and _can_put(old, new, self.moves.options)

    def add_to(self, actions: ActionList, sources: Iterable[int]) -> Buffers:
        if not self.is_direct:
            return self.moves.add_to(actions, sources)
        shardings = tuple(storage_sharding(target) for _, target in self.moves.ends)
        return actions.add(Put(shardings), sources, len(shardings))


def _can_put(old: ProcessMesh, new: ProcessMesh, options: Options) -> bool:
    if not jax.distributed.is_initialized() or not (has_devices_for(old) and has_devices_for(new)):
        topology = options.topology
        return options.machine.backend.overlaps or not topology.devices_per_host
    olds, news = ({d.process_index for d in jax_mesh(mesh).devices.flat} for mesh in (old, new))
    is_across = olds.isdisjoint(news) and compat.can_put_between_hosts(jax.default_backend())
    return is_across or len(olds | news) == 1


def transfers_of(stages: Sequence[StageTasks], options: Options) -> list[StageTransfer]:
    """Group the messages by the task that sends them and the first that reads them."""
    groups: dict[object, list[tuple[Message, Held, Held]]] = collections.defaultdict(list)
    for stage in stages:
        readers = {held: key for key, task in [*stage.tasks.items()][::-1] for held in task.reads}
        for message, held in stage.received.items():
            if held in readers or held in stage.sent.values():
                key = message.source, message.target, message.sender, readers.get(held)
                groups[key].append((message, stages[message.source].sent[message], held))
    found = []
    for group in groups.values():
        messages, reads, writes = zip(*group, strict=True)
        ends = tuple((old.spec, new.spec) for _, old, new in group)
        found.append(StageTransfer(messages, reads, writes, Moves(ends, options)))
    return found
