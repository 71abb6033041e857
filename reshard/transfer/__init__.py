"""`Transfer`: a transform and a move of a whole tree, planned once and run often.

Each result gets an expression of its own, which is split into a part on the source's mesh and a
part on the target's. Results are grouped into `batches`, which become actions for
`reshard.runtime`. `remote` does the same between two jobs.
"""
