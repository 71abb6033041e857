"""`spmd` among JAX's own types, on several meshes, and as a decorator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.shardings import EXPLICIT, assert_lies_as, named
from tests.support import assert_every_block_matches, attr, counting, mesh_of, random_tensor

WHOLE, LINE, GRID = counting(8, 12), mesh_of(4, names=["tp"]), mesh_of(2, 2, names=["a", "b"])


def put(layout, mesh=LINE, value=WHOLE):
    return rs.DistTensor(value, attr(mesh, layout))


def squares(tree):
    return sum(jnp.sum(x * x) for x in jax.tree.leaves(tree))


def test_results_lie_like_an_argument_and_are_of_its_kind():
    sharding = named(None, "tp", kind=EXPLICIT)
    state = {"t": put("S1(split=3)"), "array": jax.device_put(WHOLE, sharding), "n": jnp.int32(0)}
    step = rs.spmd(lambda x, s: (jax.tree.map(lambda y: y + x.sum(), s), x), (rs.like(1), None))
    for call in (step, step):
        state, _ = call(put("S0", value=np.ones((4, 1), "i4")), state)
    assert state["t"].dist_attr == attr(LINE, "S1(split=3)")
    assert_every_block_matches(state["t"], WHOLE + 8)
    assert_lies_as(state["array"], WHOLE + 8, sharding)
    assert isinstance(state["n"], jax.Array) and state["n"] == 8


def test_like_finds_a_part_of_the_argument_by_its_paths():
    params = {"a": put("S0"), "b": put("S1")}
    part = rs.spmd(lambda p: {"grads": {"b": p["a"]}, "loss": p["a"].sum()}, rs.like(0))(params)
    assert part["grads"]["b"].dist_attr == params["b"].dist_attr and part["loss"] == WHOLE.sum()
    with pytest.raises(ValueError, match=r"Result \['c'\].*like\(0\)"):
        rs.spmd(lambda p: {"c": p["a"]}, rs.like(0))(params)
    with pytest.raises(ValueError, match=r"like\(1\) names \[1\], but got 1"):
        rs.spmd(lambda p: p, rs.like(1))(params)


def test_arrays_in_give_arrays_out():
    rows, columns = named("tp", kind=EXPLICIT), named(None, "tp", kind=EXPLICIT)
    for target in (columns, columns.spec):
        y, total = rs.spmd(lambda x: (x * 2, x.sum()), (target, None))(jax.device_put(WHOLE, rows))
        assert_lies_as(y, WHOLE * 2, columns)
        assert isinstance(total, jax.Array) and total.sharding.mesh == rows.mesh
    assert_lies_as(rs.spmd(lambda: jnp.asarray(WHOLE), columns)(), WHOLE, columns)
    assert_lies_as(rs.local_map(lambda x: x, rows)(put("S0")), WHOLE, rows)
    with pytest.raises(ValueError, match=r"Leaf 'y'.*may be uneven"):
        rs.spmd(lambda x: {"y": x[:5]}, rows)(put("S0"))


@pytest.mark.parametrize(
    ("on_line", "on_grid"),
    [("S0", "S0,S0"), ("S1(split=3)", "S1(split=3),S1(split=3)"), ("R", "S0,S1")],
)
def test_meshes_that_hold_the_same_data_meet_without_a_move(on_line, on_grid):
    tree, norm = [put(on_line), put(on_grid, GRID)], rs.spmd(squares)
    assert float(norm(tree)) == 2 * (WHOLE**2).sum()
    assert not [move for move in norm.explain(tree).moves if move.needed_by == "argument"]
    np.testing.assert_array_equal((tree[0] + tree[1]).numpy(), 2 * WHOLE)
    assert jax.jit(norm)(tree) == 2 * (WHOLE**2).sum()


@pytest.mark.parametrize("layout", ["S0", "P", "R"])
def test_other_meshes_meet_by_moves_that_explain_shows(layout):
    small, value = random_tensor((5, 3), attr(mesh_of(3, first=5), layout))
    tree = {
        "small": small,
        "array": jax.device_put(WHOLE[:2], named("tp", ids=[6, 4])),
        "large": put("S0"),
    }
    values = {"small": value, "array": WHOLE[:2], "large": WHOLE}
    scale = rs.spmd(lambda tree: jax.tree.map(lambda x: x * squares(tree), tree), rs.like(0))
    needs = [move.needed_by for move in scale.explain(tree).moves]
    assert needs.count("argument") == 2 and needs.count("result") >= 2
    scaled, gradient = scale(tree), jax.grad(rs.spmd(squares))(tree)
    assert scaled["small"].dist_attr == small.dist_attr == gradient["small"].dist_attr
    assert scaled["array"].sharding == tree["array"].sharding
    for name, x in values.items():
        np.testing.assert_allclose(np.asarray(scaled[name]), x * squares(values), rtol=1e-6)
        np.testing.assert_array_equal(np.asarray(gradient[name]), 2 * x)
    with pytest.raises(ValueError, match="argument"):
        rs.spmd(squares, strict=True)(tree)


def test_bare_placements_lie_on_the_mesh_of_the_first_tensor():
    small, large = put("S0", mesh_of(2, first=6), WHOLE[0]), put("S0,S1", GRID)
    result = rs.spmd(lambda a, b: a + b, "S1")(small, large)
    assert result.dist_attr == attr(small.process_mesh, "S1")
    assert_every_block_matches(result, WHOLE + WHOLE[0])
    with pytest.warns(UserWarning, match="constrain asks for S0 on the mesh"):
        rs.spmd(lambda a, b: rs.constrain(a, "S0") + b)(small, large)


def test_spmd_decorates_and_takes_static_arguments():
    traced = []

    @rs.spmd(out_attrs="S1", static_argnums=1)
    def tiled(x, times=1):
        traced.append(times)
        return jnp.tile(x, times)

    for result in (
        tiled(put("S0"), (2, 1)),
        tiled(put("S0"), times=(2, 1)),
        tiled(put("S0"), (2, 1)),
    ):
        assert_every_block_matches(result, np.tile(WHOLE, (2, 1)))
    assert traced == [(2, 1)] * 2 and tiled.__name__ == "tiled"
    with pytest.raises(TypeError, match="list is neither an array nor hashable"):
        tiled(put("S0"), [2, 1])


def test_like_is_not_misled_by_the_place_or_the_names_of_its_results():
    for tree in ([put("S0"), [put("S1"), put("R")]], {"key": put("S0"), "value": put("S1")}):
        _, result = rs.spmd(lambda p: (0.0, p), (None, rs.like(0)))(tree)
        assert jax.tree.structure(result) == jax.tree.structure(tree)


def test_a_bare_spec_follows_the_mesh_that_is_set():
    double = rs.spmd(lambda x: 2 * x, jax.P("tp"))
    for sharding in (named("tp"), named("tp", ids=range(4, 8))):
        with jax.set_mesh(sharding.mesh):
            assert_lies_as(double(WHOLE), 2 * WHOLE, sharding)


def test_explicit_arrays_are_partitioned_under_jit_too():
    rows = named("tp", kind=EXPLICIT)
    with jax.set_mesh(rows.mesh):
        matmul = jax.jit(lambda x: rs.spmd(lambda x: x.T @ x)(x) + 1)(jax.device_put(WHOLE, rows))
    np.testing.assert_array_equal(matmul, WHOLE.T @ WHOLE + 1)
