import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import reshard as rs
from tests.rules.cases import LINE, MESH, sample, weighted_sum
from tests.support import assert_every_block_matches, attr, counting, layouts, mesh_of

PAIR = mesh_of(2)


def test_faults_reported_against_the_peers():
    cut = attr(PAIR, "S0")
    halves = rs.DistTensor.from_local({0: [0.5], 1: [0.5]}, attr(PAIR, "P"))
    tensors = [np.arange(10), np.arange(12.0).reshape(3, 4), [3.0], [10, 5, 3, 8]]

    def f(numbers, grid, single, scores, halves):
        return (
            numbers.sum() + 10,
            grid.mean(),
            single.mean(),
            scores.argmax(),
            halves.astype(int)[0],
        )

    results = rs.spmd(f)(*(rs.DistTensor(x, cut) for x in tensors), halves)
    assert [float(result) for result in results] == [55, 5.5, 3, 0, 1]


def test_out_attrs_may_be_one_layout_a_tree_or_rules():
    tensor, whole = sample((5, 4), attr(MESH, "S0,P"))

    def f(x):
        return {"same": x, "rows": [x.sum(1), x.max(1)]}

    for out_attrs, expected in [
        ([rs.Replicated(), rs.Shard(0)], ["R,S0"] * 3),
        ({"same": None, "rows": attr(MESH, "P(max),R")}, ["P(max),R", "P(max),R", "S0,P"]),
        (rs.Rules(MESH, {"rows.1": "R,R", "*": "S0,S0"}), ["S0,S0", "R,R", "S0,S0"]),
    ]:
        result = rs.spmd(f, out_attrs)(tensor)
        leaves = [*result["rows"], result["same"]]
        assert [str(leaf.dist_attr) for leaf in leaves] == expected
        for leaf, value in zip(leaves, [whole.sum(1), whole.max(1), whole], strict=True):
            assert_every_block_matches(leaf, value)


def test_results_have_zeros_in_their_padding():
    storage = rs.spmd(lambda x: x * 0 + 1)(sample((5,), attr(LINE, "S0"))[0]).storage
    assert storage.tolist() == [1] * 5 + [0] * 3


def test_plain_arguments_count_as_replicated_wherever_they_lie():
    tensor, whole = sample((5, 4), attr(MESH, "S0,S1"), "bfloat16")
    elsewhere, key = jax.device_put(jnp.ones(4, "bfloat16"), jax.devices()[7]), jax.random.key(1)

    def f(x, row, key, *, scale, how):
        first, second = jax.random.split(key)
        return getattr(jnp, how)(x, row) * scale + jax.random.bernoulli(first, 0.5, (5, 4)), second

    result, new_key = rs.spmd(f)(tensor, elsewhere, key, scale=0.5, how="minimum")
    expected = f(whole, np.asarray(elsewhere), key, scale=0.5, how="minimum")
    assert_every_block_matches(result, np.asarray(expected[0]))
    assert jax.random.key_data(new_key).tolist() == jax.random.key_data(expected[1]).tolist()


def test_out_attrs_alone_can_name_the_mesh_and_without_one_it_is_jit():
    made = rs.spmd(lambda: jnp.arange(10.0), attr(LINE, "S0"))()
    assert_every_block_matches(made, np.arange(10, dtype=np.float32))
    assert rs.spmd(lambda x: rs.constrain(x, "S0") + 1)(np.ones(2)).tolist() == [2, 2]
    with pytest.raises(ValueError, match="nothing names a mesh"):
        rs.spmd(jnp.abs, "S0")(np.ones(2))


def test_a_function_is_traced_once_and_survives_a_long_loop_in_threads():
    traces = []
    step = rs.spmd(lambda x, n: traces.append(1) or x + jnp.sign(x.sum()) * n, "S0")
    start = step(rs.DistTensor(np.ones(5), attr(LINE, "S0")), 0.0)

    def loop(_):
        x = start
        for n in range(150):
            x = step(x, float(n))
        return x.numpy().tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(loop, range(3))) == [[1 + sum(range(150))] * 5] * 3
    assert len(traces) == 1


def test_donated_arguments_are_freed():
    old, kept = (rs.DistTensor(counting(5), attr(LINE, "S0")) for _ in range(2))
    new = rs.spmd(lambda _, a, b: a + b["x"], donate_argnums=2)("text", kept, {"x": old})
    np.testing.assert_array_equal(new, 2 * kept.numpy())
    with pytest.raises(RuntimeError, match="donated"):
        old.numpy()


@pytest.mark.parametrize("donated", [(0,), (1,), (0, 1)])
def test_a_donated_tensor_may_be_passed_twice_as_tied_weights_are(donated):
    tensor = rs.DistTensor(whole := counting(5), attr(LINE, "S0"))
    first, second = rs.spmd(lambda a, b: (a + b, a * b), donate_argnums=donated)(tensor, tensor)
    assert_every_block_matches(first, whole + whole)
    assert_every_block_matches(second, whole * whole)
    assert jax.tree.leaves(tensor)[0].is_deleted() == (len(donated) == 2)


def test_two_tensors_around_one_array_may_be_donated():
    line = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
    array = jax.device_put(whole := counting(4, 2), jax.NamedSharding(line, jax.P("x")))
    tied = [rs.DistTensor.from_jax(array) for _ in range(2)]
    first, second = rs.spmd(lambda a, b: (a + b, a * b), donate_argnums=(0, 1))(*tied)
    assert_every_block_matches(first, whole + whole)
    assert_every_block_matches(second, whole * whole)


def test_a_donated_tensor_that_the_function_closes_over_survives():
    tensor = rs.DistTensor(whole := counting(5), attr(LINE, "S0"))
    step = rs.spmd(lambda x: x + tensor, donate_argnums=0)
    assert_every_block_matches(step(step(tensor)), 3 * whole)


def test_a_donated_plain_array_may_be_passed_twice():
    tensor, plain = rs.DistTensor(counting(5), attr(LINE, "S0")), jnp.ones(5)
    step = rs.spmd(lambda x, a, b: (x.sum(), a + b), donate_argnums=1)
    assert_every_block_matches(step(tensor, plain, plain)[1], np.full(5, 2, np.float32))
    assert plain.tolist() == [1] * 5


def test_functions_nest_and_may_close_over_tensors_and_arrays():
    (x, whole), (w, weight) = sample((5, 4), attr(LINE, "S0")), sample((4, 3), attr(LINE, "S1"))
    bias, inner = jnp.arange(3.0), rs.spmd(jnp.abs, "S1")
    result = rs.spmd(lambda x: inner(x @ w + bias) + w.sum(0))(x)
    assert_every_block_matches(result, np.abs(whole @ weight + np.asarray(bias)) + weight.sum(0))
    assert str(result.dist_attr) == "S1"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("cached", [jax.jit, jax.checkpoint])
def test_a_function_that_jax_caches_runs_both_inside_and_outside(cached, order):
    (w, weight), x = sample((5,), attr(LINE, "S0")), counting(5)
    scaled = cached(lambda x: w * x)
    for function in [scaled, rs.spmd(scaled)][::order]:
        assert_every_block_matches(function(x), weight * x)


def test_it_runs_under_jit_and_vmap():
    tensor, whole = sample((5, 4), attr(LINE, "S0"))
    f = rs.spmd(lambda x, scale: jax.vmap(lambda row: rs.constrain(row, "S0"))(x * scale))
    result = jax.jit(f)(tensor, 2.0)
    assert_every_block_matches(result, 2 * whole)
    assert str(result.dist_attr) == "S1"
    totals = jax.vmap(lambda scale: rs.spmd(lambda x, s: x.sum() * s)(tensor, scale))(
        jnp.arange(3.0)
    )
    np.testing.assert_array_equal(totals, whole.sum() * np.arange(3))


def test_constrain_outside_spmd_reshards_a_tensor():
    tensor, whole = sample((5, 4), attr(LINE, "S0"))
    assert str(rs.constrain({"x": tensor}, "S1")["x"].dist_attr) == "S1"
    np.testing.assert_array_equal(rs.constrain(whole, "S1"), whole)


def test_a_print_happens_once_with_the_whole_value():
    seen = []
    tensor, whole = sample((5,), attr(LINE, "S0"))
    rs.spmd(lambda x: jax.debug.callback(lambda y: seen.append(y.tolist()), x))(tensor)
    jax.effects_barrier()
    assert seen == [whole.tolist()]


def loss(x, y):
    """Uses `x` twice, takes a maximum with ties, and has log(0) where the padding is zero."""
    return weighted_sum(jnp.log(x * x + 1) * y) + (x % 2).max() + jnp.log(jnp.abs(x) + y * y).sum()


def test_the_gradient_of_spmd_is_spmd_of_the_gradient():
    every = [*layouts(LINE, 2, ["P", "P(avg)", "P(max)"]), attr(LINE, "S1(split=2)")]
    tensors, wholes = zip(*(sample((5, 4), layout) for layout in every), strict=True)
    plain = counting(5, 4) / 10

    def total(xs, y):
        return sum(loss(x, y) for x in xs)

    expected = jax.jit(jax.grad(total, (0, 1)))(wholes, plain)
    for gradient in jax.grad(rs.spmd(total), (0, 1)), rs.spmd(jax.grad(total, (0, 1))):
        of_tensors, of_plain = gradient(tensors, plain)
        np.testing.assert_allclose(of_plain, expected[1], rtol=1e-4)
        for tensor, whole in zip(of_tensors, expected[0], strict=True):
            assert_every_block_matches(tensor, np.asarray(whole), rtol=1e-4)


@pytest.mark.parametrize("text", ["P", "P(avg)", "P(min)"])
def test_gradients_add_up_through_a_partial_that_is_used_twice(text):
    tensor, whole = sample((5, 4), attr(LINE, "S0"))
    first, second = rs.spmd(lambda x: x.T @ x / 1e4, text), rs.spmd(lambda x: weighted_sum(x * x))

    def f(x):
        middle = first(x)
        return second(middle) + middle.reshard("R").to_jax().sum()

    expected = jax.grad(lambda x: weighted_sum((x.T @ x / 1e4) ** 2) + (x.T @ x / 1e4).sum())(whole)
    assert_every_block_matches(jax.jit(jax.grad(f))(tensor), np.asarray(expected), rtol=1e-4)


def test_gradients_reach_closed_over_values_and_go_to_second_order():
    tensor, whole = sample((5,), attr(LINE, "P"))

    def f(scale):
        return rs.spmd(lambda x: ((x * scale) ** 3).sum())(tensor)

    assert jax.grad(f)(2.0) == 12 * (whole**3).sum()
    assert jax.grad(jax.grad(f))(3.0) == 18 * (whole**3).sum()


def test_a_gradient_through_prod_is_refused_unless_none_is_wanted():
    tensor, whole = sample((5,), attr(LINE, "P(prod)"))
    f = rs.spmd(lambda x, scale: (x * scale).sum())
    assert jax.grad(f, 1)(tensor, 1.0) == whole.sum()
    with pytest.raises(ValueError, match="prod"):
        jax.grad(f)(tensor, 1.0)


@pytest.mark.parametrize("other", [mesh_of(4, first=4), rs.ProcessMesh([3, 2, 1, 0], ["x"])])
def test_operands_on_different_meshes_meet_except_in_per_device_code(other):
    x, y = (rs.DistTensor(counting(4), attr(mesh, "S0")) for mesh in (LINE, other))
    for call in (
        lambda: rs.spmd(jnp.add)(x, y),
        lambda: rs.spmd(lambda a: a + y)(x),
        lambda: rs.spmd(lambda a: 2 * a, y.dist_attr)(x),
        lambda: x + y,
    ):
        assert_every_block_matches(call(), 2 * counting(4))
    with pytest.raises(ValueError, match=r"one mesh.*reshard"):
        rs.local_map(jnp.add, "S0")(x, y)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: rs.constrain(x, "S0,R"), r"test_spmd.py.*2 placements"),
        (lambda x: rs.constrain(x, "S3"), "out of range"),
        (lambda x: io_callback(np.sin, x, x), "side effect"),
    ],
)
def test_what_cannot_be_partitioned_is_refused(f, message):
    with pytest.raises(ValueError, match=message):
        rs.spmd(f)(rs.DistTensor(counting(4), attr(LINE, "S0")))


def test_a_matmul_over_a_cut_dim_can_be_differentiated_from_outside():
    tensor = rs.DistTensor(whole := counting(3, 2), attr(MESH, "S0,S1"))
    rows = rs.spmd(lambda x: x.prod(0))
    assert_every_block_matches(jax.grad(lambda x: rows(x).sum())(tensor), whole.prod(0) / whole)
    asked = rs.spmd(lambda x: x.prod(0), "P(prod),S0")
    assert jax.jit(asked)(tensor).dist_attr == attr(MESH, "P(prod),S0")
    assert not rows(tensor).dist_attr.is_partial()
