"""A job makes one result of a transfer. Equal jobs share their plan and their programs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from reshard.hardware.options import Options
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.planner.memory import ScratchLimitError, refuse_any, with_least_checked
from reshard.planner.routing import PlanContext
from reshard.transfer.expressions import Expression, Picks, picked_dims, template_of
from reshard.transfer.job_plan import Input, JobPlan, plan_job
from reshard.utils.caches import cached


class Read(NamedTuple):
    """What a job reads.

    Attributes:
        array: The number of a source. The transfer's own results are numbered after those.
        part: The spec of its storage on the devices that hold what is picked of it.
        starts: Where each pick lies in their blocks.
    """

    array: int
    part: TensorSpec
    starts: tuple[int, ...] = ()


class Job(NamedTuple):
    result: int
    plan: JobPlan
    reads: tuple[Read, ...]
    is_late: bool
    """Whether it reads other results, as a tied head does, and so runs after all the rest."""


class NamedSpec(NamedTuple):
    """A source or a result.

    Attributes:
        loading_bytes: For a source that comes from another job, what it takes on a device.
    """

    name: str
    spec: TensorSpec
    is_offloaded: bool
    loading_bytes: int = 0

    @property
    def fetched_bytes(self) -> int:
        """What it takes on a device while a job uses it, beyond its own memory."""
        return self.spec.block_bytes if self.is_offloaded else self.loading_bytes


def jobs_of(
    roots: Sequence[Expression],
    sources: Sequence[NamedSpec],
    results: Sequence[NamedSpec],
    options: Options,
    now: PlanContext,
) -> list[Job]:
    """Return a job for each result, given the expression that makes it."""

    def within(limit: int | None) -> list[Job]:
        return _jobs(roots, sources, results, attrs.evolve(options, max_scratch_bytes=limit), now)

    return with_least_checked(within, options.max_scratch_bytes)


def _jobs(
    roots: Sequence[Expression],
    sources: Sequence[NamedSpec],
    results: Sequence[NamedSpec],
    options: Options,
    now: PlanContext,
) -> list[Job]:
    ends = [*sources, *results]
    plans: dict[object, JobPlan | None] = {}
    made: dict[tuple[int, ...], dict[Expression, int]] = {}
    """For each list of devices, the expressions that earlier jobs make there."""
    made_on = functools.cache(lambda mesh: made.setdefault(mesh.process_ids, {}))
    jobs, refusals, fetching = [], [], any(end.fetched_bytes for end in ends)
    for number in sorted(range(len(roots)), key=lambda n: roots[n].number):
        root, target = roots[number], results[number].spec
        given = made_on(target.process_mesh)
        template = template_of(root, given)
        reads_results = not given.keys().isdisjoint(template.inputs)
        if is_late := reads_results and all(node in given for node in template.inputs):
            reads = tuple(Read(given[node], ends[given[node]].spec) for node in template.inputs)
        else:
            template = template_of(root, {}) if reads_results else template
            reads = tuple([read_of(node, sources) for node in template.inputs])
            if reads and not target.geometry.partial_axes:
                given[root] = len(sources) + number
        arrays = {len(sources) + number, *(read.array for read in reads)} if fetching else ()
        fetched = sum([ends[array].fetched_bytes for array in arrays])
        # The template's key says which dims are picked.
        key = template.key, target, fetched, *[read.part for read in reads]
        if key not in plans:
            pairs = zip(reads, template.inputs, strict=True)
            inputs = tuple(Input(r.part, () if is_late else picked_dims(n.picks)) for r, n in pairs)
            try:
                plans[key] = plan_job(template.graph(), inputs, target, fetched, options, now)
            except ScratchLimitError as error:
                plans[key] = None
                refusals.append((error.least, results[number].name))
        if plan := plans[key]:
            jobs.append(Job(number, plan, reads, is_late))
    refuse_any(refusals, options.max_scratch_bytes)
    return jobs


def read_of(node: Expression, sources: Sequence[NamedSpec]) -> Read:
    """Return what a job reads for an expression that is a source, or picks of one."""
    assert node.source is not None
    if not node.picks:
        return Read(node.source, sources[node.source].spec)
    return Read(node.source, *_holders(sources[node.source].spec, node.picks))


@cached(8192)
def _holders(spec: TensorSpec, picks: Picks) -> tuple[TensorSpec, tuple[int, ...]]:
    """Return the part of a tensor that has the picks, and where they lie in its blocks.

    If a picked dim is cut, as the experts of a layer may be, only some devices hold that part.
    """
    geometry, starts, coordinates = spec.geometry, [], dict[int, int]()
    for dim, index in picks:
        for number, piece in enumerate(geometry.cuts[dim].pieces):
            if any(index in run for run in piece):
                starts.append(sum(len(range(r.start, min(r.stop, index))) for r in piece))
                axes = geometry.dim_axes[dim]
                where = np.unravel_index(number, [geometry.mesh.shape[axis] for axis in axes])
                coordinates |= dict(zip(axes, map(int, where), strict=True))
                break
    return _part(spec, picked_dims(picks), tuple(coordinates.items())), tuple(starts)


@cached(1024)
def _part(
    spec: TensorSpec, dims: tuple[int, ...], coordinates: tuple[tuple[int, int], ...]
) -> TensorSpec:
    if not coordinates:
        return spec
    fixed, mesh = dict(coordinates), spec.process_mesh
    holders: ProcessMesh = mesh[tuple(fixed.get(axis, slice(None)) for axis in range(mesh.ndim))]
    placements = [p for axis, p in enumerate(spec.placements) if axis not in fixed]
    shape = [spec.block_shape[dim] if dim in dims else n for dim, n in enumerate(spec.shape)]
    return TensorSpec(shape, spec.dtype, TensorDistAttr(holders, placements or "R"))
