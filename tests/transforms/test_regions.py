"""Per-device code inside `spmd` gives the values and the gradients of one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas
from jax.sharding import AxisType, Mesh, NamedSharding

import reshard as rs
from reshard.ir.graph import REGION
from reshard.ir.reader import Reader
from reshard.partitioner.canonical_graph import canonical_graph
from reshard.rules.registry import rule_for
from reshard.rules.rule import OpCollective
from tests.rules.cases import LINE, sample, spec, weighted_sum
from tests.support import assert_every_block_matches, attr, mesh_of

GRID = mesh_of(2, 4, names=["a", "b"])
DEVICES = np.array(jax.devices()[:8]).reshape(2, 4)
JAX_GRID = Mesh(DEVICES, ("a", "b"))


def assert_like_one_device(f, plain, samples, **settings):
    """Compare the result and the gradient of every argument, which are one program."""

    def with_gradients(f, *args):
        result, backward = jax.vjp(f, *args)
        return result, *backward(jax.grad(weighted_sum)(result))

    tensors, wholes = zip(*samples, strict=True)
    step = rs.spmd(functools.partial(with_gradients, f), "R", **settings)
    expected = jax.jit(functools.partial(with_gradients, plain))(*wholes)
    for found, whole in zip(step(*tensors), expected, strict=True):
        np.testing.assert_allclose(found.numpy(), whole, atol=1e-4 * np.abs(whole).max())
    assert not step.explain(*tensors).replicated


def matmul(x, w):
    return lax.psum(jnp.sin(x) @ w, "b")


def plain_matmul(x, w):
    return jnp.sin(x) @ w


SPECS = {"in_specs": (P("a", "b"), P("b")), "out_specs": P("a")}
ON_B = {"in_specs": (P(None, "b"), P("b")), "out_specs": P(), "axis_names": {"b"}}


def nested(x, w):
    inner = jax.shard_map(matmul, **ON_B)
    return jax.shard_map(inner, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})(x, w)


def gathering(x, w):
    x, w = (lax.all_gather(v, "b", axis=d, tiled=True, to="invarying") for v, d in ((x, 1), (w, 0)))
    return plain_matmul(x, w)


MATMULS = {
    "checked": jax.shard_map(matmul, mesh=JAX_GRID, **SPECS),
    "unchecked": jax.shard_map(matmul, mesh=JAX_GRID, check_vma=False, **SPECS),
    "no mesh": lambda x, w: jax.shard_map(matmul, **SPECS)(x, w),
    "some axes": jax.shard_map(matmul, mesh=JAX_GRID, **ON_B),
    "nested": nested,
    "gathering": jax.shard_map(gathering, mesh=JAX_GRID, **SPECS),
    "local_map": rs.local_map(matmul, "S0,R", in_attrs=("S0,S1", {"b": "S0"})),
}


@pytest.mark.parametrize("name", MATMULS)
def test_a_region_runs_in_a_loop_under_remat_and_grad(name):
    def layers(layer, x, stack):
        return lax.scan(jax.checkpoint(lambda h, w: (layer(h, w / 500), None)), x, stack)[0]

    samples = sample((4, 8), attr(GRID, "S1,S0")), sample((2, 8, 8), attr(GRID, "S1,S2"))
    mapped, plain = (functools.partial(layers, f) for f in (MATMULS[name], plain_matmul))
    assert_like_one_device(mapped, plain, samples)


def test_regions_run_under_a_mesh_with_explicit_axes():
    (x, left), (w, right) = sample((4, 8), attr(GRID, "S0,S1")), sample((8, 8), attr(GRID, "R,S0"))

    def both(x, w):
        mapped = MATMULS["no mesh"](*jax.reshard((x, w), SPECS["in_specs"]))
        return (mapped + MATMULS["local_map"](x, w)).sum()

    with jax.set_mesh(Mesh(DEVICES, ("a", "b"), axis_types=(AxisType.Explicit,) * 2)):
        found = rs.spmd(jax.grad(both), "R")(x, w)
    expected = jax.grad(lambda x: 2 * plain_matmul(x, right).sum())(left)
    np.testing.assert_allclose(found.numpy(), expected, atol=1e-2)


def test_a_region_is_differentiated_from_outside_and_mapped():
    (x, left), (w, right) = sample((5, 7), attr(GRID, "S0,S1")), sample((7, 3), attr(GRID, "R,S0"))

    def total(f, x, w):
        return jax.vmap(f, (2, None))(jnp.stack([x, 2 * x], 2), w).sum()

    found = jax.grad(rs.spmd(functools.partial(total, MATMULS["local_map"])))(x, w)
    expected = jax.grad(functools.partial(total, plain_matmul))(left, right)
    np.testing.assert_allclose(found.numpy(), expected, atol=1e-2)


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


@pytest.mark.parametrize(
    ("text", "body", "out", "plain"),
    [
        ("S0", lambda x, y: (x * x).sum(0) * y, "P", None),
        ("S0(sizes=(1,0,3,1))", lambda x, y: jnp.cos(x) * y, "S0(sizes=(1,0,3,1))", None),
        ("S1", lambda x, y: x.max(1) * y[0], "P(max)", None),
        ("S1", lambda x, y: x.mean(1) * y[0], "P(avg)", None),
        ("P", lambda x, y: doubled_gradient(x) * y, "P", None),
        ("P", lambda x, y: lax.psum(x, "x") ** 2 * y, "R", lambda x, y: x**2 * y),
        ("P(avg)", lambda x, y: lax.pmean(x, "x") * y, "R", lambda x, y: x * y),
    ],
)
def test_local_map_takes_and_returns_uneven_cuts_and_partials(text, body, out, plain):
    row = np.float32([1, 2, 3, 4])
    samples = sample((5, 4), attr(LINE, text)), (row, row)
    assert_like_one_device(rs.local_map(body, out), plain or body, samples)


def test_a_value_that_the_code_closes_over_arrives_whole_and_has_a_gradient():
    def f(x, w):
        return rs.local_map(lambda block: block @ w, "S0")(x)

    samples = sample((5, 3), attr(LINE, "S0")), sample((3, 2), attr(LINE, "S0"))
    assert_like_one_device(f, jnp.matmul, samples)


def test_layouts_come_from_arguments_constrain_and_other_regions():
    (x, whole), (other, _) = sample((5, 3), attr(LINE, "S0")), sample((5, 3), attr(LINE, "S1"))
    double, shapes = rs.local_map(lambda x: 2 * x, "S0"), []

    def add(a, b, *, c, d, scale, name):
        shapes.append([v.shape for v in (a, b, c, d)])
        return (a + b + c) * scale

    def f(x):
        cut = rs.constrain(x + 1, "S0")
        return rs.local_map(add, rs.like(0))(x, cut, c=double(x), d=other, scale=2, name="sum")

    assert_every_block_matches(rs.spmd(f, strict=True)(x), 8 * whole + 2)
    assert shapes == [[(2, 3)] * 3 + [(5, 1)]]


def test_in_attrs_moves_arguments_outside_spmd_too():
    (x, left), (_, right) = sample((5, 7), attr(GRID, "S1,P")), sample((7, 3), attr(GRID, "R,R"))
    for f in MATMULS["local_map"], rs.spmd(MATMULS["local_map"]):
        assert_every_block_matches(f(x, right), np.asarray(plain_matmul(left, right)), 1e-3)
    rows = rs.local_map(lambda x, n: x * n, "S0", in_attrs=attr(LINE, "S0"))
    assert_every_block_matches(rows(left, 2), 2 * left)


def test_with_only_jax_arrays_the_results_are_jax_arrays():
    x = jax.device_put(np.arange(32.0, dtype="f4").reshape(4, 8), NamedSharding(JAX_GRID, P("a")))
    for name in "no mesh", "local_map":
        found = rs.spmd(lambda x, name=name: MATMULS[name](x, x.T))(x)
        assert isinstance(found, jax.Array)
        np.testing.assert_allclose(found, plain_matmul(x, x.T), atol=1e-3)


def test_a_move_of_a_tensor_that_the_function_makes_is_a_region():
    x, whole = sample((5,), attr(LINE, "S0"))
    moved = rs.spmd(lambda x: rs.DistTensor(x, attr(LINE, "P")).reshard("R").to_jax())
    assert_every_block_matches(moved(x), whole)


def test_each_device_may_get_and_return_keys_of_its_own():
    def noisy(x, keys):
        return x + jax.random.normal(keys[0], x.shape), jax.vmap(jax.random.fold_in, (0, None))(
            keys, 1
        )

    rows = P(("b", "a"))
    mapped = jax.shard_map(noisy, mesh=JAX_GRID, in_specs=rows, out_specs=rows)

    def f(x):
        y, keys = mapped(x, jax.random.split(jax.random.key(0), 8))
        return y, jax.random.key_data(keys)

    x, whole = sample((8, 2), attr(GRID, "S0,S1"))
    for found, expected in zip(rs.spmd(f)(x), jax.jit(f)(whole), strict=True):
        assert_every_block_matches(found, np.asarray(expected), 1e-6)


@jax.custom_vjp
def square(x):
    def kernel(x, result):
        result[...] = x[...] * x[...]

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * x * g,))


def test_a_region_may_hold_a_pallas_kernel():
    cut = P("a", "b")
    mapped = jax.shard_map(square, mesh=JAX_GRID, in_specs=cut, out_specs=cut, check_vma=False)
    local = rs.local_map(square, "S1,S0", in_attrs="S1,S0")
    samples = [sample((6, 4), attr(GRID, "S0,S1"))]
    assert_like_one_device(lambda x: mapped(x) + local(x), lambda x: 2 * x * x, samples)


def test_a_region_prints_on_every_device():
    seen = []

    def f(x):
        jax.debug.callback(lambda n: seen.append(int(n)), lax.axis_index("x"))
        return x

    rs.spmd(rs.local_map(f, "S0"))(sample((4,), attr(LINE, "S0"))[0]).numpy()
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2, 3]


def test_the_rule_of_a_region_lists_its_collectives():
    def ring(x):
        shift = [(n, (n + 1) % 4) for n in range(4)]
        x = lax.scan(lambda x, _: (lax.ppermute(x, "b", shift), None), x, length=3)[0]
        return lax.psum_scatter(lax.all_gather(lax.psum(x, "a"), "b"), "b")

    f = jax.shard_map(ring, mesh=JAX_GRID, in_specs=P(("a", "b")), out_specs=P("b"))
    graph = Reader(is_program=True).graph(jax.make_jaxpr(f)(np.zeros(80, "f4")))
    op = canonical_graph(graph, GRID, rs.Options(), []).ops[-1]
    assert op.params[REGION].inputs[0].shape == (10,)
    assert rule_for(op).calls(op, rule_for(op).only) == [
        OpCollective("ppermute", (1,), 40, 3),
        OpCollective("psum", (0,), 40),
        OpCollective("all_gather", (1,), 120),
        OpCollective("psum_scatter", (1,), 120),
    ]


def test_a_region_is_planned_without_devices_and_its_moves_are_asked_for():
    mesh = mesh_of(16, 1, 4, names=["a", "unit", "b"])
    mapped = rs.local_map(matmul, "S0,R,R", in_attrs=("S0,S0,S1", "R,R,S0"))
    x, w = spec((33, 8), "S1,R,S0", mesh), spec((8, 8), "R,P,S0", mesh)
    moves = rs.spmd(mapped).explain(x, w).moves
    assert moves and all(move.requested for move in moves)


def on_mesh(mesh):
    cut = P(mesh.axis_names[0])
    return jax.shard_map(jnp.abs, mesh=mesh, in_specs=cut, out_specs=cut)


CLOSED = functools.partial(sample, (8,), attr(GRID, "S0,S0"))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: rs.local_map(jnp.abs, "S0,R")(x + 1), r"may differ along \['b'\]"),
        (rs.local_map(jnp.abs, "S0,R", in_attrs=("R,R", "R,R")), "in_attrs does not fit"),
        (rs.local_map(jnp.abs, "S0,R", in_attrs="S2,R"), "out of range"),
        (rs.local_map(jnp.abs, "R,R"), "may differ along"),
        (rs.local_map(lambda x: x * CLOSED()[0].sum(), "S0,S0"), "closes over"),
        (rs.local_map(jnp.abs, "S0", in_attrs=attr(mesh_of(8), "S0")), "the program runs on"),
        (
            jax.shard_map(square, in_specs=P(), out_specs=P(), axis_names={"a"}, check_vma=False),
            "all axes are manual",
        ),
        (on_mesh(Mesh(DEVICES, ("x", "y"))), "the program runs on"),
        (on_mesh(Mesh(DEVICES[::-1], ("a", "b"))), "the program runs on"),
        (
            jax.shard_map(lambda x: x * CLOSED()[0].sum(), in_specs=P("a"), out_specs=P("a")),
            "closes over",
        ),
        (
            jax.shard_map(
                rs.local_map(jnp.abs, "R,R", in_attrs="R,R"), in_specs=P(), out_specs=P()
            ),
            "blocks already",
        ),
    ],
)
def test_what_cannot_run_is_refused(f, message):
    x, _ = CLOSED()
    with pytest.raises(ValueError, match=message):
        rs.spmd(f)(x)
