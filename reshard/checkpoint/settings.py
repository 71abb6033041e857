"""The JAX settings of a caller that reading and writing a checkpoint must not follow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from reshard.devices.programs import outside_set_mesh

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_default_settings(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function` ignore `jax.set_mesh`, `jax.disable_jit` and a transfer guard.

    A guard is for transfers that happen unasked, and a checkpoint's are asked for.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with jax.transfer_guard("allow"), jax.disable_jit(False):
            return function(*arguments, **keywords)

    return outside_set_mesh(call)
