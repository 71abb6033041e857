"""Whole-matrix work, as in Muon or Shampoo, done by one owner for each matrix.

`sections.py` finds that work, and `groups.py` the sections that are equal. `choice.py` decides
which groups get owners, and `rewriting.py` replaces each of those by one op.
`stacks.py` and `mapped_loops.py` deal with work that is written for a whole stack of matrices.
"""
