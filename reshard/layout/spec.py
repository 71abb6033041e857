"""`TensorSpec`: a tensor's shape, dtype and layout, and the geometry that follows."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from reshard.layout.checks import lengths
from reshard.layout.cuts import Piece
from reshard.layout.dist_attr import TensorDistAttr, as_layout, resolved
from reshard.layout.dtypes import DType, as_dtype, check_reduce_type
from reshard.layout.geometry import Geometry, geometry_of
from reshard.layout.mesh import ProcessMesh, position_of
from reshard.layout.placements import Placement
from reshard.utils.caches import cached
from reshard.utils.display import Printed

if TYPE_CHECKING:
    from reshard.layout.chunks import Chunking

Box: TypeAlias = tuple[slice, ...]

MAX_BYTES = 2**48


@attrs.frozen(init=False)
class TensorSpec(Printed):
    """Everything about a distributed tensor but its data. Negative dims are resolved."""

    shape: tuple[int, ...]
    dtype: DType
    dist_attr: TensorDistAttr
    geometry: Geometry = attrs.field(eq=lambda geometry: geometry.chunking, repr=False)

    def __init__(self, shape: Sequence[int], dtype: Any, dist_attr: TensorDistAttr) -> None:
        shape, dtype = lengths(shape, "shape"), as_dtype(dtype)
        if math.prod(filter(None, shape)) * dtype.itemsize > MAX_BYTES:
            raise ValueError(f"A {dtype} tensor of shape {shape} is past the limit of 256 TiB.")
        self.__attrs_init__(*_fields(shape, dtype, dist_attr, None))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.dtype, self.dist_attr))

    def __reduce__(self) -> tuple[Any, ...]:
        return chunk_spec, (self.shape, self.dtype, self.dist_attr, self.geometry.chunking)

    @property
    def __jax_array__(self) -> Any:
        """JAX looks for this just before it takes an object for a bare shape and dtype."""
        if not self.dist_attr.is_replicated():
            warnings.warn(
                "JAX sees only the shape and dtype of a TensorSpec, and drops its layout. To lower "
                "a function with its layouts, use reshard.spmd(f).lower(*specs).",
                stacklevel=2,
            )
        raise AttributeError("__jax_array__")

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
        return tuple(cut.block for cut in self.geometry.cuts)

    @functools.cached_property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.dtype.itemsize

    def ranges(self, process: int) -> tuple[Piece, ...]:
        """Return, for each dim, the index ranges that a process holds."""
        position = position_of(self.process_mesh, process)
        return tuple(
            cut.pieces[self.geometry.piece_numbers(dim)[position]]
            for dim, cut in enumerate(self.geometry.cuts)
        )

    def local_shape(self, process: int) -> tuple[int, ...]:
        """Return the shape of a process's block without padding."""
        return tuple(sum(map(len, piece)) for piece in self.ranges(process))


@cached(8192)
def with_layout(spec: TensorSpec, dist_attr: TensorDistAttr) -> TensorSpec:
    """Return the spec of the same tensor, or of the same chunk, in another layout."""
    return chunk_spec(spec.shape, spec.dtype, dist_attr, spec.geometry.chunking)


def chunk_spec(
    shape: tuple[int, ...], dtype: DType, dist_attr: TensorDistAttr, chunking: Chunking | None
) -> TensorSpec:
    """Return a spec whose borders are those of a chunk of `chunking`, if there is one."""
    spec = object.__new__(TensorSpec)
    spec.__attrs_init__(*_fields(shape, dtype, dist_attr, chunking))
    return spec


def _fields(
    shape: tuple[int, ...], dtype: DType, dist_attr: TensorDistAttr, chunking: Chunking | None
) -> tuple[tuple[int, ...], DType, TensorDistAttr, Geometry]:
    layout = resolved(as_layout(dist_attr), len(shape))
    geometry = geometry_of(shape, layout, chunking)
    if geometry.reduce_type:
        check_reduce_type(dtype, geometry.reduce_type)
    return shape, dtype, layout, geometry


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
