"""Collective algorithms as values, each with its per-device code and its traffic.

`base` has the interface. `moves`, `reducers`, `transports` and `relay` have the algorithms, and
`traffic` and `cost` turn who sends what to whom into time on a machine.
"""
