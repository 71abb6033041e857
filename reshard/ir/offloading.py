"""Values in host memory, where a remat policy or `jax.device_put` may put them.

They keep their layout on the way there and back. JAX computes only on operands that share one
memory, so whatever else touches such a block fetches it first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from reshard.ir.graph import Graph, Op, Value
from reshard.utils.caches import cached


def offloaded_results(graph: Graph) -> list[str]:
    """Return a sentence for each result that cannot stay in host memory."""
    return [
        f"The function offloads result {number}, but it is returned in device memory."
        for number, value in enumerate(graph.outputs)
        if value.is_offloaded
    ]


def transfer(old: Value, new: Value, source_info: Any) -> Op:
    """Return the op that takes a value from one kind of memory to the other."""
    space = jax.memory.Space.Host if new.is_offloaded else jax.memory.Space.Device
    return Op(lax.device_put_p, _transfer_params(space), (old,), (new,), source_info)


@cached(2)
def _transfer_params(space: Any) -> dict[str, Any]:
    return jax.make_jaxpr(lambda x: jax.device_put(x, space))(0).eqns[0].params


def is_offloaded(block: Array) -> bool:
    return jax.typeof(block).memory_space is jax.memory.Space.Host


def fetched(block: Array) -> Array:
    """Return a block in device memory."""
    return jax.device_put(block, jax.memory.Space.Device) if is_offloaded(block) else block


def in_device_memory(
    function: Callable[[list[Array]], Sequence[Any]],
    blocks: Sequence[Array],
    offloads: Sequence[bool],
) -> list[Any]:
    """Return `function(blocks)`, with each result in host memory if `offloads` says so."""
    pairs = zip(function([*map(fetched, blocks)]), offloads, strict=True)
    return [jax.device_put(x, jax.memory.Space.Host) if offload else x for x, offload in pairs]
