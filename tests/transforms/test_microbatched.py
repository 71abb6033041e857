"""`microbatched`: the values of the whole batch, and one reduction of the gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.support import attr, mesh_of
from tests.transforms.steps import assert_matches, filled, floats

LINE = mesh_of(4, names=["dp"])


def loss(params, x, dtype="f4"):
    def layer(x, w):
        return jnp.tanh(x @ w.astype(dtype)), None

    x = lax.scan(layer, x.astype(dtype) @ params["tied"].astype(dtype), params["layers"])[0]
    return jnp.square((x @ params["tied"].astype(dtype).T).astype("f4")).mean()


ARGS = filled(({"tied": floats(24, 64), "layers": floats(3, 64, 64)}, floats(6144, 24)))


@pytest.mark.parametrize("count", [None, 1, 3, 6144])
def test_the_mean_of_the_parts_is_the_gradient_of_the_batch(count):
    grad = jax.value_and_grad(loss)
    assert_matches(jax.jit(rs.microbatched(grad, count))(*ARGS), grad(*ARGS))


def test_rows_are_dealt_out_in_turn_and_scalars_go_to_every_part():
    def f(weight, batch, *, bias):
        return {"first": batch["x"][0] * batch["scale"] * weight + bias, "name": "kept"}

    batch = {"x": np.arange(12), "scale": jnp.int32(10)}
    found = rs.microbatched(f, 3, "sum")(2, batch, bias=1)
    assert found == {"first": (0 + 1 + 2) * 20 + 3, "name": "kept"}


@pytest.mark.parametrize("count", [1, 1024])
def test_sums_are_wide_and_a_mean_of_integers_is_a_float(count):
    def f(x):
        return x.max().astype(jnp.bfloat16), x.max().astype("int8"), x.max() > 0

    ones = np.ones(1024, "f4")
    sums, means = (rs.microbatched(f, count, way)(ones) for way in ("sum", "mean"))
    assert [(x.item(), str(x.dtype)) for x in sums] == [
        (count, t) for t in ("bfloat16", "int32", "int32")
    ]
    assert [(x.item(), str(x.dtype)) for x in means] == [
        (1, t) for t in ("bfloat16", "float32", "float32")
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rs.microbatched(None), "takes a function"),
        (lambda: rs.microbatched(jnp.sum, 0), "count"),
        (lambda: rs.microbatched(jnp.sum, reduce="max"), "'mean' or 'sum'"),
        (lambda: rs.microbatched(jnp.sum)(), "last positional argument"),
        (lambda: rs.microbatched(jnp.sum, 2)(1.0), "no array with rows"),
        (lambda: rs.microbatched(len, 4)({"x": np.ones(6)}), "4 microbatches.*6 rows of 'x'"),
        (lambda: rs.microbatched(len, 2)([np.ones(6), np.ones(2)]), "'0' has 6 rows and '1' has 2"),
        (lambda: rs.microbatched(jnp.sin, 2)(np.ones(6)), "a value for each row"),
        (lambda: rs.microbatched(lambda _: jax.random.key(0), 2)(np.ones(6)), "is a key"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def step_of(layout, dtype="f4", **settings):
    grad = rs.microbatched(jax.grad(lambda *args: loss(*args, dtype)), 4)
    placed = rs.reshard(ARGS, (attr(LINE, layout), attr(LINE, "S0")))
    return rs.spmd(grad, rs.like(0), **settings), placed


@pytest.mark.parametrize(("layout", "dtype"), [("R", "f4"), ("R", "bfloat16"), ("S-1", "f4")])
def test_gradients_stay_partial_and_are_reduced_once(layout, dtype):
    step, placed = step_of(layout, dtype)
    sums = [m for m in step.explain(*placed).moves if m.plan.source.dist_attr.is_partial()]
    assert {(m.plan.source.shape, m.repeats) for m in sums} == {((24, 64), 1), ((3, 64, 64), 1)}
    want = jax.grad(loss)(*ARGS, dtype)
    assert_matches(step(*placed), want, atol=1e-5 if dtype == "f4" else 1e-3)


def test_where_memory_is_short_each_microbatch_reduces_its_own():
    roomy, placed = step_of("S-1")
    limit = roomy.explain(*placed).peak_bytes - 1
    tight, _ = step_of("S-1", options=rs.Options(machine=rs.Machine(memory_bytes=limit)))
    report = tight.explain(*placed)
    assert report.peak_bytes <= limit
    assert any(m.plan.source.dist_attr.is_partial() and m.repeats > 1 for m in report.moves)
    assert_matches(tight(*placed), jax.grad(loss)(*ARGS))


def test_an_nnx_model_passes_its_state_from_part_to_part():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)

    def model():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(24, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    grad, x = nnx.grad(lambda model, x: jnp.square(model(x)).mean()), ARGS[1]
    ours, theirs = rs.reshard(model(), attr(LINE, "R")), model()
    parts = [grad(theirs, x[n::3]) for n in range(3)]
    found = rs.spmd(rs.microbatched(grad, 3))(ours, x)
    assert_matches(found, jax.tree.map(lambda *xs: sum(xs) / 3, *parts))
    assert_matches(
        nnx.state(ours, nnx.RngCount), jax.tree.map(np.asarray, nnx.state(theirs, nnx.RngCount))
    )
