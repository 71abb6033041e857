"""From two layouts to the cheapest route between them. It needs no devices and compiles nothing.

`routing` is the way in, and `search` runs A* over the reshard functions. `memory` keeps a route
within a limit, `waves` groups a tree's routes into programs, and `plan` reports the figures.
"""
