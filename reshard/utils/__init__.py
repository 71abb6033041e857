"""Small helpers that know nothing of tensors.

Formatting of sizes and times, progress bars, caches, packing items into buckets, and the hook by
which a value prints itself. `compat` has every use of JAX's private API. Every other folder may use
them.
"""
