"""`TensorDistAttr`: a mesh, and one placement for each of its axes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from reshard.layout.checks import integer
from reshard.layout.jax_types import is_named_sharding, is_partition_spec, placements_by_axis
from reshard.layout.mesh import ProcessMesh, as_mesh, axis_number, with_explicit_axes
from reshard.layout.placements import (
    Partial,
    Placement,
    ReduceType,
    Replicated,
    Shard,
    shard_on,
)
from reshard.layout.text import parse_placements
from reshard.utils.caches import cached
from reshard.utils.display import Pictured
from reshard.utils.units import counted

Placements: TypeAlias = str | Placement | Iterable[Any]
"""One for each mesh axis, or their text; a dict by axis name; or a `PartitionSpec`."""


@attrs.frozen
class ByAxis:
    """Placements on named axes, of a mesh that is not known yet. Its other axes replicate."""

    names: tuple[str, ...]
    placements: tuple[Placement, ...]


def as_placements(placements: Placements | ByAxis) -> tuple[Placement, ...] | ByAxis:
    """Return placements as values, in whichever way they were written."""
    if isinstance(placements, ByAxis):
        return placements
    if is_partition_spec(placements):
        return _from_partition_spec(placements)
    if isinstance(placements, Mapping):
        return ByAxis(tuple(placements), tuple(_on_axis(*item) for item in placements.items()))
    return _listed(placements)


def _from_partition_spec(spec: Any) -> ByAxis:
    pairs = placements_by_axis(spec)
    if len(dict(pairs)) < len(pairs) or any(p is spec.UNCONSTRAINED for p in spec.partitions):
        raise ValueError(
            f"{spec} is no layout. Name each axis at most once, and constrain every dim."
        )
    return ByAxis(tuple(name for name, _ in pairs), tuple(placement for _, placement in pairs))


def _on_axis(axis: str, placement: Any) -> Placement:
    found = parse_placements(placement) if isinstance(placement, str) else (placement,)
    if not isinstance(axis, str) or len(found) != 1 or not isinstance(found[0], Placement):
        raise ValueError(f'Axis {axis!r} takes one placement such as "S0", got {placement!r:.60}.')
    return found[0]


def _on_mesh(placements: Placements | ByAxis, layout: Any) -> tuple[Placement, ...]:
    found, mesh = as_placements(placements), layout.process_mesh
    if not isinstance(found, ByAxis):
        return found * mesh.ndim if found == (Replicated(),) else found
    listed: list[Placement] = [Replicated()] * mesh.ndim
    for name, placement in zip(found.names, found.placements, strict=True):
        listed[axis_number(mesh, name)] = placement
    return _with_normal_order(listed)


def _listed(placements: Placements) -> tuple[Placement, ...]:
    items = placements if isinstance(placements, Iterable) else [placements]
    found: list[Placement] = []
    for item in [placements] if isinstance(placements, str) else items:
        if isinstance(item, Replicated | Shard | Partial):
            found.append(item)
        elif isinstance(item, str):
            found += parse_placements(item)
        else:
            raise TypeError(
                f"{item!r} is not a placement. "
                "Use Replicated(), Shard(dim), Partial(type) or text such as 'S0,R'."
            )
    return _with_normal_order(found)


def _with_normal_order(placements: list[Placement]) -> tuple[Placement, ...]:
    """Renumber `shard_order` from 0 for each dim, and drop it where axis order says the same."""
    shards = [(axis, p) for axis, p in enumerate(placements) if isinstance(p, Shard)]
    if not any(shard.shard_order for _, shard in shards):
        return tuple(placements)
    # Until a tensor resolves them, a negative dim may be the same dim as any other.
    unresolved = len({shard.dim < 0 for _, shard in shards}) > 1
    rivals: dict[int, list[tuple[int, Shard]]] = {}
    for axis, shard in shards:
        rivals.setdefault(0 if unresolved else shard.dim, []).append((axis, shard))
    for by_axis in rivals.values():
        by_order = sorted(by_axis, key=lambda item: item[1].shard_order)
        natural = [axis for axis, _ in by_order] == [axis for axis, _ in by_axis]
        for rank, (axis, shard) in enumerate(by_order):
            placements[axis] = shard_on(shard, shard.dim, 0 if natural else rank)
    return tuple(placements)


@attrs.frozen(cache_hash=True, repr=False)
class TensorDistAttr(Pictured):
    """How a tensor lies on a mesh. `str` gives the text form of its placements.

    >>> print(TensorDistAttr(ProcessMesh([[0, 1], [2, 3]]), [Shard(0), Partial("max")]))
    S0,P(max)
    >>> print(TensorDistAttr(ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"]), {"tp": "S1"}))
    R,S1
    """

    process_mesh: ProcessMesh = attrs.field(converter=as_mesh)
    placements: tuple[Placement, ...] = attrs.field(
        converter=attrs.Converter(_on_mesh, takes_self=True)  # type: ignore[misc]
    )

    def __attrs_post_init__(self) -> None:
        if len(self.placements) != self.process_mesh.ndim:
            raise ValueError(
                f"Got {counted(len(self.placements), 'placement')} ({self}) for the "
                f"{counted(self.process_mesh.ndim, 'mesh axis', 'mesh axes')} "
                f"{self.process_mesh.dim_names}. "
                "Give one per axis; use Replicated() for an axis that splits nothing."
            )
        types = {p.reduce_type for p in self.placements if isinstance(p, Partial)}
        if len(types) > 1:
            raise ValueError(
                f"The layout {self} mixes the reduce types {' and '.join(sorted(types))}, "
                "whose order would matter. Use one type, or reduce one axis first."
            )

    @classmethod
    def from_dims_mapping(
        cls,
        mesh: ProcessMesh,
        dims_mapping: Sequence[int],
        partial_status: Mapping[int, ReduceType | str] | None = None,
    ) -> TensorDistAttr:
        """Build a layout from the mesh axis that cuts each tensor dim, -1 for none."""
        uses: list[tuple[int, Placement]] = [
            (axis, Shard(dim)) for dim, axis in enumerate(dims_mapping) if axis != -1
        ]
        uses += [(axis, Partial(kind)) for axis, kind in (partial_status or {}).items()]
        placements: list[Placement] = [Replicated()] * mesh.ndim
        for axis, placement in uses:
            if integer(axis, "A mesh axis") not in range(mesh.ndim) or (
                not placements[axis].is_replicated()
            ):
                raise ValueError(
                    f"dims_mapping {list(dims_mapping)} and partial_status {partial_status} "
                    f"misuse mesh axis {axis}. Use each of 0 to {mesh.ndim - 1} at most once."
                )
            placements[axis] = placement
        return cls(mesh, placements)

    def dims_mapping(self, ndim: int) -> list[int]:
        """Return the mesh axis that cuts each of `ndim` tensor dims, -1 for none."""
        mapping = [-1] * ndim
        for axis, placement in enumerate(resolved(self, ndim).placements):
            if isinstance(placement, Shard):
                if mapping[placement.dim] != -1 or placement != Shard(placement.dim):
                    raise ValueError(
                        f"A dims_mapping cannot express {self}: it allows one plain cut for "
                        "each dim. Use placements."
                    )
                mapping[placement.dim] = axis
        return mapping

    def to_placement(self) -> list[Placement]:
        return list(self.placements)

    @property
    def partial_status(self) -> dict[int, ReduceType]:
        """The reduce type of each Partial mesh axis."""
        return {a: p.reduce_type for a, p in enumerate(self.placements) if isinstance(p, Partial)}

    @property
    def partial_dims(self) -> set[int]:
        """The Partial mesh axes."""
        return set(self.partial_status)

    def is_replicated(self, mesh_axis: int = -1) -> bool:
        """Whether that axis is replicated; -1 asks it of every axis."""
        return all(p.is_replicated() for p in self._at(mesh_axis))

    def is_shard(self, mesh_axis: int = -1, tensor_axis: int = -1) -> bool:
        """Whether that axis cuts that dim; -1 means every mesh axis, and any tensor dim."""
        dim = None if tensor_axis == -1 else tensor_axis
        return all(p.is_shard(dim) for p in self._at(mesh_axis))

    def is_partial(self, mesh_axis: int = -1) -> bool:
        """Whether that axis is Partial; -1 asks it of any axis."""
        return any(p.is_partial() for p in self._at(mesh_axis))

    def _at(self, mesh_axis: int) -> Sequence[Placement]:
        if mesh_axis == -1:
            return self.placements
        return [self.placements[axis_number(self.process_mesh, mesh_axis)]]

    def __str__(self) -> str:
        return ",".join(map(str, self.placements))

    def __repr__(self) -> str:
        return f"TensorDistAttr({self.process_mesh!r}, {str(self)!r})"


def as_layout(layout: Any) -> TensorDistAttr:
    """Return a `TensorDistAttr`, given one or a `NamedSharding`."""
    if isinstance(layout, TensorDistAttr):
        return layout
    if is_named_sharding(layout):
        return TensorDistAttr(layout.mesh, layout.spec)
    raise TypeError(
        f"Got {layout!r} as a layout. Use TensorDistAttr(mesh, placements), or a NamedSharding."
    )


def as_dist_attr(target: Any, mesh: ProcessMesh) -> TensorDistAttr:
    """Return `target` as a layout, with bare placements taken to lie on `mesh`."""
    if isinstance(target, TensorDistAttr):
        return target
    if isinstance(target, str):
        return cached_layout(mesh, mesh.explicit_axes, target)
    if isinstance(target, list | tuple) and all(isinstance(p, Placement) for p in target):
        return cached_layout(mesh, mesh.explicit_axes, tuple(target))
    return as_layout(target) if is_named_sharding(target) else TensorDistAttr(mesh, target)


@cached(8192)
def cached_layout(
    mesh: ProcessMesh, explicit_axes: tuple[str, ...], placements: Any
) -> TensorDistAttr:
    return TensorDistAttr(with_explicit_axes(mesh, explicit_axes), placements)


def on_explicit_axes(layout: TensorDistAttr, axes: tuple[str, ...]) -> TensorDistAttr:
    """Return an equal layout whose mesh has these `explicit_axes`.

    Equal meshes may differ in them, so a layout from a cache may have those of another caller.
    """
    mesh = layout.process_mesh
    return layout if mesh.explicit_axes == axes else cached_layout(mesh, axes, layout.placements)


def replicated(mesh: ProcessMesh) -> TensorDistAttr:
    return as_dist_attr("R", mesh)


def resolved(attr: TensorDistAttr, ndim: int) -> TensorDistAttr:
    """Return `attr` with its dims checked against a tensor's rank and counted from 0."""
    dims = [p.dim for p in attr.placements if isinstance(p, Shard)]
    for dim in dims:
        if not -ndim <= dim < ndim:
            way_out = f"Use a dim from {-ndim} to {ndim - 1}" if ndim else "Use R or P"
            raise ValueError(
                f"The layout {attr} cuts dim {dim}, which is out of range for a tensor of "
                f"{counted(ndim, 'dim')}. {way_out}."
            )
    if min(dims, default=0) >= 0:
        return attr
    return TensorDistAttr(
        attr.process_mesh,
        [
            shard_on(p, p.dim % ndim, p.shard_order) if isinstance(p, Shard) else p
            for p in attr.placements
        ],
    )
