"""Sharding rules: how each JAX primitive may be cut, and its per-device code when it is.

A `rule` lists `factors`, as an einsum does, from which `strategies` derives the layouts that an op
can run in. `registry` finds an op's rule in the other files, each of which covers a family of ops.
"""
