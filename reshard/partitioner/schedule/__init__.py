"""A graph with all layouts chosen, as ops and moves in the order in which they run.

`laid_graph` holds the layouts, `deferred_sums` moves reductions out of a loop over microbatches,
`schedule` inserts the moves and orders the steps, `regather` shortens the lives of gathered copies,
and `lowering` runs the steps on blocks.
"""
