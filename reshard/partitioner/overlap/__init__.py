"""Hides collectives behind computing, on backends that can run both at once.

`timing` says how long each step takes, `tasks` what waits for what, and `order` which kernels each
collective runs behind. `halves` and `rotation` rewrite a schedule so that there are such kernels,
and `choice` picks among all that by time and memory.
"""
