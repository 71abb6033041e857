"""Tensors that a load makes from the stored ones, by a cast or a transform, block by block."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import numpy as np

from reshard.checkpoint.format.elements import check_cast
from reshard.checkpoint.format.source import Source
from reshard.checkpoint.lazy.compute_ops import cast
from reshard.checkpoint.lazy.evaluator import Evaluator
from reshard.checkpoint.lazy.regions import Indices, Part, as_array, numpy_index, whole
from reshard.checkpoint.leaves import as_stored, is_python_value
from reshard.devices.programs import outside_set_mesh
from reshard.ir.graph import Graph, Value
from reshard.layout import dtypes
from reshard.layout.cuts import Piece
from reshard.layout.dtypes import DType
from reshard.layout.spec import Box, TensorSpec
from reshard.storage.host import HostArray, device_dtype, padded_blocks
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.transform_graph import traced_transform


@attrs.frozen
class DerivedTensor:
    """A value of an evaluator, cast to `dtype`. It is read as a `Source` is."""

    name: str
    evaluator: Evaluator
    value: Value
    dtype: DType
    has_x64: bool = attrs.field(factory=lambda: jax.enable_x64.value)
    """The caller's setting, which the threads that read do not inherit."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def blocks(self, target: TensorSpec, processes: Iterable[int]) -> dict[int, HostArray]:
        """Return those processes' padded blocks in a layout. Replicas share an array."""

        def fill(blocks: dict[int, HostArray]) -> None:
            parts = {Part(self.value, map(_indices, target.ranges(p))): blocks[p] for p in blocks}
            for part, array in self._read_all([*parts]):
                parts[part][numpy_index(whole(part.shape))] = array

        return padded_blocks(target, processes, fill)

    def read(self, box: Box | None = None) -> HostArray:
        """Return a box of the value, by default all of it."""
        spans = zip(self.shape, box or [slice(None)] * len(self.shape), strict=True)
        ((_, array),) = self._read_all([Part(self.value, (range(n)[s] for n, s in spans))])
        return np.array(array, order="C")

    def _read_all(self, parts: Sequence[Part]) -> Iterator[tuple[Part, HostArray]]:
        with jax.enable_x64(self.has_x64):
            for part, array in self.evaluator.read_all(parts):
                yield part, check_cast(self.name, array, cast(array, self.dtype))


class Transformed(NamedTuple):
    """A transform that has been traced on a checkpoint. No data has been read for it."""

    graph: Graph
    sources: list[Source]
    """The tensors that the results depend on: one for each input of the graph."""
    result: FlatTree
    """What it returns, with a `jax.ShapeDtypeStruct` for each array."""
    tensors: dict[str, DerivedTensor]
    """The arrays of the result, by dotted path."""
    numbers: dict[str, DerivedTensor]
    """Its Python numbers and strings."""


def transformed(stored: Mapping[str, Source], transform: Callable[[Any], Any]) -> Transformed:
    shapes = {n: jax.ShapeDtypeStruct(x.shape, device_dtype(x.dtype)) for n, x in stored.items()}
    given = FlatTree(shapes, jax.ShapeDtypeStruct)
    try:
        graph, result = outside_set_mesh(traced_transform)(transform, given)
    except KeyError as error:
        name = error.args[0] if error.args else None
        if not isinstance(name, str) or name in stored:
            raise
        nearest = difflib.get_close_matches(name, stored, 3, cutoff=0)
        raise ValueError(
            f"The transform asks for {name!r}, but the checkpoint has no such tensor; the nearest "
            f"names are {nearest}. `reshard inspect` lists them all."
        ) from error
    used = {*graph.outputs, *(value for op in graph.ops for value in op.inputs)}
    pairs = zip(graph.inputs, given.names, strict=True)
    sources = {value: stored[name] for value, name in pairs if value in used}
    evaluator = Evaluator(sources, graph.ops)

    def derived(values: Iterable[tuple[str, Value]]) -> dict[str, DerivedTensor]:
        return {name: DerivedTensor(name, evaluator, value, value.dtype) for name, value in values}

    leaves = zip(result.outline.names, result.leaves, strict=True)
    numbers = {name: as_stored(leaf) for name, leaf in leaves if is_python_value(leaf)}
    return Transformed(
        Graph(tuple(sources), graph.ops, graph.outputs),
        [*sources.values()],
        result,
        derived(zip(result.names, graph.outputs, strict=True)),
        derived((name, Value(x.shape, x.dtype, x)) for name, x in numbers.items()),
    )


def with_floats_as(tensor: Source | DerivedTensor, dtype: DType | None) -> Source | DerivedTensor:
    """Return a tensor of floats cast to `dtype`, if there is one, and any other as it is."""
    if dtype is None or tensor.dtype == dtype or dtypes.kind(tensor.dtype) != "float":
        return tensor
    if isinstance(tensor, DerivedTensor):
        return attrs.evolve(tensor, dtype=dtype)
    value = Value(tensor.shape, device_dtype(tensor.dtype))
    return DerivedTensor(tensor.name, Evaluator({value: tensor}), value, dtype)


def _indices(piece: Piece) -> Indices:
    if len(piece) > 1:
        return np.concatenate([*map(as_array, piece)])
    return piece[0] if piece else range(0)
