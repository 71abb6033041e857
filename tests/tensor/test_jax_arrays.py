"""JAX's own arrays, meshes and shardings go in and come out."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import reshard as rs
from tests.cluster import run_workers
from tests.shardings import (
    AUTO,
    EXPLICIT,
    assert_lies_as,
    jax_mesh,
    named,
    random_mesh,
    random_sharding,
)
from tests.support import assert_every_block_matches, attr, counting, mesh_of, random_tensor

P, WHOLE = jax.P, counting(8, 12)
LINE, GRID = mesh_of(4, names=["tp"]), mesh_of(2, 2, names=["dp", "tp"])


def random_move(seed):
    rng = random.Random(seed)
    old, ndim = random_mesh(rng), rng.choice([0, 1, 2, 2, 3])
    new = old if rng.random() < 0.3 else random_mesh(rng)
    whole = counting(*[24] * ndim, dtype=rng.choice([np.float32, np.int8, jnp.bfloat16]))
    limit = rng.choice([None, None, 16 << 10])
    shardings = [random_sharding(rng, mesh, ndim) for mesh in (old, new)]
    return whole, *shardings, rs.Options(max_scratch_bytes=limit)


@pytest.mark.parametrize("seed", range(60))
def test_reshard_equals_device_put(seed):
    whole, source, target, options = random_move(seed)
    array = jax.device_put(whole, source)
    moved, expected = rs.reshard(array, target, options=options), jax.device_put(whole, target)
    assert_lies_as(moved, whole, expected.sharding)
    assert jax.typeof(moved) == jax.typeof(expected) and moved.committed


def move_between_hosts():
    refused = 0
    for seed in range(10):
        whole, source, target, options = random_move(seed)
        array = rs.reshard(whole, source)
        assert_lies_as(array, whole, source)
        assert_lies_as(rs.reshard(array, target, options=options, donate=seed % 2), whole, target)
        refused += source.num_devices != target.num_devices
    assert refused
    everywhere, half = named("tp", ids=range(4)), named(None, "tp", ids=[2, 3], kind=EXPLICIT)
    array, keys = rs.reshard(WHOLE, everywhere), jax.random.split(jax.random.key(0), (4, 2))
    with pytest.raises((ValueError, AssertionError, RuntimeError)):
        jax.device_put(array, half)
    moved = rs.reshard(rs.reshard({"w": array, "keys": keys}, everywhere), half)
    assert_lies_as(moved["w"], WHOLE, half)
    back = jax.random.key_data(rs.reshard(moved["keys"], named(ids=range(4))))
    np.testing.assert_array_equal(back, jax.random.key_data(keys))


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 4])
def test_hosts_make_the_moves_that_device_put_refuses(processes):
    run_workers(move_between_hosts, processes, 4 // processes)


def test_a_tree_takes_what_device_put_takes():
    device, kept = jax.devices()[5], jnp.ones(3)
    tree = {
        "a": WHOLE,
        "b": jnp.ones(4),
        "rate": 0.5,
        "one": jax.device_put(WHOLE, named("tp")),
        "kept": kept,
    }
    targets = {"a": named("tp"), "b": named("tp"), "rate": named(), "one": device, "kept": None}
    moved, expected = rs.reshard(tree, targets), jax.device_put(tree, targets)
    for name, array in expected.items():
        assert_lies_as(moved[name], np.asarray(array), array.sharding)
        assert moved[name].weak_type == array.weak_type
    assert moved["kept"] is kept and moved["one"].devices() == {device}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_spec_or_an_array_serves_as_the_target_of_an_array(kind):
    array, columns = jax.device_put(WHOLE, named("tp", kind=kind)), named(None, "tp", kind=kind)
    like = jax.ShapeDtypeStruct(WHOLE.shape, WHOLE.dtype, sharding=columns)
    for target in (columns.spec, like, jax.device_put(WHOLE, columns)):
        assert_lies_as(rs.reshard([array], [target])[0], WHOLE, columns)
    with jax.set_mesh(columns.mesh):
        assert_lies_as(rs.reshard(WHOLE, columns.spec), WHOLE, columns)
        assert_lies_as(jax.jit(lambda x: rs.reshard(x, columns.spec))(array), WHOLE, columns)
    assert_lies_as(jax.jit(lambda x: rs.reshard(x, columns))(array), WHOLE, columns)
    with jax.set_mesh(columns.mesh):
        gradient = jax.grad(lambda x: (rs.reshard(x, columns) ** 2).sum())(array)
    np.testing.assert_array_equal(gradient, 2 * WHOLE)


def test_tensors_and_arrays_turn_into_each_other():
    tensor, whole = random_tensor((8, 12), attr(GRID, "P,S1(split=3)"))
    target = named("tp", ids=[7, 6], kind=EXPLICIT)
    assert_lies_as(tensor.reshard(target), whole, target)
    assert_lies_as(rs.constrain(tensor, target), whole, target)
    assert_every_block_matches(rs.reshard(tensor.reshard(target), "S1"), whole)
    assert rs.DistTensor(whole, target).to_jax().sharding.mesh == target.mesh
    assert rs.plan((8, 12), "float32", named("tp"), target).target.dist_attr == attr(
        rs.ProcessMesh([7, 6], ["tp"]), "S0"
    )


def test_placements_are_written_in_any_way():
    mesh, expected = jax_mesh([[0, 1], [2, 3]], ("dp", "tp")), attr(GRID, "R,S1")
    for placements in (P(None, "tp"), {"tp": "S1"}, {"tp": rs.Shard(1), "dp": "r"}):
        assert rs.TensorDistAttr(mesh, placements) == expected
        assert rs.Rules(mesh, {"*": placements}).match("w") == expected
        tensor = rs.DistTensor(WHOLE, attr(GRID, "S0,R"))
        assert tensor.reshard(placements).dist_attr == expected
        assert rs.reshard({"w": [tensor]}, placements)["w"][0].dist_attr == expected
        assert rs.spmd(lambda x: {"y": x}, placements)(tensor)["y"].dist_attr == expected
        pinned = rs.spmd(jax.vmap(lambda x, p=placements: rs.constrain(x, p)))
        assert str(pinned(tensor.reshape(2, 4, 12)).dist_attr) == "R,S2"
    assert str(attr(GRID, P(("tp", "dp")))) == "S0(order=1),S0"
    assert str(attr(GRID, "R")) == "R,R" and rs.Partial("product") == rs.Partial("prod")


def test_a_mesh_keeps_the_order_of_its_devices_and_gives_its_axes_by_name():
    mesh = rs.ProcessMesh.from_jax(jax_mesh([[3, 1, 4], [0, 7, 2]], ("dp", "tp")))
    assert mesh == rs.ProcessMesh([[3, 1, 4], [0, 7, 2]], ["dp", "tp"])
    assert mesh["tp"] == mesh[0] and mesh["dp"] == rs.ProcessMesh([3, 0], ["dp"])
    assert mesh["tp", "dp"] == mesh.get_mesh_with_dim("tp")
    with pytest.raises(IndexError, match="'pp'"):
        mesh["pp"]


def test_each_caller_gets_its_own_axis_types_whoever_came_first():
    for kind in (EXPLICIT, AUTO, EXPLICIT):
        mesh = jax_mesh(kind=kind)
        array, rules = jax.device_put(WHOLE, named("tp", kind=kind)), rs.Rules(mesh, {"*": "S1"})
        tensor = rs.DistTensor.from_jax(array)
        assert tensor.to_jax().sharding == array.sharding
        for result in (
            tensor.reshard("S1"),
            tensor.reshard([rs.Shard(0)]),
            tensor * 2,
            rs.reshard(WHOLE, rules),
            rs.reshard(WHOLE, tensor.dist_attr),
            rs.spmd(jnp.tanh)(tensor),
            rs.local_map(jnp.tanh, "S0")(tensor),
            jax.tree.map(jnp.negative, tensor),
        ):
            assert result.process_mesh == LINE and result.to_jax().sharding.mesh == mesh


def test_a_tensor_takes_the_axis_types_of_the_mesh_that_is_set():
    tensor = rs.DistTensor(WHOLE, attr(LINE, "S0"))
    with jax.set_mesh(jax_mesh(kind=EXPLICIT)):
        for total in (lambda t: t.to_jax().sum(), jax.jit(lambda t: t.to_jax().sum())):
            assert float(total(tensor)) == WHOLE.sum()


def test_offloaded_data_stays_offloaded(tmp_path):
    sharding = named("tp", memory_kind="pinned_host")
    tensor = rs.DistTensor.from_jax(array := jax.device_put(WHOLE, sharding))
    rs.save({"t": tensor, "a": array}, tmp_path)
    loaded = rs.load(tmp_path, like={"t": tensor, "a": array})
    doubled = rs.spmd(lambda x: x * 2, rs.like(0))(tensor)
    assert_lies_as(loaded["a"], WHOLE, sharding)
    assert_every_block_matches(doubled, WHOLE * 2)
    elsewhere = attr(mesh_of(3, first=5), "S0")
    for result in (
        tensor.reshard("S1"),
        rs.reshard(array, elsewhere),
        loaded["t"],
        tensor,
        doubled,
    ):
        assert result.numpy().any()
        assert result.storage.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(jax.jit(lambda t: t.reshard("R"))(tensor).numpy(), WHOLE)
    assert len(rs.plan_tree([tensor, loaded["t"]], "R").waves) == 2


def test_an_unreduced_array_is_a_partial_sum(tmp_path):
    unreduced = named(None, None, kind=EXPLICIT, unreduced={"tp"})
    x, total = jax.device_put(WHOLE, named("tp", kind=EXPLICIT)), WHOLE.T @ WHOLE
    with jax.set_mesh(unreduced.mesh):
        terms = jnp.einsum("ij,ik->jk", x, x, out_sharding=unreduced.spec)
    assert str(rs.DistTensor.from_jax(terms).dist_attr) == "P"
    assert_lies_as(rs.reshard(terms, named("tp", ids=[5, 6])), total, named("tp", ids=[5, 6]))
    np.testing.assert_array_equal(rs.spmd(lambda t: t + 1)(terms), total + 1)
    rs.save({"t": terms}, tmp_path)
    for again in (rs.reshard(total, unreduced), rs.load(tmp_path, unreduced)["t"]):
        assert again.sharding == unreduced
        np.testing.assert_array_equal(jax.reshard(again, named(kind=EXPLICIT)), total)


def test_a_reduced_array_is_replicated():
    reduced = named(None, kind=EXPLICIT, reduced={"tp"})
    array = rs.reshard(jax.device_put(WHOLE, named("tp")), reduced)
    assert_lies_as(array, WHOLE, reduced)
    assert_lies_as(rs.reshard(array, named("tp")), WHOLE, named("tp"))
    np.testing.assert_array_equal(
        (rs.DistTensor(WHOLE, attr(LINE, "S0")) + array).numpy(), 2 * WHOLE
    )


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_are_ordinary_leaves(impl, tmp_path):
    keys = {
        "one": jax.random.key(1, impl=impl),
        "many": jax.random.split(jax.random.key(2, impl=impl), 8),
    }
    rules = rs.Rules(GRID, {"*": "R,S0"})
    placed = rs.reshard(keys, rules)
    targets = {"one": named(ids=[6, 7]), "many": named("tp", ids=[6, 7], kind=EXPLICIT)}
    rs.save(placed, tmp_path)
    assert placed["many"].sharding.spec == P("tp") and len(placed["one"].devices()) == 4
    assert rs.plan_tree(placed, targets).received_bytes
    for tree, shardings in (
        (
            rs.spmd(lambda keys: keys, rs.like(0))(placed),
            {k: x.sharding for k, x in placed.items()},
        ),
        (rs.load(tmp_path, targets, like=keys), targets),
        (rs.reshard(placed, targets, donate=True), targets),
    ):
        for name, key in keys.items():
            assert (tree[name].dtype, tree[name].sharding) == (key.dtype, shardings[name])
            np.testing.assert_array_equal(*map(jax.random.key_data, (tree[name], key)))


def test_load_gives_arrays_for_shardings(tmp_path):
    rs.save({"w": WHOLE, "n": np.float32(2)}, tmp_path)
    columns = named(None, "tp", kind=EXPLICIT)
    for targets in ({"w": columns}, rs.Rules(columns.mesh, {"*": columns})):
        assert_lies_as(rs.load(tmp_path, targets)["w"], WHOLE, columns)


def test_tied_tensors_travel_once_and_get_memory_of_their_own():
    tensor, target = rs.DistTensor(WHOLE, attr(LINE, "S0")), attr(mesh_of(2, first=4), "S1")
    plans = [rs.plan_tree([tensor] * n, target) for n in (1, 3)]
    assert plans[0].received_bytes == plans[1].received_bytes
    moved = rs.reshard([tensor] * 3, target, donate=True)
    for result in jax.jit(lambda tree: tree, donate_argnums=0)(moved):
        assert_every_block_matches(result, WHOLE)


def test_a_tensor_has_the_sizes_of_its_value():
    tensor, whole = random_tensor((5, 3), attr(GRID, "P,S0"))
    assert (tensor.size, tensor.nbytes, tensor.item(4, 1)) == (15, 60, whole[4, 1])
    assert type(tensor.sum().item()) is float


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            lambda: named("tp", ids=[0, 1, 2]),
            "Leaf 'w'.*length 8.*3 pieces.*DistTensor may be uneven",
        ),
        (lambda: named(None, None, "tp"), "Leaf 'w'.*shorter PartitionSpec"),
        (lambda: named(P.UNCONSTRAINED), "Leaf 'w'.*constrain every dim"),
        (lambda: NamedSharding(jax_mesh().abstract_mesh, P()), "Leaf 'w'.*real devices"),
        (lambda: {"pp": "S0"}, "Leaf 'w'.*no axis 'pp'"),
    ],
)
def test_a_bad_target_names_its_leaf_and_frees_nothing(target, message):
    tree = {name: jax.device_put(WHOLE, named("tp")) for name in "aw"}
    with pytest.raises(ValueError, match=message):
        rs.reshard(tree, {"a": named(), "w": target()}, donate=True)
    assert not any(x.is_deleted() for x in tree.values())


def test_donation_frees_no_array_that_stays_and_none_that_was_placed():
    array, single = jax.device_put(WHOLE, named("tp")), jnp.ones(4)
    moved = rs.reshard({"a": array, "b": array}, {"a": named(), "b": None}, donate=True)
    for placed in (rs.reshard(single, named()), rs.DistTensor(single, attr(LINE, "R"))):
        rs.reshard(placed, named("tp"), donate=True)
    assert_lies_as(moved["b"], WHOLE, named("tp"))
    assert single.sum() == 4


def test_a_weak_type_stays_weak():
    assert rs.reshard(rs.reshard(0.5, named()), named(ids=[6, 7])).weak_type
    assert rs.reshard(0.5, jax.devices()[3]).devices() == {jax.devices()[3]}
