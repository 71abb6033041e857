"""Random chains of slices, pads, joins and reshapes, from random fused and nested layouts."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import assert_all_match, sample
from tests.support import attr, mesh_of

MESHES = [mesh_of(2, 2, 2), mesh_of(3, 1, 2), mesh_of(4, 2)]
CUTS = [
    "",
    "",
    "(split=2)",
    "(split=3)",
    "(unit=2)",
    "(order=1)",
    "(sections=(2,4))",
    "(sizes=(1,5))",
    "(unit=4)",
    "(split=2,unit=2)",
    "(split=2,sizes=(1,2))",
    "(split=3,sizes=(3,1))",
]


def random_layout(rng, mesh, shape):
    while True:
        cuts = [f"S{rng.integers(len(shape))}{rng.choice(CUTS)}" for _ in mesh.shape]
        layout = attr(mesh, [str(rng.choice([cut, cut, cut, "R", "P"])) for cut in cuts])
        try:
            return rs.TensorSpec(shape, "float32", layout).dist_attr
        except ValueError:
            continue


def rearranged(x, rng):
    dim = int(rng.integers(x.ndim))
    length = x.shape[dim]
    start, stop = sorted(rng.choice(length + 1, 2, replace=False).tolist())
    first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
    widths = [(start, stop % 3) if d == dim else (0, d % 2) for d in range(x.ndim)]
    indices = rng.integers(-length, length + 2, 3)
    where = (slice(None),) * dim + (indices,)
    return rng.choice(
        [
            lambda: lax.slice_in_dim(x, start, stop, axis=dim),
            lambda: jnp.pad(x, widths, constant_values=3),
            lambda: jnp.concatenate([x, lax.slice_in_dim(x, start, stop, axis=dim), -x], dim),
            lambda: jnp.concatenate(jnp.split(x, [start, stop], dim)[::-1], dim),
            lambda: x.reshape(first, -1),
            lambda: x.reshape(*x.shape[:dim], math.gcd(length, first), -1),
            lambda: x.T + jnp.arange(x.shape[0]),
            lambda: x.at[where].add(x[where]),
        ]
    )()


def random_case(seed, mesh):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([5, 6, 6, 12], rng.integers(1, 4)).tolist())

    def program(x):
        steps = np.random.default_rng([seed, 1])
        for _ in range(3):
            x = rearranged(x, steps)
        return x, x.sum(0), x.argmax(-1)

    return seed, program, [sample(shape, random_layout(rng, mesh, shape))]


@pytest.mark.parametrize("number", range(len(MESHES)))
def test_random_rearrangements_match_one_device(number):
    assert_all_match([random_case(10 * number + n, MESHES[number]) for n in range(4)])
