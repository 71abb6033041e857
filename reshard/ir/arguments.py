"""What a program knows of its arguments, and how plain arrays get onto its mesh."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from jax.sharding import Sharding

from reshard.layout.spec import TensorSpec


class Plain(NamedTuple):
    """An argument that is not a distributed tensor.

    Attributes:
        sharding: How it lies, if that is on several devices.
        is_hidden: Whether a JAX transformation hides how it lies.
    """

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    sharding: Sharding | None = None
    is_hidden: bool = False

    @property
    def is_cut(self) -> bool:
        return self.sharding is not None and not self.sharding.is_fully_replicated


Argument: TypeAlias = TensorSpec | Plain
