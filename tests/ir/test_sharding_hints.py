"""JAX's own sharded arrays and hints about layouts, under `spmd`."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

import reshard as rs
from reshard.partitioner.mesh_choice import layout_on
from tests.partitioner.compiled import collectives_of
from tests.rules.cases import LINE, routes
from tests.support import assert_every_block_matches, attr, counting, holdings, mesh_of

P = jax.P
KINDS = [AxisType.Auto, AxisType.Explicit]
X, W = counting(8, 8) / 64, counting(8, 12) / 96


def jax_mesh(kind=AxisType.Auto, ids=range(4), names=("x",)):
    return Mesh(np.array(jax.devices())[np.array(ids)], names, (kind,) * len(names))


def named(*spec, **mesh):
    return NamedSharding(jax_mesh(**mesh), P(*spec))


def tensor(value, text):
    return rs.DistTensor(value, attr(LINE, text))


def assert_close(result, expected):
    assert_every_block_matches(result, np.asarray(expected), rtol=1e-5)


def test_a_sharding_becomes_the_layout_that_gives_every_device_the_same_block():
    mesh, shape, found = mesh_of(2, 2, 2), (8, 8), 0
    specs = [P("a"), P("b", "a"), P(("b", "a")), P(None, "b")]
    orders = [range(8), [0, 2, 1, 3, 4, 6, 5, 7], [1, 0, 2, 3, 4, 5, 6, 7]]
    for ids, sizes, spec in itertools.product(orders, [(2, 4), (4, 2)], specs):
        sharding = named(*spec, ids=np.reshape(ids, sizes), names=("a", "b"))
        if layout := layout_on(mesh, sharding, 2):
            found += 1
            boxes = sharding.devices_indices_map(shape)
            for process, index, _, _ in holdings(shape, layout):
                np.testing.assert_array_equal(X[np.ix_(*index)], X[boxes[jax.devices()[process]]])
    # The swap of devices 0 and 1 matters unless only "a" cuts.
    assert found == 2 * 2 * len(specs) + 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["x", "model"])
def test_a_sharded_array_is_used_where_it_lies(kind, name):
    x, w = tensor(X, "R"), jax.device_put(W, named(None, name, kind=kind, names=(name,)))
    passed = rs.spmd(jnp.matmul, strict=True)
    closed = rs.spmd(lambda x: jnp.tanh(x @ w), strict=True)
    for f, arguments, expected in (passed, (x, w), X @ W), (closed, (x,), np.tanh(X @ W)):
        assert str(f(*arguments).dist_attr) == "S1"
        assert_close(f(*arguments), expected)
        assert not collectives_of(f.lower(*arguments))
    assert str((x @ w).dist_attr) == "S1"


@pytest.mark.parametrize("kind", KINDS)
def test_also_under_jit_and_grad(kind):
    x, w = tensor(X, "R"), jax.device_put(W, named(None, "x", kind=kind))
    matmul = rs.spmd(jnp.matmul, "S1", strict=True)
    assert not collectives_of(jax.jit(matmul).lower(x, w))
    assert_close(jax.jit(matmul)(x, w), X @ W)
    assert_close(jax.jit(matmul)(x, W), X @ W)
    loss = rs.spmd(lambda w, x: jnp.sin(x @ w).sum())
    for gradient in jax.grad(loss)(w, x), jax.jit(jax.grad(loss))(w, x):
        np.testing.assert_allclose(gradient, X.T @ np.cos(X @ W), atol=1e-5)
    assert jax.grad(loss)(w, x).sharding.shard_shape(W.shape) == (8, 3)


def test_gathering_a_sharded_array_is_reported_and_strict_refuses_it():
    x, w = tensor(X, "R"), jax.device_put(X, named("x"))
    f = rs.spmd(lambda x, w: x + jnp.sort(w.ravel()).reshape(8, 8), strict=True)
    assert routes(f.explain(x, w)) == ["S0 -> R"]
    assert routes(f.explain(x, jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=w.sharding)))
    with pytest.raises(ValueError, match="not asked for"):
        f(x, w)


@pytest.mark.parametrize("ids", [range(4, 8), [1, 0, 2, 3], [0, 1]])
def test_so_is_fetching_one_from_another_arrangement_of_devices(ids):
    x, w = tensor(X, "S0"), jax.device_put(X, named("x", ids=ids))
    (move,) = rs.spmd(jnp.add).explain(x, w).moves
    assert (move.needed_by, move.requested) == ("argument", False)
    assert move.received_bytes >= move.plan.lower_bound_bytes >= X.nbytes / 4
    assert_close(rs.spmd(jnp.add)(x, w), X + X)
    with pytest.raises(ValueError, match=r"(?s)not asked for.*argument"):
        rs.spmd(jnp.add, strict=True)(x, w)


def test_and_gathering_sharded_keys():
    keys = jax.device_put(jax.random.split(jax.random.key(0), 8), named("x"))
    f = rs.spmd(lambda x, keys: x + jax.vmap(jax.random.uniform)(keys))
    assert [move.needed_by for move in f.explain(tensor(X, "S0"), keys).moves] == ["argument"]
    assert_close(f(tensor(X, "S0"), keys), X + np.asarray(jax.vmap(jax.random.uniform)(keys)))


@pytest.mark.parametrize("kind", KINDS)
def test_sharded_arrays_alone_name_the_mesh_and_give_plain_arrays(kind):
    x = jax.device_put(X, named("x", kind=kind))
    f = rs.spmd(lambda x: (x.T @ x, x * 2, x[:5]))
    assert "P -> R" in routes(f.explain(x))
    for result, expected in zip(f(x), (X.T @ X, X * 2, X[:5]), strict=True):
        assert result.sharding.mesh == x.sharding.mesh
        np.testing.assert_allclose(result, expected, rtol=1e-5)
    assert f(x)[1].sharding.is_equivalent_to(x.sharding, 2)
    assert str(rs.spmd(jnp.abs, "S1")(x).dist_attr) == "S1"
    with pytest.raises(ValueError, match="not asked for"):
        rs.spmd(lambda x: jnp.cumsum(x.ravel()), strict=True)(x)


def test_with_them_what_cannot_be_partitioned_runs_under_jit_and_is_not_explained():
    x = jax.device_put(X, named("x"))
    total = jax.shard_map(
        lambda block: lax.psum(block.sum(), "y"),
        mesh=jax_mesh(names=("y",)),
        in_specs=P("y"),
        out_specs=P(),
    )
    np.testing.assert_allclose(rs.spmd(total)(x), X.sum())
    with pytest.raises(ValueError, match="per-device code"):
        rs.spmd(total).explain(x)


COLUMNS = P(None, "x")
HINTS = {
    "constraint": (None, lambda x: lax.with_sharding_constraint(x, named(*COLUMNS))),
    "other names": (
        None,
        lambda x: lax.with_sharding_constraint(x, named(None, "b", names=("b",))),
    ),
    "bare constraint": (None, lambda x: lax.with_sharding_constraint(x, COLUMNS)),
    "constraint in a mesh": (AxisType.Auto, lambda x: lax.with_sharding_constraint(x, COLUMNS)),
    "reshard": (None, lambda x: jax.reshard(x, named(*COLUMNS, kind=AxisType.Explicit))),
    "bare reshard": (None, lambda x: jax.reshard(x, COLUMNS)),
    "reshard in a mesh": (AxisType.Explicit, lambda x: jax.reshard(x, COLUMNS)),
}
ONE_WAY_HINTS = {
    "device_put": (None, lambda x: jax.device_put(x, named(*COLUMNS))),
    "out_shardings": (None, lambda x: jax.jit(lambda y: y, out_shardings=named(*COLUMNS))(x)),
    "in_shardings": (None, lambda x: jax.jit(jnp.abs, in_shardings=named(*COLUMNS))(x)),
    "out_sharding": (AxisType.Explicit, lambda x: jnp.dot(x, np.eye(8), out_sharding=COLUMNS)),
}


def in_mesh(kind):
    return jax.set_mesh(jax_mesh(kind)) if kind else contextlib.nullcontext()


@pytest.mark.parametrize("name", HINTS | ONE_WAY_HINTS)
def test_a_hint_is_followed_and_counts_as_asked_for(name):
    (kind, hint), x = (HINTS | ONE_WAY_HINTS)[name], tensor(X, "S0")
    f = rs.spmd(lambda x: hint(x * 2).reshape(8, 8, 1)[..., 0] + jnp.arange(8), strict=True)
    with in_mesh(kind):
        result, explanation = f(x), f.explain(x)
    assert (str(result.dist_attr), routes(explanation)) == ("S1", ["S0 -> S1"])
    assert explanation.replicated == ()
    assert_close(result, X * 2 + np.arange(8, dtype=X.dtype))


@pytest.mark.parametrize("name", HINTS)
def test_a_hint_pins_the_gradient_as_constrain_does(name):
    def gradient(hint):
        return rs.spmd(jax.grad(lambda x: jnp.sin(hint(x * 2)).sum()), "S0")

    (kind, hint), x = HINTS[name], tensor(X, "S0")
    expected = routes(gradient(lambda x: rs.constrain(x, "S1")).explain(x))
    with in_mesh(kind):
        result, explanation = gradient(hint)(x), gradient(hint).explain(x)
    assert routes(explanation) == expected
    assert_close(result, 2 * np.cos(X * 2))
    if kind is None:
        assert_close(jax.grad(rs.spmd(lambda x: jnp.sin(hint(x * 2)).sum()))(x), result)


def test_an_unconstrained_dim_keeps_its_cut():
    x = rs.DistTensor(X, attr(mesh_of(2, 2, names=["a", "b"]), "S0,R"))
    for f in (
        lambda x: lax.with_sharding_constraint(x, P(P.UNCONSTRAINED, "b")),
        jax.vmap(lambda row: lax.with_sharding_constraint(row, P("b"))),
    ):
        assert (str(rs.spmd(f)(x).dist_attr), rs.spmd(f).explain(x).moves) == ("S0,S1", ())


def test_a_hint_that_no_layout_matches_is_reported():
    f = rs.spmd(lambda x: lax.with_sharding_constraint(x, named("x", ids=range(4, 8))) + 1)
    with pytest.warns(
        UserWarning, match=r"test_sharding_hints.py.*ignores.*no layout on the mesh x=4"
    ):
        assert_close(f(tensor(X, "S1")), X + 1)
