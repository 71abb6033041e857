"""The arguments of a transformed function, as a flat list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.tree_util import keystr

from reshard import compat, models
from reshard.flat_tree import Outline, outline_of
from reshard.layout.mesh import ProcessMesh
from reshard.layout.spec import TensorSpec
from reshard.leaves import ARRAYS, NUMBERS, Leaf, described, mesh_for_specs
from reshard.propagation.arguments import Argument, plain_argument
from reshard.storage.native import is_traced
from reshard.tensor import DistTensor, is_tensor, storage_of
from reshard.ties import Ties
from reshard.units import counted

_PLAIN = (*ARRAYS, jax.ShapeDtypeStruct)


@attrs.frozen
class Static:
    """An argument that is part of the trace as it is, whatever it holds."""

    value: Any
    kind: type = attrs.field(default=attrs.Factory(lambda self: type(self.value), takes_self=True))


@attrs.frozen
class Call:
    """What a trace depends on.

    Attributes:
        static: The leaves that are not arrays or numbers, each with its number among all leaves.
        leaves: For each array, where it lies and what kind it is, if results are to follow that.
        mesh: With those, the JAX mesh whose axes a bare `PartitionSpec` names.
        explicit_axes: Those of the tensors' meshes.
    """

    structure: Any
    arguments: tuple[Argument, ...]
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
        static = dict(self.static)
        return [n for n in range(self.structure.num_leaves) if n not in static]

    @property
    def paths(self) -> list[tuple[Any, ...]]:
        """The path of each array. It starts with 0 for `args` or 1 for `kwargs`."""
        paths = self.outline.paths
        return [paths[number] for number in self.numbers]

    def arrays_of(self, argnums: Sequence[int], option: str = "donate_argnums") -> tuple[int, ...]:
        """Return the numbers of the arrays within some of the positional arguments."""
        count = len(self.structure.children()[0].children())
        if missing := [n for n in argnums if n not in range(count)]:
            raise ValueError(
                f"{option} names {missing}, but got {counted(count, 'positional argument')}."
            )
        starts = ((path[0].idx, getattr(path[1], "idx", None)) for path in self.paths)
        return tuple(n for n, (side, at) in enumerate(starts) if not side and at in argnums)

    def names(self) -> list[str]:
        """Return the path of each array, such as `0['w']` for a key of the first argument."""
        return [keystr(path[1:2], simple=True) + keystr(path[2:]) for path in self.paths]

    def dotted_paths(self, parameters: Sequence[str]) -> list[str]:
        """Return the path of each array, such as `params.w`, given the parameters' names."""

        def dotted(path: tuple[Any, ...]) -> str:
            first, *rest = (keystr((key,), simple=True) for key in path[1:])
            is_named = not path[0].idx and int(first) < len(parameters)
            return ".".join([parameters[int(first)] if is_named else first, *rest])

        return [*map(dotted, self.paths)]

    def rebuilt(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(arrays)
        for number, leaf in self.static:
            leaves.insert(number, leaf.value)
        return models.tied(self.structure.unflatten(leaves), self.ties)


def flattened(
    args: tuple[Any, ...], kwargs: dict[str, Any], with_places: bool = False
) -> tuple[Call, list[Any]]:
    """Return a call, and its arrays: the storage of each DistTensor, and the plain ones.

    Args:
        with_places: Describe the leaves in full. With NNX variables, they always are.
    """
    leaves, structure = jax.tree.flatten((args, kwargs), is_tensor)
    outline = outline_of(structure)
    given, static, explicit_axes = [], [], {}
    pairs: list[tuple[Any, Argument]] = []
    for number, leaf in enumerate(leaves):
        if isinstance(leaf, DistTensor):
            pairs.append(storage_of(leaf))
        elif isinstance(leaf, TensorSpec):
            pairs.append((leaf, leaf))
        elif isinstance(leaf, _PLAIN) or (
            isinstance(leaf, NUMBERS) and number not in outline.settings
        ):
            pairs.append((leaf, plain_argument(leaf)))
        else:
            static.append((number, static_of(leaf)))
            continue
        given.append(leaf)
        if isinstance(leaf, DistTensor) and (mesh := leaf.process_mesh).explicit_axes:
            explicit_axes[mesh] = mesh.explicit_axes
    places = tuple(map(_described, given)) if with_places or outline.variables else ()
    call = Call(
        structure,
        tuple([argument for _, argument in pairs]),
        tuple(static),
        models.ties_in((args, kwargs)) if outline.variables else (),
        places,
        mesh_for_specs(*places) if with_places else None,
        tuple(explicit_axes.items()),
    )
    return call, [x for x, _ in pairs]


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


def _described(x: Any) -> Leaf:
    """Under a bare `jax.grad`, a traced array still shows where it lies."""
    value = compat.value_under(x) if is_traced(x) else None
    return described(value if isinstance(value, jax.Array | np.ndarray) else x)
