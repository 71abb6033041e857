"""Small helpers that know nothing of tensors.

Formatting of sizes and times, progress bars, caches, packing items into buckets, and the hook by
which a value prints itself. Every other folder may use them.
"""
