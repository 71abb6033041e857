"""Paddle's spellings: `import reshard.paddle as dist` stands in for `paddle.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from reshard.layout import placements as _placements
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.mesh import ProcessMesh, as_mesh
from reshard.layout.placements import Partial, Placement, Shard
from reshard.layout.placements import Replicated as Replicate
from reshard.pipelines import schedules, stages
from reshard.tensor.dist_tensor import DistTensor
from reshard.transforms import optimizer as _optimizer
from reshard.transforms.microbatched import microbatched
from reshard.transforms.pipeline import pipeline
from reshard.transforms.spmd import spmd

__all__ = [
    "Partial",
    "Placement",
    "ProcessMesh",
    "ReduceType",
    "Replicate",
    "Shard",
    "Strategy",
    "dtensor_from_fn",
    "reshard",
    "shard_layer",
    "shard_optimizer",
    "shard_tensor",
    "to_static",
    "unshard_dtensor",
]

_SCHEDULES = {
    "FThenB": schedules.GPIPE,
    "1F1B": schedules.ONE_F_ONE_B,
    "VPP": schedules.INTERLEAVED,
    "ZBH1": schedules.ZERO_BUBBLE,
}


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


def shard_layer(
    layer: Any,
    process_mesh: ProcessMesh,
    shard_fn: Callable[[str, Any, ProcessMesh], None] | None = None,
) -> Any:
    """Lay the weights of a Flax NNX module out in place, and return it.

    Args:
        shard_fn: Is called with the name of each module in it, that module and the mesh. Whatever
            it does not make a DistTensor is replicated.
    """
    from flax import nnx

    _check_module(layer, "shard_layer")
    if shard_fn:
        for path, module in [*nnx.iter_modules(layer)]:
            shard_fn(".".join(map(str, path)), module, process_mesh)
    for _, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.Param | nnx.BatchStat):
            value = node.get_value()
            if value is not None and not isinstance(value, DistTensor):
                node.set_value(shard_tensor(value, process_mesh, []))
    return layer


def shard_optimizer(optimizer: Any) -> Any:
    """Return an optax transformation like this one, whose state lies as the parameters do."""
    return _optimizer.shard_optimizer(optimizer)


@attrs.define(kw_only=True)
class _PipelineConfig:
    enable: bool = False
    schedule_mode: str = "1F1B"
    accumulate_steps: int = 1


class Strategy:
    """The settings of `to_static`. Of Paddle's, it has those of `pipeline`, and refuses others."""

    __slots__ = ("pipeline",)

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        if others := [name for name in config or {} if name != "pipeline"]:
            raise ValueError(f"A Strategy has only the settings of 'pipeline', got {others}.")
        self.pipeline = _PipelineConfig(**(config or {}).get("pipeline", {}))


def to_static(
    layer: Any,
    loader: Any = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    strategy: Strategy | None = None,
) -> Callable[..., Any]:
    """Return a training step. It takes the inputs and then the labels, and returns the loss.

    Args:
        layer: A Flax NNX module, which each call updates in place. In a pipeline, the meshes of
            its weights are the stages, in the order of their process ids.
        loader: Is not read, since the shapes are those of each call.
        loss: Takes the layer's output and the labels.
        optimizer: An `nnx.Optimizer`.
    """
    from flax import nnx

    _check_module(layer, "to_static")
    if not callable(loss) or not isinstance(optimizer, nnx.Optimizer):
        raise TypeError(
            "to_static makes a training step, so it needs a loss function and an nnx.Optimizer. "
            "To evaluate or to predict, use reshard.spmd."
        )
    config = (strategy or Strategy()).pipeline
    gradient: Callable[..., Any] = nnx.value_and_grad(
        lambda layer, batch: loss(layer(*batch[:-1]), batch[-1]),
        argnums=nnx.DiffState(0, optimizer.wrt),
    )

    def train(layer: Any, optimizer: Any, batch: Sequence[Any]) -> Any:
        value, grads = gradient(layer, batch)
        optimizer.update(layer, grads)
        return value

    step: Callable[..., Any]
    if not config.enable:
        step = spmd(train)
    elif schedule := _SCHEDULES.get(config.schedule_mode):
        gradient = microbatched(gradient, config.accumulate_steps)
        step = pipeline(train, _stages_of(layer), schedule=schedule)
    else:
        raise ValueError(f"schedule_mode is one of {[*_SCHEDULES]}, got {config.schedule_mode!r}.")
    return lambda *batch: step(layer, optimizer, batch)


def _stages_of(layer: Any) -> ProcessMesh | list[ProcessMesh]:
    leaves = jax.tree.leaves(layer, lambda x: isinstance(x, DistTensor))
    meshes = [*dict.fromkeys(x.process_mesh for x in leaves if isinstance(x, DistTensor))]
    spanning = (m for m in meshes if stages.AXIS in m.dim_names and m.get_dim_size(stages.AXIS) > 1)
    if whole := next(spanning, None):
        return whole
    if not meshes[1:]:
        raise ValueError(
            "A pipeline needs weights on at least two meshes. Put each part of the layer on its "
            "stage first, as in shard_layer(part, mesh.get_mesh_with_dim('pp', stage))."
        )
    return sorted(meshes, key=lambda mesh: min(mesh.process_ids))


def _check_module(layer: Any, function: str) -> None:
    from flax import nnx

    if not isinstance(layer, nnx.Module):
        raise TypeError(f"{function} takes a Flax NNX module, got {type(layer).__name__}.")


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
