"""The layouts of results that `out_attrs` leaves open, and what `strict` lets through."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.support import attr, counting, mesh_of

MESH = mesh_of(2, 2, names=["dp", "tp"])
WHOLE = counting(8, 8) / 64


def placed(text, whole=WHOLE, mesh=MESH):
    return rs.DistTensor(whole, attr(mesh, text))


def layouts(tree):
    return jax.tree.map(lambda t: str(t.dist_attr), tree, is_leaf=lambda t: hasattr(t, "dist_attr"))


REDUCTIONS = [
    lambda x: x.sum(0),
    lambda x: x.max(1),
    lambda x: x.T @ x,
    lambda x: jnp.prod(x, 0),
    lambda x: (x > 0).all(0),
    lambda x: x[np.array([1, 6])],
    lambda x: lax.scan(lambda total, _: (total + x.sum(0), None), x[0], length=2)[0],
    jnp.mean,
]


def reductions(*copies):
    return [f(x) for f, x in zip(REDUCTIONS, copies, strict=True)]


@pytest.mark.parametrize("mesh", [MESH, mesh_of(1, 4), mesh_of(4, 1)])
def test_no_result_is_partial_unasked(mesh):
    results = rs.spmd(reductions)(*(placed("S0,S1", mesh=mesh) for _ in REDUCTIONS))
    wanted = jax.jit(reductions)(*[WHOLE] * len(REDUCTIONS))
    for found, expected in zip(results, wanted, strict=True):
        assert not found.dist_attr.is_partial()
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5)


def test_the_terms_that_the_caller_passed_or_asked_for_stay():
    terms, rows = placed("P,R"), placed("R,S0")
    assert layouts([terms + terms * 0.5, (terms + rows).sum(0), terms.T / 4]) == ["P,R"] * 3
    assert layouts(rs.spmd(lambda x: -rs.constrain(x.sum(0), "R,P"))(rows)) == "R,P"
    assert layouts(rs.spmd(lambda x: rs.constrain(x.sum(), "R,P"))(rows)) == "R,P"
    assert layouts(rs.spmd(lambda p, x: (p, x.sum(0)))(terms, placed("S0,R"))) == ("P,R", "R,R")


def test_a_scalar_is_replicated_and_works_in_jnp_functions():
    for loss in rs.spmd(jnp.mean)(placed("S0,S1")), placed("P,S0").mean():
        assert str(loss.dist_attr) == "R,R" and not jnp.isnan(loss)
        found = jnp.stack([jnp.exp(loss), jnp.maximum(loss, 0), jnp.asarray(loss)])
        np.testing.assert_allclose(found, [np.exp(WHOLE.mean()), *[WHOLE.mean()] * 2], rtol=1e-6)
    with pytest.raises(TypeError):
        jnp.exp(placed("S0,R"))


def loss(params, x):
    hidden = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x @ params["a"], params["stack"])[0]
    return jnp.square(hidden @ params["b"] @ params["a"].T).mean()


def test_each_gradient_lies_like_its_argument():
    texts = {"a": "S0,S1", "b": "S1,R", "stack": "S1,S2", "unused": "R,S0"}
    rng = np.random.default_rng(0)
    shapes = {name: (3, 8, 8) if name == "stack" else (8, 8) for name in texts}
    wholes = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    params = {name: placed(text, wholes[name]) for name, text in texts.items()}
    gradient = jax.value_and_grad(loss, (0, 1))
    value, found = rs.spmd(gradient)(params, placed("S0,R"))
    assert layouts((value, found)) == ("R,R", (texts, "S0,R"))
    for name, expected in jax.jit(gradient)(wholes, WHOLE)[1][0].items():
        np.testing.assert_allclose(found[0][name].numpy(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("argnums", [0, 1, 2, (2, 0, 1)])
@pytest.mark.parametrize("end", [jnp.sum, lambda y: jnp.tanh(y).sum()])
def test_also_among_arguments_of_one_shape_that_have_no_paths(argnums, end):
    texts = "S0,R", "R,S1(split=2)", "S1,S0"
    gradient = rs.spmd(jax.grad(lambda x, v, w: end(jnp.tanh(x @ v) @ w), argnums))
    assert layouts(gradient(*map(placed, texts))) == jax.tree.map(texts.__getitem__, argnums)


def test_also_like_an_array():
    x, w = placed("S0,R").to_jax(), placed("S1,S0").to_jax()
    found = rs.spmd(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()))(w, x)
    assert found.sharding == w.sharding


def block(x, up, down):
    return x + jax.nn.gelu(x @ up) @ down


@pytest.mark.parametrize(
    ("f", "out_attrs", "requested"),
    [
        (block, "R", [True]),
        (lambda x, up, down: block(x, up, down) * x[0, 0] + 1, "R", [True]),
        (lambda *xs: block(*xs).sum(), None, [True]),
        (block, None, [False]),
        (lambda x, *ws: block(block(x, *ws), *ws), "R", [False, True]),
        (lambda x, up, down: x @ up @ down @ up @ down, "R", [False, True]),
        (lambda x, up, down: [y := x @ up @ down, 2 * y][1] + jnp.tanh(y), "R", [False]),
        (lambda x, up, down: x @ up @ down * x[0, 0], "R,P", [False]),
        (lambda x, *ws: lax.fori_loop(0, 2, lambda _, x: block(x, *ws), x), "R", [False]),
    ],
)
def test_strict_lets_only_the_sum_through_that_out_attrs_asks_for(f, out_attrs, requested):
    step, arguments = rs.spmd(f, out_attrs, strict=True), [*map(placed, ["R", "R,S1", "R,S0"])]
    assert [move.requested for move in step.explain(*arguments).moves] == requested
    if all(requested):
        np.testing.assert_allclose(step(*arguments).numpy(), f(WHOLE, WHOLE, WHOLE), rtol=1e-5)
    else:
        with pytest.raises(ValueError, match="not asked for"):
            step(*arguments)


@pytest.mark.parametrize("text", ["S0,S1", "P,S0"])
def test_a_sum_can_be_printed(text, capsys):
    def f(x):
        jax.debug.print("mean {:.2f}", x.mean())
        jax.debug.callback(lambda total: print("rows", total.shape), x.sum(0))
        return x

    rs.spmd(f)(placed(text)).block_until_ready()
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == ["mean 0.51", "rows (8,)"]
