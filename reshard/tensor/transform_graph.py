"""A transform, which is JAX code from one tree to another, as a graph of ops on numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax.extend import core

from reshard.devices.arrays import as_numbers, is_key
from reshard.ir.graph import Graph
from reshard.ir.reader import Reader
from reshard.layout.spec import TensorSpec
from reshard.tensor.dist_tensor import DistTensor
from reshard.tensor.flat_tree import FlatTree
from reshard.utils.units import quoted

# For each argument and each result of a function, JAX does as much work as for an op. So all
# sources are made by one op, from a sample of each type, and all results are read by another.
_sources_p, _results_p = core.Primitive("sources"), core.Primitive("results")
_sources_p.multiple_results = True
_sources_p.def_abstract_eval(lambda *samples, order: [samples[kind] for kind in order])
_results_p.def_abstract_eval(lambda token, *results: token)


def traced_transform(transform: Callable[[Any], Any], sources: FlatTree) -> tuple[Graph, FlatTree]:
    """Return the graph from the arrays of `sources` to those of the result, and that result.

    The result's arrays are `jax.ShapeDtypeStruct`s. In the graph, random keys come and go as their
    integers, and control flow is one op without bodies.
    """
    if not callable(transform):
        raise TypeError(f"transform is a function from one tree to another, got {transform!r:.80}.")
    dtypes, seen = [leaf.dtype for leaf in sources.described], []
    kinds: dict[tuple[tuple[int, ...], Any, bool], int] = {}
    order = tuple(
        kinds.setdefault((x.shape, x.dtype, x.is_weak), len(kinds)) for x in sources.described
    )

    def flat(token: Any, *samples: Any) -> Any:
        pairs = zip(_sources_p.bind(*samples, order=order) if order else (), dtypes, strict=True)
        given = [jax.random.wrap_key_data(x, dtype=d) if is_key(d) else x for x, d in pairs]
        result = FlatTree(transform(sources.rebuilt(given)))
        for name, x in zip(result.names, result.arrays, strict=True):
            if isinstance(x, DistTensor | TensorSpec):
                raise TypeError(
                    f"The transform returns {quoted(name, 'its result')} as a {type(x).__name__}, "
                    "which it closes over. Make that one of the sources."
                )
        made = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in result.arrays]
        types = functools.cache(jax.ShapeDtypeStruct)
        shapes = [types(x.shape, x.dtype, weak_type=x.weak_type) for x in map(jax.typeof, made)]
        seen.append(result.with_arrays(shapes))
        pairs = zip(made, shapes, strict=True)
        numbers = [jax.random.key_data(x) if is_key(like.dtype) else x for x, like in pairs]
        return _results_p.bind(token, *numbers)

    jaxpr = jax.make_jaxpr(flat)(False, *(as_numbers(*kind) for kind in kinds))
    traced = Reader(keep_control_flow=True).graph(jaxpr)
    *ops, last = traced.ops
    if ops and ops[0].primitive is _sources_p:
        inputs = ops.pop(0).outputs
    else:  # No result reads a source.
        inputs = tuple(attrs.evolve(traced.inputs[1 + kind]) for kind in order)
    for op in ops:
        if op.has_effects:
            raise ValueError(
                f"At {op.source}, {op.name} has a side effect, but a transform runs in parts and "
                "in any order. Do that outside of it."
            )
    return Graph(inputs, tuple(ops), last.inputs[1:]), seen[0]
