"""Which moves are inserted, and how they are reported. Most of this needs no devices."""

import inspect
import re
import xml.etree.ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import LINE, assert_all_match, routes, sample, spec, spectrum_p
from tests.support import FEWEST_BYTES, attr, collectives_in, mesh_of


def mlp(x, up, bias, down):
    return x + jax.nn.gelu(x @ up + bias) @ down


def by_split(qkv, heads):
    return [part.reshape(len(qkv), heads, -1) for part in jnp.split(qkv, 3, -1)]


def by_slices(qkv, heads):
    width = qkv.shape[1] // 3
    return [qkv[:, n * width : (n + 1) * width].reshape(len(qkv), heads, -1) for n in range(3)]


def by_reshape(qkv, heads):
    return [qkv.reshape(len(qkv), 3, heads, -1)[:, n] for n in range(3)]


def attention(x, qkv, out, *, parts, heads):
    q, k, v = parts(x @ qkv / 1e5, heads)
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k))
    return jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ out / 100


def samples_of(*specs):
    return [sample(s.shape, s.dist_attr, seed=n) for n, s in enumerate(specs)]


@pytest.mark.parametrize("options", [None, FEWEST_BYTES])
@pytest.mark.parametrize("rows", [3, 100_000])
def test_a_megatron_mlp_has_one_all_reduce(rows, options):
    specs = spec((rows, 8), "R"), spec((8, 30), "S1"), spec((30,), "S0"), spec((30, 8), "S0")
    assert routes(rs.spmd(mlp, "R", options=options).explain(*specs)) == ["P -> R"]


def test_the_compiled_mlp_has_that_all_reduce_and_nothing_else():
    samples = samples_of(
        spec((3, 8), "R"), spec((8, 30), "S1"), spec((30,), "S0"), spec((30, 8), "S0")
    )
    assert collectives_in(rs.spmd(mlp, "R"), *(t for t, _ in samples)) == ["all_reduce"]
    assert_all_match([("mlp", mlp, samples)])


@pytest.mark.parametrize(
    ("parts", "heads"), [(by_split, 4), (by_split, 5), (by_slices, 5), (by_reshape, 5)]
)
def test_attention_with_a_fused_weight_has_one_all_reduce_and_gathers_nothing(parts, heads):
    def f(*arguments):
        return attention(*arguments, parts=parts, heads=heads)

    width, unit = 2 * heads, "unit=2" if heads % 4 else "unit=1"
    fused = spec((width, 3 * width), f"S1(split=3,{unit})")
    specs = spec((3, width), "R"), fused, spec((width, width), f"S0({unit})")
    samples = samples_of(*specs)
    assert collectives_in(rs.spmd(f, "R"), *(t for t, _ in samples)) == ["all_reduce"]
    assert_all_match([("attention", f, samples)], rtol=1e-4)

    backward = jax.grad(lambda *arguments: jnp.square(f(*arguments)).sum(), (0, 1, 2))
    assert routes(rs.spmd(backward, specs).explain(*specs)) == ["P -> R"] * 2


def test_a_vocabulary_is_never_gathered():
    def loss(table, tokens):
        scores = jax.nn.log_softmax(table[tokens] @ table.T)
        return jnp.take_along_axis(scores, tokens[:, None], 1).mean(), scores.argmax(1)

    step = rs.spmd(jax.value_and_grad(loss, has_aux=True))
    explanation = step.explain(spec((50257, 64), "S0"), np.zeros(32, np.int32))
    assert max(np.prod(move.plan.source.shape) for move in explanation.moves) == 32 * 64


def test_a_partial_is_reduced_once_where_it_is_needed():
    def f(x, y):
        pending = (x / 2 + y + 1).T
        return jnp.exp(pending - pending.mean()), pending + 1

    assert routes(rs.spmd(f, "R").explain(spec((8, 8), "P"), spec((8, 8), "P"))) == ["P -> R"]


def test_a_partial_is_reduced_where_it_is_smallest():
    shrunk = rs.spmd(lambda x: jnp.exp(x.sum(0))).explain(spec((8, 6), "P"))
    grown = rs.spmd(lambda x: jnp.exp(jnp.tile(x, (4, 1)))).explain(spec((8, 6), "P"))
    added = rs.spmd(lambda x, y: y - x.sum()).explain(spec((8,), "S0"), spec((9, 9), "R"))
    shapes = [[m.plan.source.shape for m in e.moves] for e in (shrunk, grown, added)]
    assert shapes == [[(6,)], [(8, 6)], [()]]


def test_independent_reductions_share_a_collective():
    def f(xs):
        return [jnp.sqrt(jnp.square(x).sum()) for x in xs]

    tensors = [sample((n, 3), attr(LINE, "S0"))[0] for n in (4, 5, 6)]
    explanation = rs.spmd(f).explain(tensors)
    assert (len(explanation.moves), explanation.collectives) == (3, ("psum",))
    assert collectives_in(rs.spmd(f), tensors) == ["all_reduce"]
    apart = rs.spmd(f, options=rs.Options(combine_count=0))
    assert collectives_in(apart, tensors) == ["all_reduce"] * 3


@pytest.mark.parametrize(("old", "new", "large"), [("S0", "R", 3), ("P", "S0", 3), ("P", "R", 1)])
def test_small_moves_share_a_collective_and_so_do_large_all_reduces(old, new, large):
    move = rs.spmd(lambda xs: xs, new)
    counts = [len(move.explain([spec((n,), old)] * 3).collectives) for n in (64, 2**18)]
    assert counts == [1, large]


def test_a_value_needed_twice_in_one_layout_moves_once():
    twice = rs.spmd(lambda x: (jnp.cumsum(x), jnp.sort(x)))
    assert routes(twice.explain(spec((8,), "S0"))) == ["S0 -> R"]


def test_the_cheaper_operand_moves():
    for shapes, moved in ([(4096, 64), (64, 8)], "S1 -> R"), ([(8, 64), (64, 4096)], "S0 -> R"):
        explanation = rs.spmd(jnp.matmul).explain(*map(spec, shapes, ["S0", "S1"]))
        assert routes(explanation) == [moved]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x,
        lambda x: jnp.tanh(x) * 2,
        lambda x: rs.constrain(x, "R"),
        lambda x: jnp.tanh(rs.constrain(x, "R")),
    ],
)
def test_an_all_reduce_that_is_only_sliced_is_a_reduce_scatter(f):
    samples = [sample((6, 3), attr(LINE, "P"))]
    assert collectives_in(rs.spmd(f, "S0"), samples[0][0]) == ["reduce_scatter"]
    assert_all_match([("scatter", f, samples)], out_attrs="S0")


def test_an_all_reduce_with_a_second_use_stays():
    both = rs.spmd(lambda x: (jnp.tanh(x), x), ("S0", "R"))
    assert routes(both.explain(spec((8, 3), "P"))) == ["P -> R"]


def test_fully_sharded_training_gathers_each_weight_once_and_scatters_its_gradient():
    def step(weights, x):
        grads = jax.grad(lambda w: jnp.square(jnp.tanh(x @ w[0]) @ w[1]).mean())(weights)
        norm = jnp.sqrt(sum(jnp.square(g).sum() for g in grads))
        return [w - g / norm for w, g in zip(weights, grads, strict=True)]

    weights = [spec((512, 512), "S0")] * 2
    explanation = rs.spmd(step, "S0").explain(weights, spec((8192, 512), "S0"))
    assert sorted(routes(explanation)) == ["P -> R", *["P -> S0"] * 2, *["S0 -> R"] * 2]


def test_explain_names_the_line_and_the_bytes_of_a_move():
    def f(x):
        jax.nn.logsumexp(x)
        return jnp.cumsum(x)

    jax.make_jaxpr(jnp.cumsum)(np.zeros(400, np.float32))
    line = inspect.getsourcelines(f)[1] + 2
    explanation = rs.spmd(f).explain(spec((400,), "S0"))
    (move,) = explanation.moves
    assert f"test_moves.py:{line}:" in move.line
    assert (move.needed_by, move.received_bytes, move.requested) == ("cumsum", 1200, False)
    assert explanation.received_bytes == 1200
    assert re.search(rf"test_moves.py:{line}.*S0 -> R.*all_gather.*1.172 KiB", str(explanation))


def test_explain_draws_itself_as_well_formed_html():
    mesh = mesh_of(512, names=["<b>"])
    drawn = rs.spmd(lambda x: spectrum_p.bind(x)).explain(spec((4096,), "S0", mesh))._repr_html_()
    text = "".join(xml.etree.ElementTree.fromstring(drawn).itertext())
    assert "(<b>)" in text
    assert "<lambda>" in text
    assert "runs replicated: spectrum" in text


def test_strict_refuses_only_what_was_not_asked_for():
    tensor, whole = sample((8,), attr(LINE, "S0"))
    refusing = rs.spmd(lambda x: jnp.cumsum(x), strict=True)
    with pytest.raises(ValueError, match=r"(?s)test_moves.py.*cumsum.*S0 -> R.*constrain"):
        refusing(tensor)
    assert routes(refusing.explain(tensor)) == ["S0 -> R"]
    asked = rs.spmd(lambda x: jnp.cumsum(rs.constrain(x, "R")) * x.sum(), "R", strict=True)
    np.testing.assert_array_equal(asked(tensor), whole.cumsum() * whole.sum())


def test_strict_looks_into_loops():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, y: y / y.max(), x)

    with pytest.raises(ValueError, match="not asked for"):
        rs.spmd(f, strict=True)(sample((8,), attr(LINE, "S0"))[0])
