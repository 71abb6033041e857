"""A graph with all layouts chosen, as ops and moves in the order in which they run.

`schedule` inserts the moves and orders the steps, `regather` shortens the lives of gathered copies,
and `lowering` runs the steps on blocks.
"""
