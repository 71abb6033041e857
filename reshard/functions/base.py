"""`ReshardFunction`: one way to get from a layout to another."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Protocol, Self, TypeVar

from jax import Array

from reshard.functions.cost import Cost
from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.dtypes import DType
from reshard.layout.spec import TensorSpec, with_layout
from reshard.options import Options, options_or_default


class Described(Protocol):
    """A `DistTensor` or a `TensorSpec`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def dist_attr(self) -> TensorDistAttr: ...


class Movable(Described, Protocol):
    def _moved_by(
        self, function: ReshardFunction, target: TensorSpec, options: Options
    ) -> Self: ...


Tensor = TypeVar("Tensor", bound=Movable)


class ReshardFunction(abc.ABC):
    """Subclass this and pass it to `register_reshard_function` to give the planner a new move."""

    @abc.abstractmethod
    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        """Whether this function makes the move in one step."""

    @abc.abstractmethod
    def cost(self, spec: TensorSpec, dist_attr: TensorDistAttr, options: Options) -> Cost:
        """Return what a suitable move asks of its busiest device."""

    @abc.abstractmethod
    def apply(
        self, block: Array, spec: TensorSpec, dist_attr: TensorDistAttr, options: Options
    ) -> Array:
        """Return this device's new block. Runs inside `jax.shard_map`, with the axis names bound.

        `block` has the shape `spec.block_shape`, padding included, and so must the result in
        the new layout. A move to a mesh with further processes runs on one axis, "union", which
        lists the source's processes and then the others.
        """

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterable[TensorDistAttr]:
        """Return the layouts worth stepping to on the way to `goal`."""
        return [goal]

    def eval(
        self,
        tensor: Tensor,
        dist_attr: TensorDistAttr | Placements,
        *,
        options: Options | None = None,
    ) -> Tensor:
        """Return `tensor` moved by this function alone."""
        source, target = specs_of(tensor, dist_attr)
        if not self.is_suitable(source, target.dist_attr):
            raise ValueError(
                f"{type(self).__name__} cannot move {source.dist_attr} to {target.dist_attr}. "
                "Ask is_suitable first, or let tensor.reshard(...) find a route."
            )
        return tensor._moved_by(self, target, options_or_default(options))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def specs_of(
    tensor: Described, dist_attr: TensorDistAttr | Placements
) -> tuple[TensorSpec, TensorSpec]:
    """Return the specs at both ends of a move."""
    if not isinstance(tensor, TensorSpec):
        tensor = TensorSpec(tensor.shape, tensor.dtype, tensor.dist_attr)
    return tensor, with_layout(tensor, as_dist_attr(dist_attr, tensor.process_mesh))
