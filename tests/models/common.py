import jax
import jax.numpy as jnp
import numpy as np

import reshard as rs
from tests.support import attr, mesh_of

MESH = mesh_of(2, 2, names=["dp", "tp"])
RULES = rs.Rules(MESH, {"*.kernel": {"tp": "S1"}, "*": "R"})
X = np.random.default_rng(0).normal(size=(6, 5)).astype("f4")


def batch():
    return rs.DistTensor(X, attr(MESH, "S0,R"))


def assert_same_values(got, want):
    leaves = jax.tree.leaves(got, lambda x: isinstance(x, rs.DistTensor))
    for a, b in zip(leaves, jax.tree.leaves(want), strict=True):
        if not hasattr(b, "dtype"):
            assert a == b and type(a) is type(b)
        elif jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(a), jax.random.key_data(b))
        else:
            np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-5)
