"""Chooses which values of a forward pass to compute again in the backward pass, and not to keep.

`segments` finds the runs of ops that can be recomputed together, and `min_cut` the best ways for
one of them. `ladder` puts those of all in one order, from the quickest to the leanest, and
`rewriting` changes the graph.
"""
