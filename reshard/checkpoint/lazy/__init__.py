"""Runs a load's transform lazily: a region of a result is made from just the bytes it needs."""
