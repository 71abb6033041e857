import collections
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils

import reshard as rs
from tests.cluster import run_workers
from tests.support import attr, counting, mesh_of


def train_together():
    mesh, x, w = mesh_of(2, 2, names=["dp", "tp"]), counting(5, 3) / 20, counting(3, 7) / 20
    rows, columns = rs.DistTensor(x, attr(mesh, "S0,R")), rs.DistTensor(w, attr(mesh, "R,S1"))
    gradient = jax.grad(lambda w, x, bias, scale: jnp.tanh(x @ w * scale + bias).max(1).sum())
    plain = jnp.arange(7.0) / 9, 0.5
    found = rs.spmd(gradient, "R,S1")(columns, rows, *plain)
    np.testing.assert_allclose(found.numpy(), jax.jit(gradient)(w, x, *plain), rtol=1e-4)
    total = rs.local_map(lambda block: lax.psum(block.sum(), "dp"), "R,R")(rows)
    np.testing.assert_allclose([float(total), float(rows.sum())], x.sum(), rtol=1e-6)


@pytest.mark.slow
def test_programs_run_across_processes():
    run_workers(train_together, processes=2, devices_each=2)


def pass_plain_arguments():
    x, key, row = counting(4, 3), jax.random.key(0), jnp.array([1, 2, np.nan])
    rows = rs.DistTensor(x, attr(mesh_of(4), "S0"))
    sharded = rs.DistTensor(x, rows.dist_attr).to_jax()

    def f(x, key, row):
        return x * jax.random.uniform(key, row.shape) + row, jax.random.fold_in(key, 1)

    step, mapped = rs.spmd(f), rs.local_map(lambda *xs: f(*xs)[0], "S0")
    gradient = jax.grad(rs.spmd(lambda row, x, key: f(x, key, row)[0].sum()))
    expected, next_key = jax.jit(f)(x, key, row)

    def call_all():
        result, new_key = step(rows, key, row)
        for found in result, mapped(rows, key, row), result + 0 * row + 0 * (rows - sharded):
            np.testing.assert_allclose(
                found.local(2 * jax.process_index()),
                expected[2 * jax.process_index()][None],
                rtol=1e-6,
            )
        again = step(rows, new_key, row)[0].local(2 * jax.process_index())
        np.testing.assert_allclose(
            again[0], jax.jit(f)(x, next_key, row)[0][2 * jax.process_index()], rtol=1e-6
        )
        assert gradient(row, rows, key).addressable_data(0).tolist() == [4] * 3

    call_all()
    # JAX would compare them by a collective, which waits for the devices and refuses NaN.
    with mock.patch.object(multihost_utils, "process_allgather", side_effect=AssertionError):
        call_all()


@pytest.mark.slow
def test_uncommitted_arguments_pass_as_under_jit():
    run_workers(pass_plain_arguments, processes=2, devices_each=2)


def disagree():
    host, mesh = jax.process_index(), mesh_of(2)
    a, b, columns = (rs.DistTensor(counting(4, 4), attr(mesh, t)) for t in ("S0", "S0", "S1"))
    longer = rs.DistTensor(counting(6, 4), a.dist_attr)
    filled = collections.OrderedDict([("a", a), ("b", b)][:: -1 if host else 1])
    options = rs.Options(combine_count=host)

    def swapped(x):
        return collections.OrderedDict([("p", x), ("q", -x)][:: -1 if host else 1])

    calls = [
        (r"argument 0\['a'\].*argument 0\['b'\]", lambda: rs.spmd(lambda t: t["a"])(filled)),
        (
            r"argument 0\['a'\].*argument 0\['b'\]",
            lambda: rs.local_map(lambda t: t["a"], "S0")(filled),
        ),
        (r"argument x.*'S0'.*'S1'", lambda: rs.spmd(lambda x: x, "R")(x=[a, columns][host])),
        (r"argument 0.*\[4, 4\].*\[6, 4\]", lambda: rs.local_map(jnp.abs, "S0")([a, longer][host])),
        (r"result 0.*'R'.*'S1'", lambda: rs.spmd(jnp.abs, ["R", "S1"][host])(a)),
        (r"result \['p'\].*result \['q'\]", lambda: rs.spmd(swapped)(a)),
        (r"options.combine_count.* 0.* 1", lambda: rs.spmd(jnp.abs, options=options)(a)),
        (r"operation 0.*sin.*cos", lambda: rs.spmd([jnp.sin, jnp.cos][host])(a)),
        (r"operation 0.*mul.*2.0.*3.0", lambda: rs.spmd(lambda x: x * (2.0 + host))(a)),
        (
            r"operation 0.*psum.*pmax",
            lambda: rs.local_map(lambda x: [lax.psum, lax.pmax][host](x, "d0"), "R")(a),
        ),
        (r"'S0'.*'S1'", lambda: a + [b, columns][host]),
    ]
    for message, call in calls:
        with pytest.raises(ValueError, match=f"hosts disagree about .*{message}"):
            call()
    # Explaining involves no other host, and a refusal leaves the hosts in step.
    if host:
        assert rs.spmd(jnp.tanh, "R").explain(a).moves
    assert float(rs.spmd(jnp.sum)(a)) == counting(4, 4).sum()


@pytest.mark.slow
def test_hosts_that_disagree_all_raise_and_name_what_differs():
    run_workers(disagree, processes=2)
