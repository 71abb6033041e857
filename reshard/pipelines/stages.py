"""`Stages`: the meshes of a pipeline, and where a tensor lies among them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from reshard.layout.dist_attr import TensorDistAttr, replicated
from reshard.layout.mesh import ProcessMesh, as_mesh, describe_mesh
from reshard.layout.placements import Placement, Replicated, Shard
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.mesh_choice import nearest_on
from reshard.utils.caches import cached

AXIS = "pp"


class Layers(NamedTuple):
    """Some rows of a stack, and the stage that has them."""

    start: int
    stop: int
    stage: int


class Residence(NamedTuple):
    """A tensor lies on one stage, or is a stack that is cut among them, or else lies on all."""

    stage: int | None = None
    layers: tuple[Layers, ...] = ()


@attrs.frozen
class Stages:
    """Meshes that share no device. `whole` has the devices of all, and an axis `pp` if given so."""

    meshes: tuple[ProcessMesh, ...]
    whole: ProcessMesh

    def __len__(self) -> int:
        return len(self.meshes)

    def number_of(self, mesh: ProcessMesh) -> int | None:
        """Return the stage that has all devices of a mesh, if one does."""
        owners = (
            n for n, one in enumerate(self.meshes) if {*mesh.process_ids} <= {*one.process_ids}
        )
        return next(owners, None)

    def axis_in(self, mesh: ProcessMesh) -> int | None:
        """Return the axis along which a mesh is made of the stages, if it is."""
        return _axis_in(mesh, self.meshes)

    def nearest(self, spec: TensorSpec) -> TensorSpec:
        """Return a layout that has a `Residence`. It is the very same, if that has one."""
        mesh, stage = spec.process_mesh, self.number_of(spec.process_mesh)
        if (axis := self.axis_in(mesh)) is None and stage is not None:
            return nearest_on(self.meshes[stage], spec)
        if axis is None:
            return with_layout(spec, replicated(self.whole))
        placements = [*spec.placements]
        if placements[axis].is_shard(0) and spec.shape[0]:
            if spec.geometry.dim_axes[0] == (axis,):
                return spec
            placements = [Replicated() if p.is_shard(0) else p for p in placements]
            placements[axis] = Shard(0)
        else:
            placements[axis] = Replicated()
        return with_layout(spec, TensorDistAttr(mesh, placements))

    def residence(self, spec: TensorSpec) -> Residence:
        if (axis := self.axis_in(spec.process_mesh)) is None:
            return Residence(self.number_of(spec.process_mesh))
        if not spec.placements[axis].is_shard():
            return Residence()
        pieces = enumerate(spec.geometry.cuts[0].pieces)
        layers = (Layers(run.start, run.stop, stage) for stage, runs in pieces for run in runs)
        return Residence(None, tuple(sorted(layers)))

    def on_stage(self, spec: TensorSpec, stage: int) -> TensorSpec:
        """Return what a stage holds of a tensor. Of a stack, that is its padded block."""
        if spec.process_mesh == self.meshes[stage]:
            return spec
        shape = spec.shape
        if self.residence(spec).layers:
            shape = (spec.geometry.cuts[0].block, *shape[1:])
        return TensorSpec(shape, spec.dtype, self.layout_on(spec.dist_attr, stage))

    def layout_on(self, layout: TensorDistAttr, stage: int) -> TensorDistAttr:
        """Return a layout on all stages without its placement along `pp`."""
        if (axis := self.axis_in(layout.process_mesh)) is None:
            return replicated(self.meshes[stage])
        placements = [p for a, p in enumerate(layout.placements) if a != axis]
        return TensorDistAttr(self.meshes[stage], placements or [Replicated()])

    def layout_over(self, layout: TensorDistAttr, along: Placement) -> TensorDistAttr:
        """Return the layout on `whole` that has a stage's layout, and this placement along `pp`."""
        axis = self.whole.dim_names.index(AXIS)
        own = [*layout.placements][: self.whole.ndim - 1]
        return TensorDistAttr(self.whole, [*own[:axis], along, *own[axis:]])


@cached(256)
def _axis_in(mesh: ProcessMesh, meshes: tuple[ProcessMesh, ...]) -> int | None:
    if mesh in meshes and (mesh.ndim > 1 or mesh.size > 1):
        return None
    axes = sorted(range(mesh.ndim), key=lambda axis: mesh.dim_names[axis] != AXIS)
    return next(
        (a for a in axes if mesh.shape[a] == len(meshes) and _slices(mesh, a) == meshes), None
    )


def _slices(mesh: ProcessMesh, axis: int) -> tuple[ProcessMesh, ...]:
    return tuple(mesh.get_mesh_with_dim(axis, n) for n in range(mesh.shape[axis]))


def as_stages(given: Any) -> Stages:
    if not isinstance(given, Sequence) or isinstance(given, str):
        mesh = as_mesh(given)
        if AXIS not in mesh.dim_names:
            raise ValueError(
                f"stages is a list of meshes, or a mesh with an axis named {AXIS!r}. Got the mesh "
                f"{describe_mesh(mesh)}."
            )
        return Stages(_slices(mesh, mesh.dim_names.index(AXIS)), mesh)
    meshes = tuple(map(as_mesh, given))
    ids = collections.Counter(itertools.chain.from_iterable(one.process_ids for one in meshes))
    if not ids:
        raise ValueError("stages is an empty list. Give a mesh for each stage.")
    if shared := [process for process, count in ids.items() if count > 1]:
        raise ValueError(f"Process {shared[0]} is in several stages. Give each its own devices.")
    return Stages(meshes, ProcessMesh([*ids], ["stages"]))
