"""Overlap inside and around the ops that it must not reorder."""

import jax
import jax.numpy as jnp
from jax import lax

import reshard as rs
from tests.partitioner.overlap.programs import MESH, assert_matches, slow_gpus, stacked
from tests.support import attr


def test_callbacks_run_once_and_other_loops_keep_their_values():
    seen = []

    def f(x, w):
        for number in range(3):
            x = jnp.tanh(x @ w[number])
            jax.debug.callback(lambda _, number=number: seen.append(number), x[0, 0])
        x = lax.while_loop(
            lambda c: c[1] < 2, lambda c: (jnp.tanh(c[0] @ w[0] @ w[1]), c[1] + 1), (x, 0)
        )[0]
        return lax.cond(x[0, 0] > 9, lambda: x, lambda: x @ w[2] @ w[1])

    (x, (stack, _)), (rows, _) = stacked(3)
    weights = [*stack]
    tensors = rs.reshard(weights, attr(MESH, "S0,S1"))
    step = rs.spmd(f, options=slow_gpus())
    assert "optimization_barrier" in step.lower(rows, tensors).as_text()
    got = step(rows, tensors).block_until_ready()
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2]
    assert_matches(got, f(x, weights))
