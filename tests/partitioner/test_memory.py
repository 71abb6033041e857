"""What a program holds and computes, and how `explain` reports that."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from tests.rules.cases import LINE, assert_all_match, routes, sample, spec, spectrum_p
from tests.support import attr, mesh_of

SIDE = 256
WEIGHT = 4 * SIDE * SIDE


def with_memory(size):
    return rs.Options(machine=rs.Machine(memory_bytes=size))


def xla_peak(step, *args):
    sizes = step.lower(*args).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


def layer(x, w):
    return jnp.tanh(x @ w / 16)


def scanned(w, x):
    return lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, w)[0].sum()


def unrolled(ws, x, layer=layer):
    for w in ws:
        x = layer(x, w)
    return x.sum()


def gathers(report):
    return sum(move.repeats for move in report.moves if move.plan.target.dist_attr.is_replicated())


def test_a_scan_gathers_and_reduces_one_layer_at_a_time():
    args = spec((32, SIDE, SIDE), "S1"), spec((2048, SIDE), "S0")
    step = rs.spmd(jax.grad(scanned), "S1")
    report = step.explain(*args)
    assert routes(report) == ["S0 -> R", "S0 -> R", "P -> S0"]
    assert [move.repeats for move in report.moves] == [32] * 3
    assert [move.name for move in report.moves] == ["w", "w", "for the result"]
    whole = [v for v in report.live if v.spec and v.spec.block_shape[-2:] == (SIDE, SIDE)]
    assert sum(value.held_bytes for value in whole) <= 2 * WEIGHT
    assert 0.8 <= xla_peak(step, *args) / report.peak_bytes <= 1.1


def test_a_rematted_turn_gathers_each_weight_once_however_many_it_has():
    def loss(ws, x):
        turn = jax.checkpoint(lambda x, ws: (functools.reduce(layer, ws, x), None))
        return lax.scan(turn, x, ws)[0].sum()

    args = [spec((4, SIDE, SIDE), "S1")] * 7, spec((2048, SIDE), "S0")
    report = rs.spmd(jax.grad(loss), "S1", options=with_memory(64 << 20)).explain(*args)
    assert gathers(report) == 2 * 4 * 7


def test_a_gradient_that_a_loop_accumulates_stays_cut():
    def step(w, batches):
        def turn(total, x):
            return total + jax.grad(lambda w: layer(x, w).sum())(w), None

        return w - lax.scan(turn, jnp.zeros_like(w), batches)[0]

    report = rs.spmd(step, "S0").explain(spec((SIDE, SIDE), "S0"), spec((5, 2048, SIDE), "S1"))
    assert [(r, m.repeats) for r, m in zip(routes(report), report.moves, strict=True)] == [
        ("S0 -> R", 1),
        ("P -> S0", 5),
    ]


def test_gathered_weights_are_kept_if_memory_is_ample_and_else_gathered_again():
    args = [spec((SIDE, SIDE), "S0")] * 12, spec((SIDE, SIDE), "S0")
    ample, scarce = (
        rs.spmd(jax.grad(unrolled), "S0", options=with_memory(size)) for size in (1 << 30, 8 << 20)
    )
    kept, again = ample.explain(*args), scarce.explain(*args)
    assert gathers(kept) == 12 < gathers(again)
    assert again.peak_bytes < kept.peak_bytes - 6 * WEIGHT
    assert xla_peak(scarce, *args) <= 1.1 * again.peak_bytes


def test_gathering_again_changes_no_value():
    def f(x, *ws):
        views = [ws[0].T, rs.constrain(ws[1], "R"), ws[2].astype("bfloat16").astype("float32")]
        return jax.grad(unrolled, 1)([w / 100 for w in ws[3:]] + views * 2, x / 1e4)

    samples = [sample((rows, 135), attr(LINE, "S0"), seed=rows) for rows in (901, *[135] * 5)]
    options = with_memory(1 << 20)
    report = rs.spmd(f, options=options).explain(*(tensor for tensor, _ in samples))
    assert gathers(report) > 5
    assert_all_match([("again", f, samples)], rtol=1e-3, options=options)


def test_what_a_loop_reads_is_gathered_in_each_turn_only_if_it_does_not_fit_before():
    def f(ws, x):
        def turn(_, x):
            for w in ws:
                x = layer(x, w)
            return x

        return lax.fori_loop(0, 3, turn, x)

    args = [spec((SIDE, SIDE), "S0")] * 12, spec((2 * SIDE, SIDE), "S0")
    roomy, tight = (rs.spmd(f, options=with_memory(n * WEIGHT)).explain(*args) for n in (32, 10))
    assert (gathers(roomy), gathers(tight)) == (12, 36)
    assert tight.peak_bytes <= 10 * WEIGHT < roomy.peak_bytes


def test_a_remat_holds_less_under_xla_too():
    def wide(x, w):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T)

    args = [spec((32, 512), "R")] * 8, spec((1024, 32), "S0")
    plain, rematted = (
        rs.spmd(lambda ws, x, f=f: jax.value_and_grad(unrolled)(ws, x, f), "R")
        for f in (wide, jax.checkpoint(wide))
    )
    assert xla_peak(rematted, *args) < 0.7 * xla_peak(plain, *args)
    assert rematted.explain(*args).peak_bytes < 0.7 * plain.explain(*args).peak_bytes


def test_the_peak_counts_arguments_and_results_less_what_is_donated():
    x = spec((4096,), "S0")
    peaks = [rs.spmd(lambda x: x * 2 + 1, donate_argnums=n).explain(x).peak_bytes for n in ((), 0)]
    assert peaks == [2 * 4096, 4096]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["S0", "R"])
def test_an_initialiser_holds_the_state_of_its_hash(dtype, layout):
    step = rs.spmd(lambda key: jax.random.normal(key, (SIDE, SIDE), dtype), attr(LINE, layout))
    key = jax.random.key(0)
    assert 0.6 <= xla_peak(step, key) / step.explain(key).peak_bytes <= 1.05


def test_a_loop_under_vmap_is_counted_too():
    def converged(x):
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: jnp.tanh(x @ x.T) @ x, x)

    step, x = rs.spmd(jax.vmap(converged)), spec((2, SIDE, 4), "R")
    assert 0.6 <= xla_peak(step, x) / step.explain(x).peak_bytes <= 1.05


def test_flops_and_seconds_are_one_devices_and_count_every_turn():
    def f(x, w):
        return lax.scan(lambda x, _: (x @ w, None), x, length=5)[0]

    options = rs.Options(machine=rs.Machine(flops=1e6))
    report = rs.spmd(f, options=options).explain(spec((64, 32), "S0"), spec((32, 32), "R"))
    assert report.flops == 5 * 2 * 16 * 32 * 32
    assert report.seconds == report.compute_seconds == pytest.approx(report.flops / 1e6)
    gathering = rs.spmd(f, "R", options=options).explain(spec((64, 32), "S0"), spec((32, 32), "R"))
    assert gathering.seconds == pytest.approx(report.seconds + gathering.moves[0].plan.seconds)


def test_a_function_that_names_no_mesh_is_counted_on_one_device():
    report = rs.spmd(jnp.matmul).explain(*[np.ones((8, 8), "float32")] * 2)
    assert (report.flops, report.peak_bytes, report.moves) == (1024, 3 * 256, ())


def test_per_device_code_is_counted_too():
    matmul = rs.local_map(lambda x: jnp.tanh(x @ x.T) @ x, "S0")
    report = rs.spmd(matmul).explain(spec((1024, 2), "S0"))
    assert report.flops == 256 * 256 * (4 + 1 + 4)
    assert report.peak_bytes > 256 * 256 * 4


def test_the_text_names_paths_folds_layers_and_says_when_memory_is_exceeded():
    def f(params, x):
        return unrolled([layer["w"] for layer in params["layers"]], x)

    params = {"layers": [{"w": spec((SIDE, SIDE), "S0")} for _ in range(3)]}
    texts = [
        str(rs.spmd(f, options=with_memory(size)).explain(params, spec((2048, SIDE), "S0")))
        for size in (1 << 30, 1 << 20)
    ]
    assert "float32[256, 256] params.layers.*.w  S0 -> R" in texts[0]
    assert ["exceeds the machine's" in text for text in texts] == [False, True]


def test_a_primitive_without_a_rule_warns_if_it_gathers_much():
    step = rs.spmd(lambda x: spectrum_p.bind(x))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step.explain(spec((64, 64), "S0"))
        step.explain(spec((1024, 1024), "R"))
    with pytest.warns(UserWarning, match=r"test_memory.py.*has no rule.*3 MiB"):
        step.explain(spec((1024, 1024), "S0"))


def grouped_attention(q, k):
    q, k = (x.reshape(1, len(x), -1, 2) / 100 for x in (q, k))
    return jax.nn.dot_product_attention(q, k, k).reshape(q.shape[1], -1)


GRADIENT = jax.grad(lambda q, k: jnp.square(grouped_attention(q, k)).sum(), (0, 1))


@pytest.mark.parametrize(("shape", "text"), [((8,), "S1"), ((1, 4), "S0,S1"), ((2, 4), "S0,S1")])
def test_fewer_kv_heads_than_devices_move_no_query(shape, text):
    mesh = mesh_of(*shape)
    samples = [sample((6, 16), attr(mesh, text)), sample((6, 4), attr(mesh, "R"), seed=1)]
    report = rs.spmd(grouped_attention).explain(*(tensor for tensor, _ in samples))
    assert not report.moves
    assert rs.spmd(grouped_attention)(*(t for t, _ in samples)).dist_attr == attr(mesh, text)
    assert_all_match([("heads", f, samples) for f in (grouped_attention, GRADIENT)], rtol=1e-3)


def held_on_a_gpu(f, *shapes, dtype="bfloat16"):
    """Return the shapes and dtypes of the large blocks at the peak, arguments and results too."""
    step = rs.spmd(f, options=rs.Options(machine=rs.Machine.named("h100")))
    report = step.explain(*(spec(shape, "R", dtype=dtype) for shape in shapes))
    return [(v.spec.block_shape, v.spec.dtype.name) for v in report.live if v.spec]


TALL = 4096, 64


def test_on_a_gpu_nothing_is_written_over_the_result_of_a_matmul():
    def f(x, up, down):
        return jnp.sin(x @ up) @ down

    assert held_on_a_gpu(f, (4096, 8), (8, 64), (64, 8)).count((TALL, "bfloat16")) == 2


def test_on_a_gpu_an_operand_is_stored_as_narrow_as_its_matmul_takes_it():
    def peak(precision):
        step = rs.spmd(
            lambda x, w: jnp.dot(jnp.sin(x * x.T), w, precision=precision),
            options=rs.Options(machine=rs.Machine.named("h100")),
        )
        return step.explain(spec((4096, 1), "R"), spec((4096, 1), "R")).peak_bytes

    assert peak(jax.lax.DotAlgorithmPreset.BF16_BF16_F32) / peak(None) == pytest.approx(0.5, 0.01)


@pytest.mark.parametrize(("dtype", "kept"), [("bfloat16", 3), ("float32", 2)])
def test_on_a_gpu_a_narrow_gelu_keeps_its_tanh_for_the_backward_pass(dtype, kept):
    def loss(ws, x):
        return jnp.square(functools.reduce(lambda x, w: jax.nn.gelu(x @ w), ws, x)).sum()

    def f(x, *ws):
        return jax.grad(loss)(ws, x)

    few, more = (held_on_a_gpu(f, TALL, *[(64, 64)] * n, dtype=dtype) for n in (2, 3))
    assert more.count((TALL, dtype)) - few.count((TALL, dtype)) == kept


def test_on_a_gpu_a_residual_stream_is_kept_narrow():
    def loss(ws, x):
        for w in ws:
            x += jax.nn.standardize(x.astype("float32")).astype(x.dtype) @ w
        return jnp.square(x).sum()

    held = held_on_a_gpu(lambda x, *ws: jax.grad(loss)(ws, x), TALL, *[(64, 64)] * 8)
    assert (TALL, "float32") not in held


def test_on_a_gpu_the_logits_are_freed_before_their_gradient_is_narrowed():
    def loss(w, x):
        logits = (x @ w).astype("float32")
        picked = jnp.take_along_axis(logits, jnp.arange(len(x))[:, None] % 64, 1)
        return (jax.nn.logsumexp(logits, 1) - picked[:, 0]).sum()

    held = held_on_a_gpu(jax.grad(loss), (8, 64), (4096, 8))
    assert (held.count((TALL, "float32")), held.count((TALL, "bfloat16"))) == (1, 1)


@pytest.mark.parametrize(("groups", "stacks"), [(4, 1), (2, 2)])
def test_on_a_gpu_the_stacked_scores_of_grouped_attention_are_transposed(groups, stacks):
    def loss(x):
        def layer(x, _):
            return jax.nn.dot_product_attention(x, x[:, :, :groups], x[:, :, :groups]), None

        return lax.scan(layer, x, length=16)[0].sum()

    held = held_on_a_gpu(jax.grad(loss), (2, 256, 4, 8))
    scores = [dtype for shape, dtype in held if np.prod(shape) == 16 * 2 * 4 * 256 * 256]
    assert scores.count("float32") == stacks
