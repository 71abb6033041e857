"""Chosen layouts as steps: the moves between them, their order, and per-device code."""
