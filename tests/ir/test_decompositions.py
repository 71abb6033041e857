"""Primitives that JAX defines by other code are partitioned as that code."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

import reshard as rs
from tests.rules.cases import LINE, assert_all_match, sample, spec
from tests.support import assert_every_block_matches, attr, collectives_in

ROWS = sample((6, 32), attr(LINE, "S0"))


@contextlib.contextmanager
def flags_on(*names):
    """Turn on those of the flags that this version of JAX has."""
    before = {name: getattr(jax.config, name) for name in names if hasattr(jax.config, name)}
    for name in before:
        jax.config.update(name, True)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def assert_stay_cut(functions):
    for name, f in functions.items():
        report = rs.spmd(f).explain(ROWS[0])
        assert not report.replicated and not report.moves, name
    assert_all_match([(name, f, [ROWS]) for name, f in functions.items()], rtol=1e-4)


def looped(x):
    return lax.scan(lambda h, _: (jnp.sin(h), None), x, length=3)[0]


def solved(x):
    scale = 1 + x * x
    return lax.custom_linear_solve(lambda y: scale * y, x, lambda _, y: y / scale, symmetric=True)


def scaled_dot(x):
    eight_bits, scales = jnp.float8_e4m3fn, jnp.float8_e8m0fnu
    return lax.scaled_dot(
        (x % 4).astype(eight_bits),
        jnp.ones((32, 2), eight_bits),
        lhs_scale=jnp.where(x[:, :2] > 0, 2.0, 1.0).astype(scales),
        rhs_scale=jnp.full((2, 2), 0.5).astype(scales),
        preferred_element_type=jnp.float32,
    )


def by_platform(x):
    return lax.platform_dependent(x, tpu=jnp.cos, cpu=jnp.sin, default=jnp.tanh)


def gradient(f):
    return jax.grad(lambda x: f(x).sum())


def test_what_has_a_definition_stays_cut():
    assert_stay_cut(
        {
            "a loop in remat": gradient(jax.checkpoint(looped)),
            "searchsorted": lambda x: jnp.searchsorted(jnp.linspace(-99, 99, 9), x),
            "interp": lambda x: jnp.interp(x, jnp.linspace(-99, 99, 9), jnp.arange(9.0)),
            "ldexp": lambda x: jnp.ldexp(x, 2),
            "composite": lax.composite(lambda x: jnp.tanh(x / 99), "test.tanh"),
            "a solve": gradient(solved),
            "scaled_dot": scaled_dot,
            "by platform": gradient(by_platform),
        }
    )


def test_the_platform_still_chooses_its_branch():
    traced = jax.jit(rs.spmd(by_platform)).trace(ROWS[0])
    for platform, kept in ("tpu", "cosine"), ("cpu", "sine"), ("cuda", "tanh"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert [op for op in ("cosine", "sine", "tanh") if f"stablehlo.{op}" in text] == [kept]


def test_a_registered_rule_comes_before_a_definition():
    with rs.register_spmd_rule("composite", "__->__"):
        assert rs.spmd(lax.composite(jnp.tanh, "test.tanh")).explain(ROWS[0]).moves


def test_remat_and_custom_derivatives_stay_cut_under_the_upgrade_flags():
    def rematted(x):
        return gradient(jax.checkpoint(lambda x: looped(jax.nn.relu(x))))(x)

    def summed(x):
        return jax.checkpoint(lambda x: lax.pmean(jax.nn.relu(x), "x"))(x)

    def regions(x):
        mapped = jax.shard_map(summed, in_specs=P(None, "x"), out_specs=P())
        return mapped(x) + rs.local_map(summed, "R", in_attrs="S1")(x)

    with flags_on("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"):
        assert_stay_cut({"remat": rematted, "relu": lambda x: jax.nn.relu(x)})
        assert "optimization_barrier" in rs.spmd(rematted).lower(ROWS[0]).as_text()
        found = rs.spmd(gradient(regions), "R")(ROWS[0])
    assert_every_block_matches(found, np.float32(ROWS[1] > 0) / 2)


def test_a_scan_that_carries_references_stays_cut():
    def nested(x):
        def turn(carry, column):
            return (looped(carry[1]) + column, carry[0] * x[:, 0]), carry[0]

        return lax.scan(turn, (x[:, 1], x[:, 2]), x.T[:3])

    with flags_on("jax_scan3"):
        assert_stay_cut({"nested": nested, "fori_loop": lambda x: lax.fori_loop(0, 2, jnp.add, x)})


def partitioned_matmul(rule, asks=None, **keywords):
    """Return a matmul whose per-device code adds 1, so that tests can tell that it ran."""

    def partition(mesh, operands, result):
        rows, inner = asks or (*operands[0].sharding.spec, None, None)[:2]
        shardings = [NamedSharding(mesh, P(*s)) for s in ([rows], [rows, inner], [inner])]

        def per_device(x, w):
            return (lax.psum(x @ w, inner) if inner else x @ w) + 1

        return mesh, per_device, shardings[0], tuple(shardings[1:])

    matmul = custom_partitioning(lambda x, w: x @ w)
    matmul.def_partition(partition, sharding_rule=rule, **keywords)
    return matmul


def by_rank(mesh, operands, results):
    assert [len(t.shape) for t in (*operands, *results)] == [2, 2, 2]
    return "i k, k j -> i j", {"reduction_factors": ("k",)}


@pytest.mark.parametrize(
    ("matmul", "rows", "layouts", "collectives"),
    [
        (partitioned_matmul("... k, k j -> ... j"), 8, ("S0", "R"), []),
        (partitioned_matmul(by_rank), 8, ("S1", "S0"), ["all_reduce"]),
        (partitioned_matmul("i k, k j -> i j", asks=(None, "x")), 8, ("S0", "R"), None),
        (partitioned_matmul("i k, k j -> i j"), 6, ("S0", "R"), None),
        (partitioned_matmul("(a b) k, k j -> (a b) j", a=2, b=4), 8, ("S0", "S1"), None),
    ],
)
def test_custom_partitioning_follows_its_rule_and_runs_its_code(matmul, rows, layouts, collectives):
    shapes = (rows, 400), (400, 4)
    (x, left), (w, right) = (sample(s, attr(LINE, t)) for s, t in zip(shapes, layouts, strict=True))
    f = rs.spmd(matmul)
    assert_every_block_matches(f(x, w), left @ right + 1, 1e-6)
    assert not f.explain(x, w).replicated
    assert collectives is None or collectives_in(f, x, w) == collectives


def test_a_sharding_rule_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"test_decompositions\.py.*does not fit the shapes"):
        rs.spmd(lambda x: partitioned_matmul("i, k j -> i j")(x, x)).explain(spec((4, 4), "S0"))
