"""A graph with all layouts chosen, as ops and moves in the order in which they run.

`schedule` inserts the moves, `order` and `regather` arrange them, and `lowering` runs them on
blocks.
"""
