"""Many small functions run as one program, since compiling costs more than anything else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

import reshard as rs
from tests.support import assert_every_block_matches, attr, mesh_of, random_tensor

MESH = mesh_of(2, 3, names=["a", "b"])
LINE = mesh_of(4, names=["x"])

spectrum_p = Primitive("spectrum")
"""An FFT as a primitive that has no rule."""
spectrum_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(spectrum_p, mlir.lower_fun(jnp.fft.fft, multiple_results=False))


def spec(shape, text, mesh=LINE, dtype="float32"):
    return rs.TensorSpec(shape, dtype, attr(mesh, text))


@functools.cache
def sample(shape, layout, dtype="float32", seed=0):
    """Return a tensor of small whole numbers with NaN in its padding, and its value."""
    return random_tensor(shape, layout, dtype, seed)


def routes(explanation):
    return [f"{m.plan.source.dist_attr} -> {m.plan.target.dist_attr}" for m in explanation.moves]


def assert_all_match(cases, rtol=1e-5, **settings):
    """Check (name, function, samples) cases against the same functions on one device.

    Each gets arguments of its own, so that none can use a copy that another has had made.
    """
    tensors = [[tensor for tensor, _ in samples] for _, _, samples in cases]
    results = rs.spmd(
        lambda groups: [f(*group) for (_, f, _), group in zip(cases, groups, strict=True)],
        **settings,
    )(tensors)
    for (name, f, samples), result in zip(cases, results, strict=True):
        expected = jax.tree.leaves(_jitted(f)(*(whole for _, whole in samples)))
        found = jax.tree.leaves(result, lambda x: isinstance(x, rs.DistTensor))
        for tensor, whole in zip(found, expected, strict=True):
            try:
                assert_every_block_matches(tensor, np.asarray(whole), rtol)
            except AssertionError as error:
                layouts = [str(t.dist_attr) for t, _ in samples]
                error.add_note(f"{name} of {layouts} gave {tensor.dist_attr}")
                raise


_jitted = functools.cache(jax.jit)


def weighted_sum(x):
    """Return a scalar whose gradient differs at every element."""
    return (x * jnp.arange(1.0, x.size + 1).reshape(x.shape)).sum()
