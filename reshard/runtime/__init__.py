"""Runs what the planner has planned.

Work is a list of `actions` over numbered buffers, which one `runner` replays. `legs` and `chunks`
write the actions of a move, `per_device` is the code in its programs, and `prepared` caches both.
"""
