import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import reshard as rs
from tests.support import assert_every_block_matches, attr, counting, holdings, mesh_of

MESH = mesh_of(2, 3, names=["dp", "tp"])
WHOLE = counting(5, 6)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist, np.asfortranarray])
@pytest.mark.parametrize("text", ["S0,S-1", "P(prod),S1(split=2)", "R,R"])
def test_each_device_gets_just_its_block(convert, text):
    tensor = rs.DistTensor(convert(WHOLE), attr(MESH, text))
    assert_every_block_matches(tensor, WHOLE)
    np.testing.assert_array_equal(np.asarray(tensor), WHOLE, strict=True)


def test_a_local_block_has_no_padding_and_lies_on_its_device():
    tensor = rs.DistTensor(WHOLE, attr(MESH, "S0,S0"))
    for process, index, _, _ in holdings(WHOLE.shape, tensor.dist_attr):
        block = tensor.local(process)
        assert block.devices() == {jax.devices()[process]}
        np.testing.assert_array_equal(block, WHOLE[np.ix_(*index)])
    with pytest.raises(ValueError, match="Process 7 is not in the mesh"):
        tensor.local(7)


def test_a_tensor_does_not_follow_the_array_that_it_came_from():
    value = counting(64, 64)
    tensor = rs.DistTensor(value, attr(MESH, "R,R"))
    value[:] = 0
    assert_every_block_matches(tensor, counting(64, 64))


def test_blocks_give_the_shape_and_the_value():
    tensor = rs.DistTensor(WHOLE, attr(MESH, "S1,S0"))
    blocks = {process: tensor.local(process) for process in MESH.process_ids}
    assert_every_block_matches(rs.DistTensor.from_local(blocks, tensor.dist_attr), WHOLE)


ONES = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("blocks", "text", "message"),
    [
        ({0: ONES}, "S0", r"lacks the blocks of processes \[1\]"),
        ({0: ONES, 1: ONES, 2: ONES}, "S0", "Process 2 is not in the mesh"),
        ({0: ONES[:1], 1: ONES}, "S0", r"process 0 is float32 of shape \(1,\)"),
        ({0: ONES, 1: ONES.astype(np.int32)}, "S0", "process 1 is int32"),
        ({0: ONES, 1: 2 * ONES}, "R", "0 and 1 are replicas"),
        ({0: np.ones(2), 1: np.ones(2)}, "S0", "jax_enable_x64"),
    ],
)
def test_bad_blocks_are_refused(blocks, text, message):
    with pytest.raises(ValueError, match=message):
        rs.DistTensor.from_local(blocks, attr(mesh_of(2), text))


def test_64_bits_narrow_only_where_nothing_overflows():
    layout = attr(mesh_of(2), "S0")
    assert rs.DistTensor(np.array([1, 2]), layout).dtype == np.int32
    for value in ([2**40 + 1, 0], [1e300, 0]):
        with pytest.raises(ValueError, match="would overflow"):
            rs.DistTensor(np.array(value), layout)
    with jax.enable_x64():
        moved = rs.DistTensor(np.array([2**40 + 1, 0]), layout).reshard("R")
        assert moved.reshard("S0").numpy().tolist() == [2**40 + 1, 0]
    with pytest.raises(ValueError, match="narrow int64"):
        moved.reshard("S0")


def test_jax_arrays_come_and_go_without_a_copy():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("a", "b"))
    array = jax.device_put(counting(8, 2), NamedSharding(mesh, jax.P(("b", "a"))))
    tensor = rs.DistTensor.from_jax(array)
    assert (str(tensor.dist_attr), tensor.process_mesh.process_ids[0]) == ("S0(order=1),S0", 7)
    assert_every_block_matches(tensor, counting(8, 2))
    first = (x.addressable_data(0).unsafe_buffer_pointer() for x in (array, tensor.to_jax()))
    assert next(first) == next(first)


@pytest.mark.parametrize("text", ["S0,R", "P,R", "R,S1(split=2)"])
def test_to_jax_refuses_what_jax_cannot_express(text):
    with pytest.raises(ValueError, match="Reshard to an even layout"):
        rs.DistTensor(WHOLE, attr(MESH, text)).to_jax()


def test_a_tensor_is_built_and_moved_under_jit():
    moved = jax.jit(lambda x: rs.DistTensor(x, attr(MESH, "P,S0")).reshard("S1,S1"))(WHOLE)
    assert_every_block_matches(moved, WHOLE)
    assert_every_block_matches(jax.jit(lambda: moved.reshard("S0,R"))(), WHOLE)


def test_a_value_can_be_read_in_the_middle_of_a_trace():
    tensor = rs.DistTensor(counting(512, 1024), attr(mesh_of(2, 4), "R,P(max)"))
    assert tensor.numpy()[-1, -1] == jax.jit(lambda: tensor.numpy()[-1, -1])() == 512 * 1024


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_that_is_set_for_jax_gets_in_no_way(kind):
    whole, everywhere = counting(5, 8), mesh_of(2, 4)
    with jax.set_mesh(jax.make_mesh((4, 2), ("a", "b"), (kind, kind))):
        tensor = rs.DistTensor(jnp.asarray(whole), attr(everywhere, "S0,S1"))
        blocks = {process: tensor.local(process) for process in range(8)}
        results = [
            rs.DistTensor.from_local(blocks, tensor.dist_attr).reshard("S1,P"),
            tensor.reshard(attr(MESH, "S1,S0")),
            jax.jit(lambda t: t.reshard("S1,R"))(tensor),
            (tensor + tensor) / 2,
        ]
        values = [result.numpy() for result in results]
        assert jax.sharding.get_abstract_mesh().axis_names == ("a", "b")
    np.testing.assert_array_equal(values, [whole] * 4)


def test_a_leaf_that_jax_moved_is_put_back():
    for whole in WHOLE, counting(12, 12):
        tensor = rs.DistTensor(whole, attr(MESH, "S0,S1"))
        strayed = jax.tree.map(lambda x: jax.device_put(x.copy(), jax.devices()[7]), tensor)
        assert_every_block_matches(strayed.reshard("S1,R"), whole)
        with pytest.raises(ValueError, match="keeps a tensor's shape and layout"):
            jax.tree.map(jnp.sum, tensor).numpy()


@pytest.mark.parametrize("target", [attr(MESH, "S1,R"), attr(mesh_of(2, first=6), "S0")])
def test_donation_frees_the_source(target):
    tensor = rs.DistTensor(WHOLE, attr(MESH, "S0,S1"))
    tensor.reshard(target)
    assert_every_block_matches(tensor.reshard(target, donate=True), WHOLE)
    assert jax.tree.leaves(tensor)[0].is_deleted()
    with pytest.raises(RuntimeError, match="donated"):
        tensor.reshard(target)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("S0", "1 placement "),
        ("S2,R", "out of range"),
        ("P(any),R", "cannot be Partial"),
        (attr(mesh_of(9), "R"), r"simulate_devices\(9\)"),
    ],
)
def test_a_refused_move_leaves_the_source_usable(target, message):
    tensor = rs.DistTensor(WHOLE, attr(MESH, "S0,P"))
    with pytest.raises(ValueError, match=message):
        tensor.reshard(target, donate=True)
    assert_every_block_matches(tensor, WHOLE)


def test_a_changed_list_of_placements_is_read_again():
    tensor, placements = rs.DistTensor(WHOLE, attr(MESH, "R,R")), [rs.Shard(0), rs.Shard(1)]
    tensor.reshard(placements)
    placements.reverse()
    assert str(tensor.reshard(placements).dist_attr) == "S1,S0"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_tensor_can_be_copied(clone):
    tensor = clone(rs.DistTensor(WHOLE, attr(MESH, "S0,P")))
    assert_every_block_matches(tensor.reshard("R,S1"), WHOLE)


@pytest.mark.parametrize("threads", [1, 4])
def test_5000_moves_in_a_loop_do_not_hang(threads):
    def loop(_):
        tensor = rs.DistTensor(counting(8, 8), attr(mesh_of(2, 4), "S0,S1"))
        for _ in range(2500 // threads):
            tensor = tensor.reshard("S1,S0").reshard("S0,S1")
        return tensor

    with ThreadPoolExecutor(threads) as pool:
        for tensor in pool.map(loop, range(threads)):
            assert_every_block_matches(tensor, counting(8, 8))
