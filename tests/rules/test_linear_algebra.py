"""Linear algebra, FFT and the other ops that are cut only along their batch dims."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import linalg
from jax.scipy.linalg import lu_factor, lu_solve

from tests.rules.offers import assert_offers_match, integers, traffic


def positive(x):
    return x @ x.mT + 9 * jnp.eye(3)


FUNCTIONS = {
    "cholesky eigh": lambda x: (linalg.cholesky(positive(x)), linalg.eigh(positive(x))),
    "lu lu_pivots_to_permutation": lambda x: linalg.lu_pivots_to_permutation(linalg.lu(x)[1], 3),
    "qr svd": lambda x: (linalg.qr(x[:, :2]), linalg.svd(x)),
    "eig schur": lambda x: (linalg.eig(x), linalg.schur(x)),
    "hessenberg householder_product": lambda x: (
        linalg.hessenberg(x),
        linalg.householder_product(x, x[:, 0] / 9),
    ),
    "tridiagonal tridiagonal_solve": lambda x: (
        linalg.tridiagonal(positive(x)),
        linalg.tridiagonal_solve(x[:, 0], x[:, 1] + 40, x[:, 2], x),
    ),
    "triangular_solve": lambda x: (
        linalg.triangular_solve(positive(x), x[..., :2], left_side=True),
        linalg.triangular_solve(positive(x), x[:, :2], lower=True),
    ),
    "fft": lambda x: (jnp.fft.irfft(jnp.fft.rfft(x[:, 0])), jnp.fft.fft2(x)),
    "approx_top_k": lambda x: lax.approx_max_k(x[:, 0] + jnp.arange(3) / 8, 2),
    "reduce reduce_xor": lambda x: (
        lax.reduce((x, x), (1.0, 0.0), lambda a, b: (a[0] * b[0], a[1] + b[1]), [1, 2]),
        lax.reduce_xor(x.astype(int), [1, 2]),
    ),
}


@pytest.mark.parametrize("names", FUNCTIONS)
def test_batches_match_one_device(names):
    assert_offers_match(FUNCTIONS[names], [integers(5, 3, 3)], names, each=1, pairs=0, rtol=1e-4)


def test_batches_move_nothing():
    def f(x):
        solved = jax.vmap(lambda a: lu_solve(lu_factor(a), a))(x)
        return (
            [FUNCTIONS[names](x) for names in FUNCTIONS],
            solved,
            lax.empty(x.shape, np.float32) + x,
        )

    assert traffic(f, [((10, 3, 3), "S0")], "S0") == (set(), 0)
