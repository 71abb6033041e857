"""The machine that a plan is for, as immutable values.

`machine` has its peak rates and presets, `chips` what devices reach of those, and `backends` what
is true of one XLA backend only. `links` and `torus` say how devices are joined, `platforms` which
are at hand, and `options` what the caller may set. Code is handed these, and never guesses.
"""
