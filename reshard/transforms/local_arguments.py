"""The layouts in which a function under `local_map` takes its arguments."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from reshard.devices.arrays import is_key
from reshard.ir.markers import WHOLE, captured, noted_layout, spmd_context
from reshard.layout.dist_attr import TensorDistAttr, as_dist_attr, as_layout, replicated
from reshard.layout.mesh import ProcessMesh
from reshard.layout.placements import Replicated, Shard
from reshard.layout.rules import Rules
from reshard.layout.spec import TensorSpec, with_layout
from reshard.partitioner.manual.layout_probes import (
    Layouts,
    Site,
    UnknownLayoutError,
    current_trial,
    probed,
)
from reshard.rules.factors import chains_of
from reshard.rules.strategies import laid
from reshard.tensor.dist_tensor import DistTensor, is_tensor, spec_of, storage_of
from reshard.tensor.flat_tree import FlatTree
from reshard.tensor.leaves import about, is_target
from reshard.tensor.tree import reshard

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MOST_GUESSES = 64


def meshes_in(tree: Any) -> list[ProcessMesh]:
    """Return the meshes of the tensors and layouts in a tree."""
    leaves = jax.tree.leaves(tree, is_tensor)
    layouts = (as_layout(x) if isinstance(x, jax.NamedSharding) else x for x in leaves)
    return [*dict.fromkeys(x.process_mesh for x in layouts if hasattr(x, "process_mesh"))]


def resharded(args: tuple[Any, ...], in_attrs: Any, others: Any) -> tuple[Any, ...]:
    """Return the positional arguments as `in_attrs` lays them out. `others` may name the mesh."""
    flat = FlatTree(args)
    tensors = [x for x in flat.arrays if is_tensor(x)]
    cut = [
        x.location.layout
        for x in flat.described
        if x.location and x.location.layout.process_mesh.size > 1
    ]
    layouts = _asked(flat, in_attrs, first_mesh([in_attrs, tensors, others, cut]))
    numbers = [number for number, layout in enumerate(layouts) if layout]
    moved = iter(reshard([flat.arrays[n] for n in numbers], [layouts[n] for n in numbers]))
    pairs = zip(flat.arrays, layouts, strict=True)
    return flat.rebuilt([next(moved) if layout else x for x, layout in pairs])


class SpmdArguments:
    """The arguments of a function under `local_map` inside `spmd`, which are whole arrays.

    Attributes:
        mesh: That of bare placements.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_attrs: Any, out_attrs: Any
    ) -> None:
        self._flats, self._out_attrs = (FlatTree(args), FlatTree(kwargs)), out_attrs
        self._arrays = [x for flat in self._flats for x in flat.arrays]
        self._names = [name for flat in self._flats for name in flat.names]
        known = [
            x.dist_attr if isinstance(x, DistTensor) else noted_layout(x) for x in self._arrays
        ]
        self.mesh = spmd_context.value.mesh or first_mesh([in_attrs, known, out_attrs])
        asked = itertools.zip_longest(_asked(self._flats[0], in_attrs, self.mesh), known)
        self._layouts = [
            WHOLE if is_key(x.dtype) else new or old
            for x, (new, old) in zip(self._arrays, asked, strict=True)
        ]
        self._unknown = [number for number, layout in enumerate(self._layouts) if layout is None]

    def inferred(self, f: Callable[..., Any], result_shapes: Callable[[Layouts], Any]) -> Layouts:
        """Return a layout for each array that has none. See `layout_probes.py`."""
        if not self._unknown:
            return ()
        names = tuple(self._names[number] for number in self._unknown)
        if (trial := current_trial.value) is None:
            raise UnknownLayoutError(names[0])
        shapes = tuple(self._arrays[number].shape for number in self._unknown)
        kind = getattr(f, "__code__", None), names, shapes
        site = Site(len(trial.used), kind, self.mesh, names, shapes)
        for place, number in enumerate(self._unknown):
            self._arrays[number] = probed(self._arrays[number], site, place)
        likely = [self._likely_layouts(self._arrays[n], trial.tensors) for n in self._unknown]
        return trial.choose(site, itertools.islice(_in_turn(likely), _MOST_GUESSES), result_shapes)

    def with_specs(self, inferred: Layouts) -> tuple[Arguments, dict[int, Any]]:
        """Return the arguments with a `TensorSpec` for each array that has blocks.

        With them come those arrays, by the `id` of their specs.
        """
        values: dict[int, Any] = {}

        def taken(name: str, x: Any, layout: Any) -> Any:
            if layout is WHOLE:
                return x
            value = captured(*storage_of(x)) if isinstance(x, DistTensor) else jax.numpy.asarray(x)
            shape, dtype = value.shape, value.dtype
            spec = about(name, lambda: TensorSpec(shape, dtype, as_dist_attr(layout, self.mesh)))
            values[id(spec)] = value
            return spec

        missing = iter(inferred)
        layouts = [next(missing) if layout is None else layout for layout in self._layouts]
        leaves = map(taken, self._names, self._arrays, layouts)
        args, kwargs = (f.rebuilt([*itertools.islice(leaves, len(f.arrays))]) for f in self._flats)
        return (args, kwargs), values

    def _likely_layouts(self, x: Any, tensors: Sequence[TensorSpec]) -> list[TensorDistAttr]:
        """Return that of each tensor or row of its shape, those of the results, and plain ones."""
        blank = TensorSpec(x.shape, x.dtype, replicated(self.mesh))
        found = [
            laid(blank, chains_of(spec)[extra:]).dist_attr
            for spec in tensors
            if (extra := spec.ndim - x.ndim) >= 0 and spec.shape[extra:] == x.shape
            if spec.process_mesh == self.mesh
        ]
        plain = itertools.product([Replicated(), *map(Shard, range(x.ndim))], repeat=self.mesh.ndim)
        named = jax.tree.leaves(self._out_attrs, is_target)
        for target in (*filter(is_target, named), *itertools.islice(plain, _MOST_GUESSES)):
            with contextlib.suppress(TypeError, ValueError):
                found.append(with_layout(blank, as_dist_attr(target, self.mesh)).dist_attr)
        return [*dict.fromkeys(found)]


def _in_turn(likely: Sequence[Sequence[TensorDistAttr]]) -> Iterator[Layouts]:
    """Yield each way to take one layout from every list, those with the least total rank first."""
    first = (0,) * len(likely)
    waiting, seen = collections.deque([first]), {first}
    while waiting:
        ranks = waiting.popleft()
        yield tuple(layouts[rank] for layouts, rank in zip(likely, ranks, strict=True))
        for number, layouts in enumerate(likely):
            later = (*ranks[:number], ranks[number] + 1, *ranks[number + 1 :])
            if later[number] < len(layouts) and later not in seen:
                seen.add(later)
                waiting.append(later)


def first_mesh(trees: Sequence[Any]) -> ProcessMesh:
    if not (meshes := meshes_in(trees)):
        raise ValueError(
            "local_map needs a mesh. Pass a DistTensor, or a TensorDistAttr in in_attrs or "
            "out_attrs."
        )
    return meshes[0]


def _asked(flat: FlatTree, in_attrs: Any, mesh: ProcessMesh) -> list[TensorDistAttr | None]:
    """Return the layout that `in_attrs` gives each array, or None for one that it leaves."""
    if isinstance(in_attrs, Rules):
        targets = [location and location.layout for location in flat.locations(in_attrs)]
    elif is_target(in_attrs):
        targets = [in_attrs] * len(flat.arrays)
    else:
        tree = tuple(in_attrs) if isinstance(in_attrs, list) else in_attrs
        try:
            wanted = flat.matched(tree, mesh.dim_names)
        except ValueError as error:
            raise ValueError(f"in_attrs does not fit the positional arguments. {error}") from None
        targets = [wanted[number] for number in flat.numbers]

    def layout(x: Any, target: Any) -> TensorDistAttr | None:
        if target is None:
            return None
        found = spec_of(target).dist_attr if is_tensor(target) else as_dist_attr(target, mesh)
        if not is_key(x.dtype):
            return TensorSpec(x.shape, x.dtype, found).dist_attr
        if x.ndim and not found.is_replicated():
            raise ValueError("Random keys arrive whole. Give them R, and index them by axis_index.")
        return None

    rows = zip(flat.names, flat.arrays, targets, strict=True)
    return [about(name, layout, x, target) for name, x, target in rows]
