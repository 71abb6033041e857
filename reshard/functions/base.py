"""`ReshardFunction`: one way to get from a layout to another."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array

from reshard.collectives.cost import Cost
from reshard.functions.step import Move, Step, full_cost, run_steps
from reshard.hardware.options import Options, options_or_default
from reshard.layout.changes import Change, change_between
from reshard.layout.dist_attr import Placements, TensorDistAttr, as_dist_attr
from reshard.layout.dtypes import DType
from reshard.layout.spec import TensorSpec, with_layout


class Described(Protocol):
    """A `DistTensor` or a `TensorSpec`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def dist_attr(self) -> TensorDistAttr: ...


Tensor = TypeVar("Tensor", bound=Described)


class ReshardFunction(abc.ABC):
    """Subclass this and pass it to `register_reshard_function` to give the planner a new move.

    Write `is_suitable` and `step`. In place of `step`, you may write `cost` and `apply`.
    """

    @abc.abstractmethod
    def is_suitable(self, tensor: Described, dist_attr: TensorDistAttr) -> bool:
        """Whether this function makes the move in one step."""

    def step(self, move: Move) -> Step:
        """Return how a suitable move is made."""
        raise TypeError(f"{type(self).__name__} needs a step method, or both cost and apply.")

    def candidates(self, spec: TensorSpec, goal: TensorDistAttr) -> Iterable[TensorDistAttr]:
        """Return the layouts worth stepping to on the way to `goal`."""
        return [goal]

    def least_rounds(self, move: Move) -> float | None:
        """Return a lower bound on the rounds, if `step` is slow and should wait until it matters.

        Infinity makes the move a last resort.
        """
        return None

    def cost(self, spec: TensorSpec, dist_attr: TensorDistAttr, options: Options) -> Cost:
        """Return what a suitable move asks of its busiest device."""
        move = Move(*specs_of(spec, dist_attr), options)
        if 0 in spec.shape:
            return Cost()
        cost = full_cost(self.step(move), move)
        return Cost(cost.rounds, cost.received, cost.scratch)

    def apply(
        self, block: Array, spec: TensorSpec, dist_attr: TensorDistAttr, options: Options
    ) -> Array:
        """Return this device's new block. Runs inside `jax.shard_map`, with the axis names bound.

        `block` has the shape `spec.block_shape`, padding included, and so must the result in
        the new layout. A move to a mesh with further processes runs on one axis, "union", which
        lists the source's processes and then the others.
        """
        move = Move(*specs_of(spec, dist_attr), options)
        if 0 in spec.shape:
            return jnp.zeros(move.target.block_shape, spec.dtype)
        return run_steps([self.step(move)], [block])[0]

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
        return moved_by(tensor, self, Move(source, target, options_or_default(options)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@functools.singledispatch
def moved_by(tensor: Any, function: ReshardFunction, move: Move) -> Any:
    """Move a tensor by one function. `DistTensor`, which lies above this file, registers how."""
    raise TypeError(f"eval moves a DistTensor, got {type(tensor).__name__}.")


def specs_of(
    tensor: Described, dist_attr: TensorDistAttr | Placements
) -> tuple[TensorSpec, TensorSpec]:
    """Return the specs at both ends of a move."""
    if not isinstance(tensor, TensorSpec):
        tensor = TensorSpec(tensor.shape, tensor.dtype, tensor.dist_attr)
    return tensor, with_layout(tensor, as_dist_attr(dist_attr, tensor.process_mesh))


def change_of(tensor: Described, dist_attr: TensorDistAttr) -> Change:
    """Return what a move does to each mesh axis. One to another mesh counts as doing nothing."""
    source, target = specs_of(tensor, dist_attr)
    return change_between(source, target if source.process_mesh == target.process_mesh else source)
