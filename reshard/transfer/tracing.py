"""A transform, which is JAX code from one tree to another, as a graph of ops on numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from reshard.arrays import as_numbers, is_key
from reshard.flat_tree import FlatTree
from reshard.layout.spec import TensorSpec
from reshard.propagation.graph import Graph
from reshard.propagation.reading import Reader
from reshard.tensor import DistTensor


def traced_transform(transform: Callable[[Any], Any], sources: FlatTree) -> tuple[Graph, FlatTree]:
    """Return the graph from the arrays of `sources` to those of the result, and that result.

    The result's arrays are `jax.ShapeDtypeStruct`s. In the graph, random keys come and go as their
    integers, and control flow is one op without bodies.
    """
    if not callable(transform):
        raise TypeError(f"transform is a function from one tree to another, got {transform!r:.80}.")
    dtypes, seen = [leaf.dtype for leaf in sources.described], []

    def flat(*arrays: Any) -> list[Any]:
        pairs = zip(arrays, dtypes, strict=True)
        given = [jax.random.wrap_key_data(x, dtype=d) if is_key(d) else x for x, d in pairs]
        result = FlatTree(transform(sources.rebuilt(given)))
        for name, x in zip(result.names, result.arrays, strict=True):
            if isinstance(x, DistTensor | TensorSpec):
                raise TypeError(
                    f"The transform returns {name!r} as a {type(x).__name__}, which it closes "
                    "over. Make that one of the sources."
                )
        made = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in result.arrays]
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in made]
        seen.append(FlatTree(result.rebuilt(shapes), jax.ShapeDtypeStruct))
        return [jax.random.key_data(x) if is_key(x.dtype) else x for x in made]

    shapes = {leaf: as_numbers(leaf.shape, leaf.dtype) for leaf in set(sources.described)}
    jaxpr = jax.make_jaxpr(flat)(*map(shapes.get, sources.described))
    graph = Reader(keep_control_flow=True).graph(jaxpr)
    for op in graph.ops:
        if op.has_effects:
            raise ValueError(
                f"At {op.source}, {op.name} has a side effect, but a transform runs in parts and "
                "in any order. Do that outside of it."
            )
    return graph, seen[0]
