"""Functions over DistTensors: `spmd` partitions ordinary code, `local_map` runs per-device code."""
