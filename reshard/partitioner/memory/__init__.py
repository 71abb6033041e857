"""The memory that a schedule takes: XLA's likely `peak`, and a `bound` that must hold."""
