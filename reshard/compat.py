"""Everything that differs between the supported versions of JAX."""

import jax

_VERSION = tuple(int(part) for part in jax.__version__.split(".")[:2])

CPU_COLLECTIVES_MUST_BLOCK = _VERSION < (0, 12)
"""Whether the CPU backend deadlocks when many programs with collectives are queued."""
