import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard import functions as f
from tests.support import (
    assert_every_block_matches,
    attr,
    collectives_in,
    mesh_of,
    random_tensor,
    with_nan_padding,
)

MESH = mesh_of(2, 3)
TRANSITIONS = [
    (f.RToSReshardFunction(), "S1,R", "S1,S0", []),
    (f.SToRReshardFunction(), "S0,S1", "R,R", ["all_gather"]),
    (f.RToPReshardFunction(), "S0,R", "S0,P", []),
    (f.PToRReshardFunction(), "P,P", "R,R", ["all_reduce"]),
    (f.PToSReshardFunction(), "P,P", "S1,S0", ["reduce_scatter"]),
    (f.SToSReshardFunction(), "P,S0", "P,S1", ["all_to_all"]),
    (f.SToPReshardFunction(), "S0,S1", "P(max),P(max)", []),
    (f.PToPReshardFunction(), "S0,P", "S0,P(max)", ["all_reduce"]),
    (f.ExchangeReshardFunction(), "S0,R", "R,R", ["collective_permute"]),
]


@pytest.mark.parametrize(("function", "source", "target", "collectives"), TRANSITIONS, ids=str)
@pytest.mark.parametrize("shape", [(6, 12), (5, 2)])
def test_each_function_makes_its_move_with_its_collective(
    function, source, target, collectives, shape
):
    tensor, whole = random_tensor(shape, attr(MESH, source))
    layout = attr(MESH, target)
    assert function.is_suitable(tensor, layout)
    moved = function.eval(tensor, layout)
    assert moved.dist_attr == layout
    assert_every_block_matches(moved, whole)
    assert collectives_in(lambda t: function.eval(t, layout), tensor) == collectives
    cost = function.cost(rs.TensorSpec(shape, "float32", tensor.dist_attr), layout, rs.Options())
    assert (cost.rounds, bool(cost.received_bytes)) == (len(collectives), bool(collectives))


@pytest.mark.parametrize(("function", "source", "target", "_"), TRANSITIONS[:-1], ids=str)
def test_a_transition_is_chosen_for_its_move_and_suits_no_other(function, source, target, _):
    spec = rs.TensorSpec((6, 12), "float32", attr(MESH, source))
    assert type(f.choose_reshard_function(spec, attr(MESH, target))) is type(function)
    others = [other for other, *_ in TRANSITIONS[:-1] if other is not function]
    assert not any(other.is_suitable(spec, attr(MESH, target)) for other in others)


def test_an_unsuitable_move_is_refused():
    tensor = rs.DistTensor(np.ones((2, 3)), attr(MESH, "P,S0"))
    with pytest.raises(ValueError, match="RToSReshardFunction cannot move P,S0 to R,R"):
        f.RToSReshardFunction().eval(tensor, "R,R")
    with pytest.raises(ValueError, match="No single function"):
        f.choose_reshard_function(tensor, "R,R")


@pytest.mark.parametrize("name", list(rs.ReduceType))
@pytest.mark.parametrize("source", ["R", "S0"])
def test_becoming_partial_keeps_the_value_and_only_an_average_gathers(name, source):
    whole = np.array([-1, 2, 0], bool if name in ("any", "all") else np.float32)
    tensor = with_nan_padding(rs.DistTensor(whole, attr(mesh_of(4), source)))
    assert_every_block_matches(tensor.reshard(f"P({name})"), whole)
    expected = ["all_gather"] if (source, name) == ("S0", "avg") else []
    assert collectives_in(lambda t: t.reshard(f"P({name})"), tensor) == expected


@pytest.mark.parametrize(("dtype", "value"), [("int8", 100), ("float16", 60_000)])
def test_a_shard_becomes_an_average_without_overflow(dtype, value):
    whole = np.full(5, value, dtype)
    moved = rs.DistTensor(whole, attr(mesh_of(4), "S0")).reshard("P(avg)")
    assert_every_block_matches(moved, whole)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e5m2, jnp.float16])
@pytest.mark.parametrize("target", ["R,R", "S1,S0", "S1,S1"])
def test_every_bit_pattern_survives_a_move(dtype, target):
    bits = np.arange(2**16).astype(f"uint{8 * np.dtype(dtype).itemsize}").reshape(256, 256)
    tensor = rs.DistTensor(bits.view(dtype), attr(MESH, "S0,S1"))
    assert tensor.reshard(target).numpy().tobytes() == bits.tobytes()


@pytest.mark.parametrize(("source", "target"), [("S0,S1", "S1,S0"), ("S0,R", "S1,S1")])
def test_an_exchange_of_large_blocks_is_right(source, target):
    whole = np.arange(2400 * 2700, dtype=np.int32).reshape(2400, 2700)
    tensor = rs.DistTensor(whole, attr(MESH, source))
    np.testing.assert_array_equal(f.ExchangeReshardFunction().eval(tensor, target).numpy(), whole)
