import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.cluster import run_workers
from tests.support import attr, counting, mesh_of


def train_together():
    mesh, x, w = mesh_of(2, 2, names=["dp", "tp"]), counting(5, 3) / 20, counting(3, 7) / 20
    rows, columns = rs.DistTensor(x, attr(mesh, "S0,R")), rs.DistTensor(w, attr(mesh, "R,S1"))
    gradient = jax.grad(lambda w, x, bias, scale: jnp.tanh(x @ w * scale + bias).max(1).sum())
    plain = jnp.arange(7.0) / 9, 0.5
    found = rs.spmd(gradient, "R,S1")(columns, rows, *plain)
    np.testing.assert_allclose(found.numpy(), gradient(w, x, *plain), rtol=1e-4)
    total = rs.local_map(lambda block: lax.psum(block.sum(), "dp"), "R,R")(rows)
    np.testing.assert_allclose([float(total), float(rows.sum())], x.sum(), rtol=1e-6)


@pytest.mark.slow
def test_programs_run_across_processes():
    run_workers(train_together, processes=2, devices_each=2)
