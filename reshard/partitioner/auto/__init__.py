"""The search of `auto_parallel`: all layouts, and what to recompute, within a budget of memory.

`outcome` is the way in. It starts from a `simple` plan, and lets `search` improve on that among the
`candidates`. `fitting` gives either the recomputation that the budget asks for, and `records`
writes the `decisions` down.
"""
