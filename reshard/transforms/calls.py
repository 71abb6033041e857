"""The arguments of a transformed function, as a flat list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.tree_util import keystr

from reshard.devices.arrays import is_traced
from reshard.ir.arguments import Argument
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.partitioner.plain_arguments import plain_argument
from reshard.tensor import models
from reshard.tensor.dist_tensor import DistTensor, as_tensor, is_tensor, storage_of
from reshard.tensor.flat_tree import Outline, outline_of
from reshard.tensor.leaves import ARRAYS, NUMBERS, Leaf, described, mesh_for_specs
from reshard.tensor.tied_leaves import Ties
from reshard.utils import compat
from reshard.utils.units import counted

_PLAIN = (*ARRAYS, jax.ShapeDtypeStruct)


@attrs.frozen
class Static:
    """An argument that is part of the trace as it is, whatever it holds."""

    value: Any
    kind: type = attrs.field(default=attrs.Factory(lambda self: type(self.value), takes_self=True))


@attrs.frozen
class WeakSpec:
    """Stands for a tensor whose type is weak, which a `TensorSpec` does not record."""

    spec: TensorSpec


@attrs.frozen
class CallSignature:
    """What a trace depends on.

    Attributes:
        arguments: The arrays. Those of a shared NNX node are taken once, at its first path.
        weak: The numbers of the tensors among those whose types are weak.
        static: The leaves that are not arrays or numbers, each with its number among all leaves.
        leaves: For each array, where it lies and what kind it is, if results are to follow that.
        mesh: With those, the JAX mesh whose axes a bare `PartitionSpec` names.
        explicit_axes: Those of the tensors' meshes.
    """

    structure: Any
    arguments: tuple[Argument, ...]
    weak: tuple[int, ...]
    static: tuple[tuple[int, Static], ...]
    ties: Ties
    leaves: tuple[Leaf, ...]
    mesh: Any
    explicit_axes: tuple[tuple[ProcessMesh, tuple[str, ...]], ...]

    @property
    def outline(self) -> Outline:
        return outline_of(self.structure)

    @property
    def numbers(self) -> list[int]:
        """The number of each array among all leaves."""
        others = {*dict(self.static), *self.outline.repeats(self.ties)}
        return [n for n in range(self.structure.num_leaves) if n not in others]

    @property
    def paths(self) -> list[tuple[Any, ...]]:
        """The path of each array. It starts with 0 for `args` or 1 for `kwargs`."""
        paths = self.outline.paths
        return [paths[number] for number in self.numbers]

    @property
    def by_path(self) -> dict[tuple[Any, ...], int]:
        """The number of the array at each path, also at the further paths of a shared node."""
        outline, arrays = self.outline, {at: n for n, at in enumerate(self.numbers)}
        repeats = outline.repeats(self.ties)
        pairs = ((path, repeats.get(at, at)) for at, path in enumerate(outline.paths))
        return {path: arrays[at] for path, at in pairs if at in arrays}

    def arrays_of(
        self, argnums: Sequence[int], option: str = "donate_argnums"
    ) -> dict[tuple[Any, ...], int]:
        """Return the part of `by_path` within some of the positional arguments."""
        count = len(self.structure.children()[0].children())
        if missing := [n for n in argnums if n not in range(count)]:
            raise ValueError(
                f"{option} names {missing}, but got {counted(count, 'positional argument')}."
            )
        pairs = self.by_path.items()
        return {path: n for path, n in pairs if not path[0].idx and path[1].idx in argnums}

    def names(self) -> list[str]:
        """Return the path of each array, such as `0['w']` for a key of the first argument."""
        return [keystr(path[1:2], simple=True) + keystr(path[2:]) for path in self.paths]

    def rebuilt(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves: list[Any] = [None] * self.structure.num_leaves
        for number, array in zip(self.numbers, arrays, strict=True):
            leaves[number] = array
        for number, leaf in self.static:
            leaves[number] = leaf.value
        return models.tied(self.structure.unflatten(leaves), self.ties)


def dotted_path(path: Sequence[Any], parameters: Sequence[str]) -> str:
    """Return a path within `(args, kwargs)` as one that starts with the name of a parameter."""
    first, *rest = (keystr((key,), simple=True) for key in path[1:])
    is_named = not path[0].idx and int(first) < len(parameters)
    return ".".join([parameters[int(first)] if is_named else first, *rest])


def flattened(
    args: tuple[Any, ...], kwargs: dict[str, Any], with_locations: bool
) -> tuple[CallSignature, list[Any], Sequence[Any]]:
    """Return a call, its arrays (a DistTensor gives its storage), and its NNX nodes.

    Args:
        with_locations: Describe the leaves in full. With NNX nodes, they always are.
    """
    leaves, structure = jax.tree.flatten((args, kwargs), is_tensor)
    outline = outline_of(structure)
    nodes = models.nodes_in((args, kwargs)) if outline.nodes else ()
    ties = models.ties_of(nodes) if nodes else ()
    numbered: Iterable[tuple[int, Any]] = enumerate(leaves)
    if ties:
        repeats = outline.repeats(ties)
        numbered = [(number, leaf) for number, leaf in numbered if number not in repeats]
    given, weak, static, explicit_axes = [], [], [], {}
    pairs: list[tuple[Any, Argument]] = []
    for number, leaf in numbered:
        if isinstance(leaf, DistTensor) or isinstance(leaf := as_tensor(leaf), DistTensor):
            pairs.append(pair := storage_of(leaf))
            if pair[0].weak_type:
                weak.append(len(pairs) - 1)
        elif isinstance(leaf, WeakSpec):
            weak.append(len(pairs))
            pairs.append((leaf := leaf.spec, leaf))
        elif isinstance(leaf, TensorSpec):
            pairs.append((leaf, leaf))
        elif isinstance(leaf, _PLAIN) or (
            isinstance(leaf, NUMBERS) and number not in outline.settings
        ):
            pairs.append((leaf, plain_argument(leaf)))
        else:
            _check_is_constant(leaf)
            static.append((number, static_of(leaf)))
            continue
        given.append(leaf)
        if isinstance(leaf, DistTensor) and (mesh := leaf.process_mesh).explicit_axes:
            explicit_axes[mesh] = mesh.explicit_axes
    locations = tuple(map(_described, given)) if with_locations or nodes else ()
    call = CallSignature(
        structure,
        tuple([argument for _, argument in pairs]),
        tuple(weak),
        tuple(static),
        ties,
        locations,
        mesh_for_specs(*locations) if with_locations else None,
        tuple(explicit_axes.items()),
    )
    return call, [x for x, _ in pairs], nodes


def with_static(args: tuple[Any, ...], argnums: Sequence[int]) -> tuple[Any, ...]:
    """Return the positional arguments, with those of some numbers marked as static."""
    numbers = {n if n >= 0 else n + len(args) for n in argnums}
    return (
        tuple(static_of(x) if n in numbers else x for n, x in enumerate(args)) if numbers else args
    )


def static_of(value: Any) -> Static:
    if isinstance(value, Static):
        return value
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"An argument of type {type(value).__name__} is neither an array nor hashable. "
            "Close over it, or register it as a pytree."
        ) from None
    return Static(value)


def _check_is_constant(leaf: Any) -> None:
    """Refuse a leaf that would become a part of the trace, although it holds arrays that change."""
    models.check_is_pytree(leaf)
    if isinstance(leaf, jax.Ref):
        raise TypeError(
            "An argument holds a jax.Ref, which has no layout. Pass an array, or an nnx.Variable "
            "without ref=True."
        )


def _described(x: Any) -> Leaf:
    """Under a bare `jax.grad`, a traced array still shows where it lies."""
    value = compat.value_under(x) if is_traced(x) else None
    return described(value if isinstance(value, jax.Array | np.ndarray) else x)
