"""Jobs packed into batches, each of which runs as a few programs, and the plan of them all."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from reshard.hardware.options import Options
from reshard.layout.spec import TensorSpec
from reshard.planner.plan import plan_move
from reshard.planner.route import Route
from reshard.planner.tree_plan import TransferPlan, tree_plan_of
from reshard.planner.waves import Wave, bucket_limits, form_waves, shared_scratch
from reshard.transfer.job_plan import JobPlan
from reshard.transfer.jobs import Job
from reshard.utils.buckets import Usage, bucketed

_MOST_INPUTS = 64
"""Past this many arrays, a program takes longer to compile than it saves in calls."""


@attrs.frozen(cache_hash=True)
class BatchPlan:
    """The plans of the jobs in a batch. Batches of one plan share their programs."""

    plans: tuple[JobPlan, ...]
    options: Options

    @functools.cached_property
    def routes(self) -> list[Route]:
        return [route for plan in self.plans for route in plan.routes]

    @functools.cached_property
    def move_options(self) -> Options:
        """The options for its moves, with what the rest leaves of the memory limit."""
        if (limit := self.options.max_scratch_bytes) is None:
            return self.options
        held = sum(plan.held_bytes for plan in self.plans)
        return attrs.evolve(self.options, max_scratch_bytes=limit - held)

    @functools.cached_property
    def waves(self) -> list[tuple[list[int], Wave]]:
        return list(form_waves(self.routes, self.move_options))

    @functools.cached_property
    def scratch_bytes(self) -> int:
        together = max if self.options.max_scratch_bytes is not None else sum
        moving = together([0, *(wave.scratch_bytes for _, wave in self.waves)])
        return moving + sum(plan.held_bytes for plan in self.plans)


class Batch(NamedTuple):
    jobs: tuple[Job, ...]
    plan: BatchPlan


def batches_of(jobs: Sequence[Job], options: Options) -> list[Batch]:
    """Return the batches in the order in which they run."""
    alike: dict[tuple[bool, JobPlan], list[Job]] = collections.defaultdict(list)
    for job in jobs:
        alike[job.is_late, job.plan].append(job)
    families: dict[object, dict[JobPlan, list[Job]]] = collections.defaultdict(dict)
    for is_late, plan in sorted(alike, key=lambda key: key[0]):
        families[is_late, _family(plan)][plan] = alike[is_late, plan]
    limits = bucket_limits(options) | {
        "count": min(options.combine_count, _MOST_INPUTS),
        "streams": 1,
    }
    shared = functools.cache(lambda plans: BatchPlan(plans, options))
    return [
        Batch(tuple(run), shared(tuple(job.plan for job in run)))
        for family in families.values()
        for run in bucketed(((jobs, _usage(plan)) for plan, jobs in family.items()), limits)
    ]


def _family(plan: JobPlan) -> object:
    """Jobs can share programs only if they run on the same devices."""
    sides = (*plan.split.departures, plan.split.arrival)
    return plan if plan.is_streamed else tuple(side.mesh.process_ids for side in sides)


def _usage(plan: JobPlan) -> Usage:
    return {
        ("bytes", None): max(plan.target.block_bytes, 1),
        ("count", None): max(len(plan.inputs), 1),
        ("scratch", None): plan.held_bytes + sum(map(shared_scratch, plan.routes)),
        ("streams", None): plan.is_streamed,
    }


def plan_of_batches(
    batches: Sequence[Batch], names: Sequence[str], data_bytes: int, options: Options
) -> TransferPlan:
    """Return the plan. A result's first move has its name, and any further ones are numbered."""
    routes: list[Route] = []
    labels: list[str] = []
    asked: dict[str, tuple[str, TensorSpec]] = {}
    waves: list[tuple[list[int], Wave]] = []
    counts: collections.Counter[str] = collections.Counter()

    def add(job: Job, route: Route) -> None:
        counts[name := names[job.result]] += 1
        labels.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
        asked[labels[-1]] = name, job.plan.target
        routes.append(route)

    others = functools.cache(_other_routes)
    for jobs, plan in batches:
        waves += [([len(routes) + n for n in numbers], wave) for numbers, wave in plan.waves]
        for job in jobs:
            for route in job.plan.routes:
                add(job, route)
        for job in jobs:
            for wave in others(job.plan):
                waves.append(([len(routes)], wave))
                add(job, wave.routes[0])
    sizes = sorted(batch.plan.scratch_bytes for batch in batches)
    # Without a limit, a batch starts before the last one has ended.
    scratch = sum(sizes[-2:] if options.max_scratch_bytes is None else sizes[-1:])
    figures = attrs.asdict(tree_plan_of(labels, routes, options, waves), recurse=False)
    figures |= {"scratch_bytes": scratch, "peak_bytes": data_bytes + scratch}
    return TransferPlan(**figures, asked=asked)


def _other_routes(plan: JobPlan) -> list[Wave]:
    """Return the communication inside a job's sides. A job that sends nothing stays in place."""
    departures = [plan.chunkwise.side] if plan.chunkwise else plan.split.departures
    sides = (*departures, plan.split.arrival)
    moves = [ends for side in sides for ends in side.moves]
    moves += [] if plan.routes else [(plan.target, plan.target)]
    repeats = plan.routes[0].chunks if plan.chunkwise else 1
    return [Wave((plan_move(old, new, sides[-1].options).route,)) for old, new in moves] * repeats
