"""The machine that a plan is for, as immutable values.

`machine` has its rates and presets, `backends` what is true of one XLA backend only, `links` which
devices share a host, and `options` what the caller may set. Code is handed these, and never
guesses.
"""
