"""Paddle's spellings: `import reshard.paddle as dist` stands in for `paddle.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reshard.layout import placements as _placements
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, as_mesh
from reshard.layout.placements import Partial, Placement, Shard
from reshard.layout.placements import Replicated as Replicate
from reshard.tensor.dist_tensor import DistTensor

__all__ = [
    "Partial",
    "Placement",
    "ProcessMesh",
    "ReduceType",
    "Replicate",
    "Shard",
    "dtensor_from_fn",
    "reshard",
    "shard_tensor",
    "unshard_dtensor",
]


class ReduceType:
    """The members of `reshard.ReduceType`, under Paddle's names."""

    kRedSum = _placements.ReduceType.SUM
    kRedMax = _placements.ReduceType.MAX
    kRedMin = _placements.ReduceType.MIN
    kRedProd = _placements.ReduceType.PROD
    kRedAvg = _placements.ReduceType.AVG
    kRedAny = _placements.ReduceType.ANY
    kRedAll = _placements.ReduceType.ALL


def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    dtype: Any = None,
    place: None = None,
    stop_gradient: bool | None = None,
) -> DistTensor:
    """Return a copy of a number, a list or an array, laid out on a mesh.

    Args:
        place: Must be None, since the mesh names the devices.
        stop_gradient: If True, no gradient flows back to `data`.
    """
    if place is not None:
        raise ValueError(f"Got place={place!r}, but the mesh names the devices. Leave it out.")
    if dtype is not None:
        is_on_devices = isinstance(data, DistTensor | jax.Array)
        data = data.astype(dtype) if is_on_devices else np.asarray(data, jnp.dtype(dtype))
    if stop_gradient and isinstance(data, DistTensor | jax.Array):
        data = jax.lax.stop_gradient(data)
    return DistTensor(data, _layout(mesh, placements))


def reshard(
    dist_tensor: DistTensor, mesh: ProcessMesh, placements: Sequence[Placement]
) -> DistTensor:
    """Return the same value in another layout, on any mesh."""
    return _checked(dist_tensor, "reshard").reshard(_layout(mesh, placements))


def dtensor_from_fn(
    fn: Callable[..., Any],
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    *args: Any,
    **kwargs: Any,
) -> DistTensor:
    """Return `fn(*args, **kwargs)`, laid out on a mesh. As in Paddle, it is first made whole."""
    return shard_tensor(fn(*args, **kwargs), mesh, placements)


def unshard_dtensor(dist_tensor: DistTensor) -> jax.Array:
    """Return the whole value as a JAX array, which every device of the tensor's mesh holds."""
    return _checked(dist_tensor, "unshard_dtensor").reshard("R").to_jax()


def _layout(mesh: ProcessMesh, placements: Sequence[Placement]) -> TensorDistAttr:
    """Paddle replicates along the last axes if it is given no placements for them."""
    if isinstance(placements, list | tuple) and all(isinstance(p, Placement) for p in placements):
        placements = [*placements, *[Replicate()] * (as_mesh(mesh).ndim - len(placements))]
    return TensorDistAttr(mesh, placements)


def _checked(tensor: Any, function: str) -> DistTensor:
    if not isinstance(tensor, DistTensor):
        raise TypeError(
            f"{function} takes a DistTensor, got {type(tensor).__name__}. Use shard_tensor first."
        )
    return tensor
