"""Per-device code that users write, in `shard_map`, `local_map` or `custom_partitioning`."""
