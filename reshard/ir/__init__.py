"""A traced JAX function as a graph of ops, which the partitioner and the transforms work on.

`tracing` makes a jaxpr, and `reader` turns it into a `graph` with calls inlined. The other files
rewrite or query a graph, without choosing any layout.
"""
