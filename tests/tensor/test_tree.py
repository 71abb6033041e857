import io
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reshard as rs
from reshard.utils import progress
from tests.support import (
    FEWEST_BYTES,
    assert_every_block_matches,
    attr,
    collectives_in,
    counting,
    mesh_of,
    random_tensor,
)

MESH = mesh_of(2, 4)
EVERYWHERE = attr(MESH, "R,R")


def tensors(count, text, shape=(8, 8), dtype=np.float32):
    return [rs.DistTensor(np.ones(shape, dtype), attr(MESH, text)) for _ in range(count)]


def collectives(tree, target=EVERYWHERE, **options):
    return collectives_in(lambda t: rs.reshard(t, target, options=rs.Options(**options)), tree)


@pytest.mark.parametrize(("text", "name"), [("P,P", "all_reduce"), ("S0,S1", "all_gather")])
def test_200_small_tensors_share_one_collective(text, name):
    assert collectives(tensors(200, text, (32, 32))) == [name]


@pytest.mark.parametrize(
    ("source", "target", "options", "want"),
    [
        ("S0,S1", "R,R", None, ["all_gather"]),
        ("P(avg),P(avg)", "R,R", None, ["all_reduce"]),
        ("P,P", "S0,S1", None, ["reduce_scatter"]),
        ("R,S0", "R,S1", None, ["all_to_all"]),
        ("S0,S0", "S0(order=1),S0", FEWEST_BYTES, ["collective_permute"]),
    ],
)
def test_tensors_of_many_shapes_share_each_kind_of_collective(source, target, options, want):
    made = [random_tensor((8 * n, 3 * n), attr(MESH, source), seed=n) for n in (1, 2, 3)]
    tree, layout = [tensor for tensor, _ in made], attr(MESH, target)
    assert collectives_in(lambda t: rs.reshard(t, layout, options=options), tree) == want
    for moved, (_, whole) in zip(rs.reshard(tree, layout, options=options), made, strict=True):
        assert_every_block_matches(moved, whole)
    (bucket,) = rs.plan_tree(tree, layout, options=options).buckets
    assert bucket.tensors == ("0", "1", "2")


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({"combine_count": 6}, 1),
        ({"combine_count": 5}, 2),
        ({"combine_count": 1}, 6),
        ({"combine_count": 0}, 6),
        ({"combine_bytes": 6 * 256}, 1),
        ({"combine_bytes": 6 * 256 - 1}, 2),
        ({"combine_bytes": 255}, 6),
        ({"combine_bytes": 0}, 6),
    ],
)
def test_the_limits_hold_at_their_edges(limits, count):
    tree, options = tensors(6, "P,P"), rs.Options(**limits)
    assert len(rs.plan_tree(tree, EVERYWHERE, options=options).buckets) == count
    jaxpr = jax.make_jaxpr(lambda t: rs.reshard(t, EVERYWHERE, options=options))(tree)
    assert calls_of("psum", jaxpr.jaxpr) == count


def calls_of(name, jaxpr):
    """Count calls, where StableHLO would list a shared function only once."""
    inner = [sub for eqn in jaxpr.eqns for sub in jax.extend.core.jaxprs_in_params(eqn.params)]
    own = sum(eqn.primitive.name == name for eqn in jaxpr.eqns)
    return own + sum(calls_of(name, sub) for sub in inner)


def test_a_tensor_over_the_byte_limit_goes_alone():
    tree = [*tensors(1, "P,P"), *tensors(1, "P,P", (64, 64)), *tensors(1, "P,P")]
    plan = rs.plan_tree(tree, EVERYWHERE, options=rs.Options(combine_bytes=1024))
    assert sorted(bucket.tensors for bucket in plan.buckets) == [("0", "2"), ("1",)]
    assert "3 tensors, 2 buckets" in str(plan)


def test_dtypes_reduce_types_and_groups_stay_apart():
    kinds = [("P,R", "float32"), ("P,R", "int32"), ("P(max),R", "int32"), ("R,P", "float32")]
    tree = [tensors(3, text, dtype=dtype) for text, dtype in kinds]
    assert collectives(tree) == ["all_reduce"] * 4


def test_equal_layers_share_their_program(caplog):
    tree, options = tensors(6, "S0,S1", (24, 24)), rs.Options(combine_count=2)
    with jax.log_compiles():
        rs.reshard(tree, EVERYWHERE, options=options)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


def test_arrays_are_placed_and_the_rest_passes_through():
    whole = counting(4, 6)
    state = optax.adam(0.1).init({"w": jnp.asarray(whole)})
    tree = {"state": state, "w": whole, "name": "run", "step": 3, "none": None}
    moved = rs.reshard(tree, rs.Rules(MESH, {"*.count": "R,R", "*w": "S0,S1"}))
    assert (moved["name"], moved["step"], moved["none"]) == ("run", 3, None)
    assert_every_block_matches(moved["w"], whole)
    assert str(moved["state"][0].mu["w"].dist_attr) == "S0,S1"
    assert moved["state"][0].count.numpy() == 0


def test_targets_can_be_a_tree_or_its_prefix():
    tree = {"a": tensors(2, "S0,R"), "b": tensors(1, "P,R")[0]}
    moved = rs.reshard(tree, {"a": attr(mesh_of(3), "S1"), "b": [rs.Shard(0), rs.Shard(0)]})
    assert [str(tensor.dist_attr) for tensor in (*moved["a"], moved["b"])] == ["S1", "S1", "S0,S0"]
    with pytest.raises(ValueError, match="do not match the tree"):
        rs.reshard(tree, {"a": EVERYWHERE})


def test_rules_speak_up_about_leaves_and_patterns():
    tree = {"h": [{"weight": np.ones((4, 4)), "bias": np.ones(4)}]}
    with pytest.raises(ValueError, match=r"No rule matches 'h\.0\.bias'"):
        rs.reshard(tree, rs.Rules(MESH, {"*.weight": "R,S1"}))
    with pytest.raises(ValueError, match=r"Rule '\*' does not fit 'h\.0\.bias'"):
        rs.reshard(tree, rs.Rules(MESH, {"*": "R,S1"}))
    with pytest.warns(UserWarning, match=r"match no tensor: '\*\.wieght'"):
        rs.reshard(tree, rs.Rules(MESH, {"*.wieght": "R,S1", "*": "R,R"}))


def test_tied_weights_are_donated_after_their_last_move():
    tensor, whole = random_tensor((8, 8), attr(MESH, "S0,S1"))
    targets = [attr(MESH, "S1,S0"), attr(mesh_of(2), "S0")]
    for moved in rs.reshard([tensor, tensor], targets, donate=True):
        assert_every_block_matches(moved, whole)
    assert jax.tree.leaves(tensor)[0].is_deleted()


def sharded(value, *axes):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), MESH.dim_names)
    return jax.device_put(value, jax.NamedSharding(mesh, jax.P(*axes)))


@pytest.mark.parametrize("second", ["S0,R", "R,R"])
def test_two_tensors_around_one_array_are_tied(second):
    array = sharded(counting(8, 8), "d0")
    tree = [rs.DistTensor.from_jax(array) for _ in range(2)]
    for moved in rs.reshard(tree, ["S1,R", second], donate=True):
        assert_every_block_matches(moved, counting(8, 8))


def test_a_sharded_jax_array_is_planned_and_moved_like_a_tensor():
    array, target = sharded(counting(8, 8), "d0", "d1"), attr(MESH, "S1,R")
    want = rs.plan((8, 8), "float32", attr(MESH, "S0,S1"), target).received_bytes
    for leaf in (array, jax.ShapeDtypeStruct((8, 8), "float32", sharding=array.sharding)):
        assert rs.plan_tree([leaf], target).received_bytes == want
    with pytest.raises(ValueError, match="least that would do"):
        rs.reshard([array], target, options=rs.Options(max_scratch_bytes=0))
    assert_every_block_matches(rs.reshard([array], target, donate=True)[0], counting(8, 8))
    assert array.is_deleted()


@pytest.mark.parametrize("call", [rs.reshard, rs.plan_tree])
def test_a_layout_that_keys_cannot_have_is_refused_by_name(call):
    with pytest.raises(ValueError, match=r"Leaf 'rng'.*Random keys cannot lie as P"):
        call({"rng": jax.random.key(0)}, attr(mesh_of(2), "P"))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_move_shows_progress_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    tree = [rs.DistTensor(np.zeros((3000, 3000), np.float32), attr(mesh_of(2), "S0"))]
    rs.reshard(tree, attr(mesh_of(2), "R"))
    assert ("reshard" in stream.getvalue()) == is_terminal == bool(stream.getvalue())


@pytest.mark.parametrize(("count", "sizes"), [(100, [100]), (120, [40] * 3), (101, [50, 50, 1])])
def test_many_equal_tensors_on_simulated_devices_share_one_small_program(count, sizes):
    wholes = [counting(8, 2) + n for n in range(count)]
    tree = rs.reshard(wholes, attr(mesh_of(4), "S0"))
    assert [*map(len, rs.plan_tree(tree, "R").waves)] == sizes
    on_gpus = rs.Options(machine=rs.Machine.named("h100"))
    assert len(rs.plan_tree(tree, "R", options=on_gpus).waves) == 1
    np.testing.assert_array_equal([tensor.numpy() for tensor in rs.reshard(tree, "R")], wholes)
