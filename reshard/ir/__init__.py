"""A traced JAX function as a graph of ops, which the partitioner and the transforms work on.

`reader` traces a function and turns its jaxpr into a `graph`, with calls inlined. The other files
rewrite or query a graph, without choosing any layout.
"""
