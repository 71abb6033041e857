"""The combiner: which tensors run as one program, and which of their steps share a collective."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from reshard.options import Options
from reshard.planner.plan import Step, TensorPlan

DEPARTURE, CROSSING, ARRIVAL = range(3)
"""The legs of a move: on the source's mesh, between meshes, and on the target's."""


class Batch(NamedTuple):
    """Steps that run as one, each with the number of its tensor in the wave."""

    leg: int
    members: tuple[tuple[int, Step], ...]


@attrs.frozen(cache_hash=True)
class Wave:
    """Plans between the same two meshes that run together. Equal waves share compiled code."""

    plans: tuple[TensorPlan, ...]

    @property
    def scratch_bytes(self) -> int:
        if len(self.plans) == 1:
            return self.plans[0].scratch_bytes
        return sum(map(_shared_scratch, self.plans))

    @functools.cached_property
    def batches(self) -> tuple[Batch, ...]:
        batches = []
        for leg in (DEPARTURE, CROSSING, ARRIVAL):
            queues = [
                collections.deque(step for step in plan.steps if _leg(plan, step) == leg)
                for plan in self.plans
            ]
            while any(queues):
                for number, queue in enumerate(queues):
                    while queue and (len(queues) == 1 or _key(queue[0]) is None):
                        batches.append(Batch(leg, ((number, queue.popleft()),)))
                if any(queues):
                    # The longest route goes first, so that its later steps can join the others.
                    key = _key(max(queues, key=_shared_steps)[0])
                    ready = [(n, q) for n, q in enumerate(queues) if q and _key(q[0]) == key]
                    batches.append(Batch(leg, tuple((n, q.popleft()) for n, q in ready)))
        return tuple(batches)


def form_waves(plans: Sequence[TensorPlan], options: Options) -> Iterator[tuple[list[int], Wave]]:
    """Yield waves that keep to the options' limits, each with the numbers of its plans."""
    for family in _families(plans):
        filled = _filled(family, plans, options)
        for kinds, run in itertools.groupby(filled, lambda group: {plans[n] for n in group}):
            groups = list(run)
            if len(kinds) == 1:
                # Shared out evenly, equal tensors make equal waves, which are compiled once.
                groups = [part.tolist() for part in np.array_split(np.hstack(groups), len(groups))]
            for members in groups:
                yield members, Wave(tuple(plans[number] for number in members))


def _filled(
    family: list[int], plans: Sequence[TensorPlan], options: Options
) -> Iterator[list[int]]:
    """Cut a family into runs, each as long as the limits allow."""
    members: list[int] = []
    counts: collections.Counter[Hashable] = collections.Counter()
    sizes: collections.Counter[Hashable] = collections.Counter()
    scratch, limit = 0, options.max_scratch_bytes
    for number in family:
        loads, need = _loads(plans[number]), _shared_scratch(plans[number])
        full = (limit is not None and scratch + need > limit) or any(
            counts[key] >= options.combine_count or sizes[key] + size > options.combine_bytes
            for key, size in loads.items()
        )
        if members and full:
            yield members
            members, scratch = [], 0
            counts.clear()
            sizes.clear()
        members.append(number)
        counts.update(loads.keys())
        sizes.update(loads)
        scratch += need
    yield members


def _families(plans: Sequence[TensorPlan]) -> list[list[int]]:
    """Group the plans that could share a collective, directly or through others.

    Equal plans stand side by side, so that the waves of a model's layers come out equal.
    """
    alike: dict[TensorPlan, list[int]] = collections.defaultdict(list)
    for number, plan in enumerate(plans):
        alike[plan].append(number)
    alone: list[list[int]] = []
    families: list[tuple[set[Hashable], list[int]]] = []
    for plan, numbers in alike.items():
        meshes = plan.source.process_mesh, plan.target.process_mesh
        keys: set[Hashable] = {(meshes, key) for key in _loads(plan)}
        if not keys:
            alone += [[number] for number in numbers]
            continue
        related = [family for family in families if family[0] & keys]
        families = [family for family in families if not family[0] & keys]
        earlier = [number for _, members in related for number in members]
        families.append((keys.union(*(other for other, _ in related)), earlier + numbers))
    return [members for _, members in families] + alone


@functools.lru_cache(maxsize=2048)
def _loads(plan: TensorPlan) -> dict[Hashable, int]:
    """Return the result bytes that a plan adds to each kind of bucket."""
    options = plan._options
    if not plan.steps or plan._chunking or not options.combine_count:
        return {}
    if not any(step.rounds for step in plan.steps):
        # Small local steps share a program too, which saves a dispatch for each.
        size = plan.target.block_bytes
        return {"local": size} if size <= options.combine_bytes else {}
    loads: collections.Counter[Hashable] = collections.Counter()
    for step in plan.steps:
        if (key := _key(step)) is not None:
            loads[key] += step._edge.target.block_bytes
    return dict(loads)


@functools.lru_cache(maxsize=4096)
def _key(step: Step) -> Hashable | None:
    """Return what steps must agree on to share a collective, or None if this one cannot."""
    move = step._move
    if not step._stock or not step.rounds or move.target.block_bytes > move.options.combine_bytes:
        return None
    return step._stock._collective(move), move.source.dtype


def _shared_steps(queue: Sequence[Step]) -> int:
    return sum(_key(step) is not None for step in queue)


def _shared_scratch(plan: TensorPlan) -> int:
    """Return a plan's scratch in a wave, where payloads and results are copied into buckets."""
    edges = [step._edge for step in plan.steps if step.rounds]
    copies = (e.source.block_bytes + e.target.block_bytes + e.cost.received_bytes for e in edges)
    return plan.scratch_bytes + max(copies, default=0)


def _leg(plan: TensorPlan, step: Step) -> int:
    if step.source.process_mesh != step.target.process_mesh:
        return CROSSING
    return DEPARTURE if step.source.process_mesh == plan.source.process_mesh else ARRIVAL
