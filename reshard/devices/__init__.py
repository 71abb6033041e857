"""All contact with JAX's devices and hosts.

`meshes` turns process ids into JAX meshes, `programs` compiles and launches per-device code, and
`arrays` builds arrays from the shards of others. `simulation` and `compile_only` stand in for a
cluster.
"""

from jax.extend.backend import register_backend_cache

from reshard.utils.caches import ALL_CACHES

register_backend_cache(ALL_CACHES, "reshard")  # So `jax.clear_caches()` clears ours too.
