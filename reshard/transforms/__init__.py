"""The function transforms: `spmd`, `auto_parallel`, `local_map` and `shard_optimizer`.

They turn calls with trees into flat functions for `reshard.partitioner`, and its results into
trees.
"""
