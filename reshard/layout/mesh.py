"""`ProcessMesh`: processes arranged on named axes.

A position is an index into the flattened mesh. In `[[4, 5], [6, 7]]`, process 6 has position 2.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from reshard.layout.checks import integer
from reshard.layout.jax_types import is_jax_mesh
from reshard.utils.caches import cached
from reshard.utils.display import Printed
from reshard.utils.units import counted

MAX_PROCESSES = 32_768


def check_mesh_size(size: int) -> None:
    if size > MAX_PROCESSES:
        raise ValueError(
            f"A mesh of {size:,} processes is past the limit of {MAX_PROCESSES:,}. Use fewer."
        )


@attrs.frozen(init=False, repr=False)
class ProcessMesh(Printed):
    """An array of process ids with a name for each axis. Process `i` is `jax.devices()[i]`.

    >>> mesh = ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])
    >>> mesh[1, :2]
    ProcessMesh([4, 5], dim_names=['tp'])
    """

    shape: tuple[int, ...]
    process_ids: tuple[int, ...]
    dim_names: tuple[str, ...]

    def __init__(self, mesh: ArrayLike, dim_names: Sequence[str] | None = None) -> None:
        ids = _checked_ids(mesh)
        names = _checked_names(dim_names, ids.ndim)
        self.__attrs_init__(ids.shape, tuple(ids.ravel().tolist()), names)

    @classmethod
    def from_jax(cls, mesh: Any) -> ProcessMesh:
        """Return a JAX mesh with its devices in their order. An abstract one counts from 0."""
        from reshard.devices.meshes import process_ids_of

        if not is_jax_mesh(mesh):
            raise TypeError(f"from_jax takes a jax.sharding.Mesh, got {_brief(mesh)}.")
        plain = cls(process_ids_of(mesh), list(map(str, mesh.axis_names)))
        return with_explicit_axes(plain, tuple(map(str, mesh.explicit_axes)))

    @functools.cached_property
    def explicit_axes(self) -> tuple[str, ...]:
        """The axes that are `Explicit` in JAX. They make no difference to whether two are equal."""
        return ()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.process_ids, self.dim_names))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.process_ids)

    @functools.cached_property
    def mesh(self) -> NDArray[np.int64]:
        """The ids as a read-only array."""
        ids = np.array(self.process_ids, np.int64).reshape(self.shape)
        ids.flags.writeable = False
        return ids

    def get_dim_size(self, dim: str | int) -> int:
        """Return the length of an axis, given by name or number."""
        return self.shape[axis_number(self, dim)]

    def get_mesh_with_dim(self, dim_name: str | int, index: int | None = None) -> ProcessMesh:
        """Return the mesh with one axis moved to the front, or its sub-mesh at `index`."""
        first = self.dim_names[axis_number(self, dim_name)]
        moved = self._along([first, *(name for name in self.dim_names if name != first)])
        return moved if index is None else moved[index]

    def __getitem__(self, index: Any) -> ProcessMesh:
        """Return a sub-mesh. An integer drops its axis; a single process is a mesh of one.

        Names keep just those axes, at the start of all others: `mesh["tp"]` is `mesh[0]` above.
        """
        parts = list(index) if isinstance(index, tuple) else [index]
        if parts and all(isinstance(part, str) for part in parts):
            return self._along(parts)
        rest = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        parts[rest : rest + 1] = [slice(None)] * (self.ndim - len(parts) + (rest < len(parts)))
        if len(parts) != self.ndim or any(p is None or isinstance(p, str) for p in parts):
            raise IndexError(
                f"Cannot index mesh axes {self.dim_names} with {index!r}. "
                "Give names of axes, or at most one integer, slice or list for each axis."
            )
        ids, names = self.mesh, list[str]()
        for name, part in zip(self.dim_names, parts, strict=True):
            rank = ids.ndim
            ids = np.asarray(ids[(slice(None),) * len(names) + (part,)])
            if ids.ndim == rank:
                names.append(name)
        part = ProcessMesh(np.atleast_1d(ids), names or self.dim_names[-1:])
        return with_explicit_axes(part, self.explicit_axes)

    def _along(self, names: Sequence[str]) -> ProcessMesh:
        if len(set(names) & set(self.dim_names)) < len(names):
            raise IndexError(
                f"Cannot index mesh axes {self.dim_names} with {', '.join(map(repr, names))}. "
                "Name some of those axes, each once."
            )
        kept = [self.dim_names.index(name) for name in names]
        ids = np.moveaxis(self.mesh, kept, range(len(kept)))
        first = ids.reshape(*ids.shape[: len(kept)], -1)[..., 0]
        return with_explicit_axes(ProcessMesh(first, names), self.explicit_axes)

    def __repr__(self) -> str:
        if self.size > 64 and self.process_ids == tuple(range(self.size)):
            ids = f"np.arange({self.size}).reshape({self.shape})"
        else:
            ids = str(self.mesh.tolist())
        return f"ProcessMesh({ids}, dim_names={list(self.dim_names)})"


def as_mesh(mesh: Any) -> ProcessMesh:
    """Return a `ProcessMesh`, given one or a JAX mesh."""
    if isinstance(mesh, ProcessMesh):
        return mesh
    if is_jax_mesh(mesh):
        return ProcessMesh.from_jax(mesh)
    raise TypeError(f"Got {_brief(mesh)} as the mesh. Wrap process ids in ProcessMesh(...).")


def with_explicit_axes(mesh: ProcessMesh, axes: Sequence[str]) -> ProcessMesh:
    """Return an equal mesh, of whose axes those in `axes` are `Explicit` in JAX."""
    own = tuple(name for name in mesh.dim_names if name in axes)
    if own != mesh.explicit_axes:
        mesh = ProcessMesh(mesh.mesh, mesh.dim_names)
        object.__setattr__(mesh, "explicit_axes", own)
    return mesh


def axis_number(mesh: ProcessMesh, dim: str | int) -> int:
    """Return the number, from 0, of an axis that is given by name or by number."""
    if isinstance(dim, str):
        if dim in mesh.dim_names:
            return mesh.dim_names.index(dim)
    elif -mesh.ndim <= integer(dim, "A mesh axis") < mesh.ndim:
        return dim % mesh.ndim
    raise ValueError(f"The mesh has no axis {dim!r}. Its axes are {mesh.dim_names}.")


def describe_axes(mesh: ProcessMesh) -> str:
    return ",".join(f"{name}={n}" for name, n in zip(mesh.dim_names, mesh.shape, strict=True))


def describe_mesh(mesh: ProcessMesh) -> str:
    """Return a one-line name for a mesh: its axes, and its ids unless they count from 0."""
    axes, ids = describe_axes(mesh), mesh.process_ids
    if ids == tuple(range(ids[0], ids[0] + mesh.size)):
        return axes if ids[0] == 0 else f"{axes} (processes {ids[0]}-{ids[-1]})"
    return f"{axes} (processes {','.join(map(str, ids[:8]))}{',...' if mesh.size > 8 else ''})"


@cached(256)
def positions(mesh: ProcessMesh) -> dict[int, int]:
    """Return the position of each process id."""
    return {process: position for position, process in enumerate(mesh.process_ids)}


def position_of(mesh: ProcessMesh, process: int) -> int:
    found = positions(mesh).get(integer(process, "A process id"))
    if found is None:
        raise ValueError(
            f"Process {process} is not in the mesh {describe_mesh(mesh)}. "
            "Use one of its process_ids."
        )
    return found


@cached(1024)
def ranks_along(shape: tuple[int, ...], axes: tuple[int, ...]) -> NDArray[np.int64]:
    """Return each flat mesh position's index along `axes`, the first of which is major."""
    coordinates = np.indices(shape).reshape(len(shape), -1)
    ranks = np.zeros(math.prod(shape), np.int64)
    for axis in axes:
        ranks = ranks * shape[axis] + coordinates[axis]
    return ranks


@cached(256)
def union_mesh(source: ProcessMesh, target: ProcessMesh) -> ProcessMesh:
    """Return the mesh that a move runs on: `source`, or a line of both if it lacks processes."""
    extra = [process for process in target.process_ids if process not in positions(source)]
    return ProcessMesh([*source.process_ids, *extra], ["union"]) if extra else source


def _checked_ids(mesh: Any) -> NDArray[np.int64]:
    if is_jax_mesh(mesh):
        raise TypeError("A ProcessMesh is made of ids. For a JAX mesh, use ProcessMesh.from_jax.")
    if isinstance(mesh, list | tuple | range):
        check_mesh_size(len(mesh))
    try:
        ids = np.asarray(mesh)
    except ValueError:
        raise ValueError(
            f"The mesh {_brief(mesh)} is ragged. Give every row the same length."
        ) from None
    check_mesh_size(ids.size)
    if ids.ndim == 0 or ids.size == 0:
        raise ValueError(f"A mesh is a non-empty list of process ids, got {_brief(mesh)}.")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"Process ids are integers, places in jax.devices(); got {_brief(mesh)}.")
    if ids.min() < 0:
        raise ValueError(f"Process id {ids.min()} is negative. Ids count from 0.")
    if repeated := [i for i, count in Counter(ids.ravel().tolist()).items() if count > 1]:
        raise ValueError(f"Process ids {_brief(repeated)} are repeated. List each process once.")
    return ids


def _checked_names(dim_names: Sequence[str] | None, ndim: int) -> tuple[str, ...]:
    if dim_names is None:
        return tuple(f"d{axis}" for axis in range(ndim))
    names = (dim_names,) if isinstance(dim_names, str) else tuple(dim_names)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"dim_names must be non-empty strings, got {names}.")
    if len(names) != ndim or len(set(names)) != ndim:
        raise ValueError(
            f"Got dim_names {names} for a mesh of {counted(ndim, 'axis', 'axes')}. "
            "Give each axis its own name."
        )
    return tuple(map(str, names))


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
