"""A tensor's storage, which is all of its padded blocks as one `jax.Array`.

These files convert it from and to NumPy values, single blocks and JAX's own sharded arrays, and say
what its gradients mean.
"""
