"""Everything that differs between the supported versions of JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])

CPU_COLLECTIVES_MUST_BLOCK = _VERSION < (0, 12)
"""Whether the CPU backend deadlocks when many programs with collectives are queued."""


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many operands of a `scan` equation are constants, and how many are carried."""
    if "ft_in" in params:
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and its constants. Before JAX 0.12, only a `ClosedJaxpr` has any."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
