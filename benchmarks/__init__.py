"""Each module's `measure()` returns one section of docs/benchmarks.md."""
