"""Every rule against the unsharded op, in all layouts of uneven shapes, with NaN as padding."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

import reshard as rs
from reshard.ir.reader import Reader
from reshard.rules import arithmetic, registry
from tests.rules.cases import LINE, MESH, assert_all_match, routes, sample, spec
from tests.support import attr, layouts

# 5 over 2x3 leaves shards empty, and 4 over 3 does.
SHAPE = (5, 4)
ALL = [*layouts(MESH, 2, ["P"]), attr(MESH, "S0(order=1),S0")]
ROWS = np.array([[4, 0, -1], [2, 2, 7]])
COLUMNS = np.array([[3], [0], [9], [1], [-2]])

UNARY = {
    "elementwise": lambda x: (jnp.abs(x) + 10, -x * 3 / 2, x.astype(int), jnp.where(x > 0, x, 7)),
    "sum": lambda x: (x.sum(0), x.sum() + 10),
    "extremes": lambda x: (x.max(0), x.min(1)),
    "prod": lambda x: jnp.prod(x % 3 + 1, 0),
    "any and all": lambda x: ((x > 0).any(0), (x > -9).all(1)),
    "argmax": lambda x: (x.argmax(0), x.argmin(1)),
    "broadcast": lambda x: (jnp.broadcast_to(x[:, None], (2, 5, 3, 4)), x + jnp.arange(4)),
    "reshape": lambda x: x.reshape(-1),
    "regroup": lambda x: x.reshape(5, 2, 1, 2),
    "transpose": lambda x: x.T,
    "slice": lambda x: x[1:4, 2:],
    "strided": lambda x: (x[::2], x[3]),
    "split": lambda x: jnp.split(x, [2]),
    "concatenate": lambda x: jnp.concatenate([x, 2 * x[:3]]),
    "stack": lambda x: jnp.unstack(jnp.stack([x, x + 1], 1), axis=1),
    "pad": lambda x: lax.pad(x, 5.0, [(2, 1, 0), (-1, 1, 1)]),
    "tile and reverse": lambda x: jnp.tile(x, (1, 2))[:, ::-1],
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "sort": lambda x: (jnp.sort(x, 1), lax.top_k(x, 2)),
    "gather": lambda x: x[ROWS],
    "gather with a fill": lambda x: jnp.take_along_axis(x, COLUMNS, 1, fill_value=5),
    "scatter-add": lambda x: x.at[ROWS].add(jnp.arange(4.0)),
    "scatter": lambda x: x.at[np.array([3, 9, 0]), 1].set(np.float32([7, 8, 9]), mode="clip"),
    "dynamic slice": lambda x: lax.dynamic_slice(x, (4, 1), (2, 4)),
    "clamped update": lambda x: lax.dynamic_update_slice(x, jnp.ones((2, 4)), (4, 3)),
}


@pytest.mark.parametrize("name", UNARY)
def test_an_op_of_one_tensor_matches_one_device_under_every_two_placements(name):
    # The two mesh axes play the same part, so the ops take turns in which gets which placement.
    step = -1 if [*UNARY].index(name) % 2 else 1
    pairs = itertools.combinations_with_replacement(["R", "S0", "S1", "P"][::step], 2)
    found = [*(attr(MESH, [*pair]) for pair in pairs), ALL[-1]]
    assert_all_match([(name, UNARY[name], [sample(SHAPE, layout)]) for layout in found])


BINARY = {
    "add": (lambda x, y: x - y, SHAPE, SHAPE),
    "multiply": (lambda x, y: x * y, SHAPE, (1, 4)),
    "matmul": (lambda x, y: x @ y, SHAPE, (4, 7)),
    "batched": (lambda x, y: jnp.einsum("bk,bk->b", x, y), SHAPE, SHAPE),
    "concatenate": (lambda x, y: jnp.concatenate([x, y]), SHAPE, (2, 4)),
    "gather": (lambda x, i: x[i.astype(int) % 7], SHAPE, (3, 2)),
    "scatter-add": (lambda x, y: x.at[np.array([4, 0, 4])].add(y), SHAPE, (3, 4)),
    "embedding gradient": (
        lambda x, i: jax.grad(lambda t: (t[i.astype(int) % 5] ** 2).sum())(x),
        SHAPE,
        (3, 2),
    ),
}


@pytest.mark.parametrize("name", BINARY)
def test_an_op_of_two_tensors_matches_one_device_in_every_pair_of_layouts(name):
    f, *shapes = BINARY[name]
    rng = np.random.default_rng(0)
    on_a_line = list(itertools.product(layouts(LINE, 2, ["P"]), repeat=2))
    on_a_grid = list(zip(ALL, rng.permutation(ALL), strict=True))[[*BINARY].index(name) % 2 :: 2]
    for pairs in on_a_line, on_a_grid:
        samples = [[sample(shapes[n], pair[n], seed=n) for n in range(2)] for pair in pairs]
        assert_all_match([(name, f, pair) for pair in samples])


def test_every_elementwise_primitive_runs_on_blocks():
    def bound(primitive, x):
        """Apply a primitive through the first of these signatures that it takes."""
        f = getattr(lax, {"not": "bitwise_not", "xor": "bitwise_xor"}.get(primitive, primitive))
        y, n = (x % 4 + 1) / 8, (x % 4).astype(int)
        signatures = [y], [y, y], [n], [n, n], [y, y, y], [y + 1j], [y, 3], [y, 5, 3], [y, [y, y]]
        for operands in signatures:
            try:
                return f(*operands)
            except (TypeError, ValueError):
                pass
        raise AssertionError(primitive)

    names = [name for name in arithmetic.NONLINEAR.split() if hasattr(lax, name)]
    names = [name for name in [*names, "not", "xor"] if name != "acosh"]
    assert len(names) > 50

    def everything(x):
        linear = checkpoint_name(jnp.copy(lax.stop_gradient(x)), "x"), jnp.conj(x + 1j)
        return [bound(name, x) for name in names], linear, jnp.arccosh(x * x + 1), x.view(np.int32)

    samples = [sample(SHAPE, attr(LINE, "S0"))]
    assert_all_match([("elementwise", everything, samples)], strict=True)


def test_rules_are_for_primitives_that_jax_has():
    def unexported(x):
        key = jax.random.clone(jax.random.wrap_key_data(jax.random.key_data(jax.random.key(0))))
        grouped = lax.ragged_dot(x, x[None], np.int32([2]))
        return key, grouped, jnp.linalg.qr(x, "raw")

    modules = lax, lax.linalg, primitives
    known = {p.name for m in modules for p in vars(m).values() if hasattr(p, "bind")}
    known |= {op.name for op in Reader().graph(jax.make_jaxpr(unexported)(np.eye(2))).ops}
    assert set(registry.BUILT_IN) - set(arithmetic.NONLINEAR.split()) <= known


def rearranged(x):
    return jnp.pad(jnp.concatenate([x.T, x.T[:2]]), 1, constant_values=2).reshape(-1)


ON_PARTIALS = [rearranged, lambda x: x + 1, lambda x: x * -2, jnp.sum, jnp.max, jnp.prod]
ON_PARTIALS += [lambda x: jnp.maximum(x, 1), lambda x: x[ROWS], lambda x: x @ jnp.ones(4)]


@pytest.mark.parametrize(
    ("kind", "dtypes"),
    [("avg", "float32 int32"), ("max", "float32"), ("min", "int32"), ("prod", "float32 int32")],
)
def test_other_types_of_partial_match_one_device(kind, dtypes):
    cases = [
        (number, f, [sample((5, 4), attr(MESH, f"P({kind}),S0"), dtype)])
        for number, f in enumerate(ON_PARTIALS)
        for dtype in dtypes.split()
    ]
    assert_all_match(cases)


FUSED = ["S1(split=3,unit=2)", "S1(sections=(12,6,12))", "S1(sizes=(4,0,20,6))"]
FUSED += ["S1(split=3,unit=4)", "S1(split=3,sizes=(4,0,2,4))"]
ON_FUSED = [
    lambda x: jnp.split(x, 3, 1),
    lambda x: jnp.concatenate(jnp.split(x, 3, 1)[::-1], 1),
    lambda x: jax.grad(lambda x: (x[:, :10] * x[:, 20:]).sum())(x),
    lambda x: x.reshape(2, 3, 5, 2),
    lambda x: x.reshape(2, 3, 5, 2).reshape(2, 30) + jnp.arange(30),
    lambda x: x.reshape(-1),
    lambda x: (x % 3).argmax(1),
    lambda x: x[:, np.array([29, 0, 11, 17])],
    lambda x: x.at[:, np.array([29, 0, 11, 11])].add(1),
    lambda x: x @ x.T,
]


@pytest.mark.parametrize("text", FUSED)
def test_fused_and_named_cuts_match_one_device(text):
    samples = [sample((2, 30), attr(LINE, text))]
    assert_all_match([(number, f, samples) for number, f in enumerate(ON_FUSED)])


@pytest.mark.parametrize(
    ("shape", "text", "new"),
    [((12, 8), "S1", (16, 6)), ((12, 8), "S0", (16, 6)), ((6, 256), "S0", (-1,))],
)
def test_reshapes_that_peers_got_wrong(shape, text, new):
    assert_all_match([("reshape", lambda x: x.reshape(new), [sample(shape, attr(LINE, text))])])


def test_every_regrouping_of_a_shape_matches_one_device():
    shapes = [(36,), (6, 6), (4, 9), (2, 18), (3, 4, 3), (9, 2, 2)]
    rng, cases = np.random.default_rng(0), []
    for old, new in itertools.permutations(shapes, 2):
        layout = rng.choice(layouts(MESH, len(old))[1:])
        cases.append((new, lambda x, new=new: x.reshape(new), [sample(old, layout)]))
    assert_all_match(cases)


def test_a_convolution_cuts_its_batch_and_its_features():
    def convolve(x, w):
        return lax.conv(x, w, [1], "SAME")

    pairs = [("S0,S1", "R,S1"), ("S2,R", "R,S0"), ("P,R", "S2,S0")]
    samples = [
        [sample((3, 4, 5), attr(MESH, x)), sample((5, 4, 3), attr(MESH, w))] for x, w in pairs
    ]
    assert_all_match([("conv", convolve, pair) for pair in samples])
    assert not rs.spmd(convolve, "S0,P").explain(*(tensor for tensor, _ in samples[0])).moves


def test_argmax_takes_the_first_of_equals_and_any_nan():
    rows = np.float32([[10, 5, 3, 8, 0], [1, 7, 7, 7, 7], [9, 1, 2, np.nan, np.nan], [-np.inf] * 5])
    tensor = rs.DistTensor(rows, attr(LINE, "S1"))
    found = rs.spmd(lambda x: (x.argmax(1), x.argmin(1), (x > 7).argmax(1)), "R")(tensor)
    np.testing.assert_array_equal(found, [rows.argmax(1), rows.argmin(1), (rows > 7).argmax(1)])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "complex64"])
def test_other_dtypes_match_one_device(dtype):
    def narrow_indices(x):
        return x[jnp.uint8([4, 0, 200])], x.at[jnp.int8([4, -2])].max(x[:2])

    functions = [
        lambda x: x.T @ jnp.eye(5, dtype=dtype),
        lambda x: x.sum(0),
        narrow_indices,
        lambda x: jnp.pad(x, 1),
    ]
    samples = [sample(SHAPE, attr(LINE, "S0"), dtype)]
    assert_all_match([(number, f, samples) for number, f in enumerate(functions)])


def test_empty_tensors_match_one_device():
    def f(x, y):
        return x + 1, x.sum(0), x.T @ x, jnp.concatenate([x, y]), y[:0]

    line = attr(LINE, "S0")
    assert_all_match([("empty", f, [sample((0, 4), line), sample(SHAPE, line)])])


@pytest.mark.parametrize(
    ("f", "shape", "text"),
    [
        (lambda x: x.reshape(-1), (6, 256), "S0"),
        (lambda x: x.reshape(-1, 6).reshape(3, 8, 6), (3, 8, 6), "S1"),
        (lambda x: x.reshape(2, 3, 5, 2), (2, 30), "S1(split=3,unit=2)"),
        (lambda x: jnp.split(x, 3, 1), (2, 24), "S1(split=3)"),
        (lambda x: jnp.split(x, 3, 1), (2, 30), "S1(split=3,unit=4)"),
        (lambda x: jnp.split(x, 3, 1), (2, 30), "S1(split=3,sizes=(3,3,2,2))"),
        (lambda x: x[:, 10:], (2, 30), "S1(split=3,sizes=(3,3,2,2))"),
        (lambda x: jnp.concatenate([x, -x], 1), (2, 10), "S1(sizes=(3,3,2,2))"),
        (lambda x: jnp.concatenate([x, -x], 1), (2, 10), "S1(unit=4)"),
        (lambda x: x.reshape(2, 3, 5, 2), (2, 30), "S1(split=3,sizes=(4,2,2,2))"),
        (lambda x: x.reshape(-1), (3, 10), "S1(sizes=(3,3,2,2))"),
        (lambda x: x.reshape(-1), (3, 10), "S1(unit=4)"),
        (lambda x: x[1:7], (10,), "S0"),
        (lambda x: jnp.pad(x, 2), (10,), "S0"),
        (lambda x: x + jnp.arange(10), (10,), "S0"),
        (lambda x: x.at[ROWS].add(1), (10, 3), "S0"),
        (lambda x: jnp.cumsum(x, 1), (10, 3), "S0"),
        (lambda x: jnp.cumsum((x @ np.ones((3, 9), "float32")).T[1:] / 2, 0) + 1, (10, 3), "P"),
    ],
)
def test_what_a_rule_allows_moves_nothing(f, shape, text):
    explanation = rs.spmd(f).explain(spec(shape, text))
    assert (routes(explanation), explanation.replicated) == ([], ())


def test_a_lookup_in_a_cut_table_leaves_terms_without_a_move():
    explanation = rs.spmd(lambda x: x[ROWS], "P").explain(spec((10, 3), "S0"))
    assert (routes(explanation), explanation.replicated) == ([], ())
