"""Runs what the planner has planned.

Work is a list of `actions` over numbered buffers, which one `runner` replays. `wave_programs` makes
the actions of a move from its `legs`, and `per_device` is the code in them. Start at `prepared`.
"""
