"""Schedules that hide their collectives give the values of one device, in less modelled time."""

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.partitioner.overlap import programs
from tests.partitioner.overlap.programs import (
    MESH,
    arguments,
    assert_matches,
    gradient,
    slow_gpus,
    stack,
    stacked,
    without_overlap,
)
from tests.support import attr

GPUS = slow_gpus()
ROWS = programs.BATCH * programs.LENGTH * programs.WIDTH


def has_halves(report):
    return any(np.prod(move.plan.source.shape) == ROWS // 2 for move in report.moves)


@pytest.mark.parametrize(
    ("style", "settings", "is_halved"),
    [
        ("unevenly sharded", {}, None),
        ("data", {"remat": False, "reverse": True}, False),
        ("both", {"rows": "S0,S0"}, True),
        ("tensor", {"scan": False, "remat": False}, True),
    ],
    ids=str,
)
def test_a_transformer_has_the_gradients_of_one_device(style, settings, is_halved):
    is_scanned, f = settings.get("scan", True), gradient(**settings)
    whole, placed = arguments(style, layers=7 if is_scanned else 2, scan=is_scanned)
    step = rs.spmd(f, options=GPUS)
    report, plain = (
        step.explain(*placed),
        rs.spmd(f, options=without_overlap(GPUS)).explain(*placed),
    )
    assert report.seconds < 0.9 * plain.seconds
    assert is_halved in (None, has_halves(report))
    assert_matches(step(*placed), jax.jit(f)(*whole))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_turn_gathers_for_the_next_and_sums_for_the_one_before(reverse):
    whole, placed = stacked(9, width=62)

    def f(x, weights):
        return jax.grad(stack, 1)(x, weights, reverse)

    step = rs.spmd(f, options=slow_gpus(flops=6e9))
    outside = [move.plan for move in step.explain(*placed).moves if move.repeats == 1]
    assert {plan.source.dist_attr.is_partial() for plan in outside} == {False, True}
    assert_matches(step(*placed), jax.jit(f)(*whole))


def test_memory_that_is_short_is_not_spent_on_overlap():
    _, placed = stacked(9)

    def report(options):
        return rs.spmd(jax.grad(stack, 1), options=options).explain(*placed)

    roomy = report(slow_gpus())
    tight = report(slow_gpus(memory_bytes=roomy.peak_bytes - 1))
    assert tight.peak_bytes < roomy.peak_bytes and tight.seconds > roomy.seconds


def test_nothing_is_tied_on_cpu_or_for_a_gain_of_a_few_latencies():
    _, placed = stacked(3)

    def has_barriers(machine):
        options = rs.Options(machine=machine, combine_count=0)  # On CPU, buckets have their own.
        step = rs.spmd(lambda x, w: jnp.tanh(x @ w[0][0]) @ w[1][0], options=options)
        return "optimization_barrier" in step.lower(*placed).as_text()

    assert has_barriers(GPUS.machine)
    assert not has_barriers(rs.Machine.named("cpu"))
    assert not has_barriers(rs.Machine.named("h100"))


def mlps(x, weights):
    for up, down in weights:
        x = rs.constrain(x + jnp.tanh(x @ up) @ down, "S0,R")
    return x


@pytest.mark.parametrize("rows", [256, 254, 251], ids=["even", "odd blocks", "padded"])
def test_halves_add_no_rounding_to_bfloat16_and_keep_to_strict(rows):
    rng = np.random.default_rng(0)
    x, *matrices = (
        (rng.normal(size=shape) / 4).astype(jnp.bfloat16)
        for shape in [(rows, 16), *[(16, 64), (64, 16)] * 2]
    )
    layouts = attr(MESH, "S0,R"), [(attr(MESH, "R,S1"), attr(MESH, "R,S0"))] * 2
    placed = rs.reshard((x, [(*matrices[:2],), (*matrices[2:],)]), layouts)
    options = attrs.evolve(slow_gpus(), combine_count=0)  # Or so small halves share one sum.
    hidden, plain = (
        rs.spmd(mlps, options=o, strict=True) for o in (options, without_overlap(options))
    )
    shapes = {move.plan.source.shape for move in hidden.explain(*placed).moves}
    assert shapes == {(128, 16) if rows == 256 else (rows, 16)}
    np.testing.assert_allclose(
        *(step(*placed).numpy().astype("f4") for step in (hidden, plain)), atol=0.02
    )


def test_a_large_sum_between_matmuls_is_scattered_so_that_the_work_on_it_is_shared():
    def f(x, up, down):
        for _ in range(2):
            x = x + jnp.tanh(jax.nn.standardize(x) @ up) @ down
        return (jax.nn.standardize(x) @ up).sum()

    shapes = {"S0,R": (32768, 8192), "R,S1": (8192, 1 << 17), "R,S0": (1 << 17, 8192)}
    specs = [rs.TensorSpec(shape, "bfloat16", attr(MESH, text)) for text, shape in shapes.items()]
    report = rs.spmd(f, options=rs.Options(machine=rs.Machine.named("h100"))).explain(*specs)
    assert {"psum_scatter", "all_gather"} <= {*report.collectives}
    assert report.seconds < 1.06 * report.compute_seconds
