"""Layouts as immutable values, and the geometry that follows from them. Nothing here imports JAX.

`mesh`, `placements`, `dist_attr` and `spec` are what users write. `cuts` and `geometry` say which
indices each device holds, and `messages` and the bounds say what a change of layout must send.
"""
