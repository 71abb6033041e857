"""`TensorSpec`: a tensor's shape, dtype and layout, and the geometry that follows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from reshard.drawing.model import Tensor
from reshard.drawing.page import to_html
from reshard.drawing.tensors import tensor_picture
from reshard.drawing.terminal import tensor_text
from reshard.layout.checks import lengths
from reshard.layout.cuts import Cut, Ints, Piece, subdivided, uncut
from reshard.layout.dist_attr import TensorDistAttr, resolved
from reshard.layout.dtypes import DType, as_dtype, check_reduce_type
from reshard.layout.mesh import ProcessMesh, position_of, ranks_along
from reshard.layout.pictures import drawn_dim, drawn_layout
from reshard.layout.placements import Partial, Placement, ReduceType, Shard, respelled

Chain: TypeAlias = tuple[tuple[int, Shard], ...]
"""The (mesh axis, cut) pairs on one dim, major first, with `shard_order` left at 0."""
Box: TypeAlias = tuple[slice, ...]

MAX_BYTES = 2**48


@attrs.frozen(init=False)
class TensorSpec:
    """Everything about a distributed tensor but its data. Negative dims are resolved."""

    shape: tuple[int, ...]
    dtype: DType
    dist_attr: TensorDistAttr
    _chains: tuple[Chain, ...] = attrs.field(init=False, eq=False, repr=False)
    _cuts: tuple[Cut, ...] = attrs.field(init=False, eq=False, repr=False)
    _hash: int = attrs.field(init=False, eq=False, repr=False)

    def __init__(self, shape: Sequence[int], dtype: Any, dist_attr: TensorDistAttr) -> None:
        shape, dtype = lengths(shape, "shape"), as_dtype(dtype)
        if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
            raise ValueError(f"A {dtype} tensor of shape {shape} is past the limit of 256 TiB.")
        self._fill(shape, dtype, dist_attr)

    def _fill(self, shape: tuple[int, ...], dtype: DType, dist_attr: TensorDistAttr) -> None:
        if not isinstance(dist_attr, TensorDistAttr):
            raise TypeError(f"Got {dist_attr!r} as a layout. Use TensorDistAttr(mesh, placements).")
        fill = functools.partial(object.__setattr__, self)
        self.__attrs_init__(shape, dtype, resolved(dist_attr, len(shape)))
        fill("_hash", hash((shape, dtype, self.dist_attr)))
        fill("_chains", _chains(self.dist_attr, len(shape)))
        fill("_cuts", tuple(map(self._cut, range(len(shape)), self._chains)))
        if self._reduce_type:
            check_reduce_type(dtype, self._reduce_type)

    def _cut(self, dim: int, chain: Chain) -> Cut:
        if not chain:
            return uncut(self.shape[dim])
        axis, shard = chain[-1]
        return subdivided(self._cut(dim, chain[:-1]), shard, self.process_mesh.shape[axis])

    def _blank(self) -> TensorSpec:
        return object.__new__(TensorSpec)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorSpec, (self.shape, self.dtype, self.dist_attr)

    @property
    def process_mesh(self) -> ProcessMesh:
        return self.dist_attr.process_mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self.dist_attr.placements

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def block_shape(self) -> tuple[int, ...]:
        """The shape that every process stores: its own block, padded at the end of each dim."""
        return tuple(cut.block for cut in self._cuts)

    @functools.cached_property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    def ranges(self, process: int) -> tuple[Piece, ...]:
        """Return, for each dim, the index ranges that a process holds."""
        position = position_of(self.process_mesh, process)
        return tuple(
            cut.pieces[self._piece_numbers(dim)[position]] for dim, cut in enumerate(self._cuts)
        )

    def local_shape(self, process: int) -> tuple[int, ...]:
        """Return the shape of a process's block without padding."""
        return tuple(sum(map(len, piece)) for piece in self.ranges(process))

    def __str__(self) -> str:
        return tensor_text(self._drawn)

    def _repr_html_(self) -> str:
        return to_html(tensor_picture(self._drawn))

    # The rest serves the package, and is not part of the public API.

    @property
    def _drawn(self) -> Tensor:
        mesh = self.process_mesh
        dims = tuple(drawn_dim(*dim, mesh) for dim in zip(self._cuts, self._chains, strict=True))
        return Tensor(drawn_layout(mesh, self.placements), self.dtype.name, dims, self.block_bytes)

    @functools.cached_property
    def _partial_axes(self) -> tuple[int, ...]:
        return tuple(a for a, p in enumerate(self.placements) if isinstance(p, Partial))

    @functools.cached_property
    def _reduce_type(self) -> ReduceType | None:
        return next((p.reduce_type for p in self.placements if isinstance(p, Partial)), None)

    @functools.cached_property
    def _replicated_axes(self) -> tuple[int, ...]:
        return tuple(a for a, p in enumerate(self.placements) if p.is_replicated())

    @functools.cached_property
    def _dim_axes(self) -> tuple[tuple[int, ...], ...]:
        """The mesh axes that cut each dim, major first."""
        return tuple(tuple(axis for axis, _ in chain) for chain in self._chains)

    @functools.cached_property
    def _storage_shape(self) -> tuple[int, ...]:
        """One leading dim for each Partial axis, then each dim as its padded blocks."""
        terms = [self.process_mesh.shape[axis] for axis in self._partial_axes]
        return (*terms, *(cut.block * len(cut.pieces) for cut in self._cuts))

    @property
    def _shard_shape(self) -> tuple[int, ...]:
        """One device's part of the storage."""
        return (1,) * len(self._partial_axes) + self.block_shape

    @property
    def _is_plain(self) -> bool:
        """Whether the storage is the value itself."""
        return not self._partial_axes and all(cut.is_plain for cut in self._cuts)

    def _count(self, axes: Sequence[int]) -> int:
        return math.prod([self.process_mesh.shape[axis] for axis in axes])

    def _piece_numbers(self, dim: int) -> Ints:
        """Which piece of `dim` stands at each flat mesh position."""
        return ranks_along(self.process_mesh.shape, self._dim_axes[dim])

    @property
    def _term_numbers(self) -> Ints:
        """Which Partial term stands at each flat mesh position."""
        return ranks_along(self.process_mesh.shape, self._partial_axes)

    @property
    def _block_numbers(self) -> Ints:
        """A number for each flat mesh position, the same exactly for replicas."""
        axes = (*self._partial_axes, *itertools.chain(*self._dim_axes))
        return ranks_along(self.process_mesh.shape, axes)

    @functools.cached_property
    def _volumes(self) -> Ints:
        """How many elements stand at each flat mesh position."""
        volumes = np.ones(self.process_mesh.size, np.int64)
        for dim, cut in enumerate(self._cuts):
            volumes *= cut.sizes[self._piece_numbers(dim)] if cut.is_padded else cut.block
        return volumes


@functools.lru_cache(maxsize=8192)
def relaid(spec: TensorSpec, dist_attr: TensorDistAttr) -> TensorSpec:
    """Return the spec of the same tensor in another layout."""
    other = spec._blank()
    other._fill(spec.shape, spec.dtype, dist_attr)
    return other


def boxes(spec: TensorSpec, process: int) -> Iterator[tuple[Box, Box]]:
    """Yield each box that a process holds, as slices of the whole tensor and of its block."""
    per_dim = []
    for piece in spec.ranges(process):
        ends = itertools.accumulate(map(len, piece))
        per_dim.append(
            [
                (slice(run.start, run.stop), slice(end - len(run), end))
                for run, end in zip(piece, ends, strict=True)
            ]
        )
    for box in itertools.product(*per_dim):
        yield tuple(whole for whole, _ in box), tuple(local for _, local in box)


def _chains(dist_attr: TensorDistAttr, ndim: int) -> tuple[Chain, ...]:
    shards = [(a, p) for a, p in enumerate(dist_attr.placements) if isinstance(p, Shard)]
    chains: list[Chain] = [()] * ndim
    for axis, shard in sorted(shards, key=lambda item: item[1].shard_order):
        chains[shard.dim] += ((axis, respelled(shard, shard.dim)),)
    return tuple(chains)
