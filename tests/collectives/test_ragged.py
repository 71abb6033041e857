"""The `ragged_all_to_all` transport. CPU cannot run that op, so an emulation stands in for it."""

import jax.numpy as jnp
import pytest
from jax import lax

import reshard as rs
from benchmarks.planning import lowered
from tests.support import assert_every_block_matches, attr, mesh_of, random_tensor

OPTIONS = rs.Options(machine=rs.Machine.named("h100", ragged_all_to_all=True))


def emulated(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """Follow the op's contract: offsets are the sender's, and both ends must agree on sizes."""
    me, index = lax.axis_index(axis_name), jnp.arange(len(output))
    theirs = (
        lax.all_gather(x, axis_name) for x in (operand, input_offsets, send_sizes, output_offsets)
    )
    for data, reads, sizes, writes, expected in zip(*theirs, recv_sizes, strict=True):
        inside = (index >= writes[me]) & (index < writes[me] + sizes[me]) & (sizes[me] == expected)
        output = jnp.where(inside, jnp.roll(data, writes[me] - reads[me]), output)
    return output


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (attr(mesh_of(2, 4), "S0,S1"), attr(mesh_of(2, 4), "S1,S1")),
        (attr(mesh_of(2, 3), "S1,S0"), attr(mesh_of(3, first=5), "S1")),
        (attr(mesh_of(4), "S1(split=3)"), attr(mesh_of(2, first=3), "S0")),
    ],
)
@pytest.mark.parametrize("shapes", [[(7, 9)], [(24, 24), (48, 24)]], ids=str)
def test_one_call_carries_the_rounds_of_an_exchange(monkeypatch, source, target, shapes):
    monkeypatch.setattr(lax, "ragged_all_to_all", emulated)
    made = [random_tensor(shape, source, seed=n) for n, shape in enumerate(shapes)]
    exchange, tree = rs.functions.ExchangeReshardFunction(), [tensor for tensor, _ in made]
    assert exchange.cost(rs.TensorSpec(shapes[0], "float32", source), target, OPTIONS).rounds == 2
    assert_every_block_matches(exchange.eval(tree[0], target, options=OPTIONS), made[0][1])
    for moved, (_, whole) in zip(rs.reshard(tree, target, options=OPTIONS), made, strict=True):
        assert_every_block_matches(moved, whole)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_is_chosen_by_cost_only_on_request_and_lowers(platform):
    move = (8192, 8192), "float32", attr(mesh_of(4, 8), "S0,S1"), "S1,S1"
    assert lowered(rs.plan(*move, options=OPTIONS), platform).count("ragged_all_to_all") == 1
    unasked = rs.Options(machine=rs.Machine.named("h100"))
    assert "ragged" not in lowered(rs.plan(*move, options=unasked), platform)


def test_a_backend_without_it_refuses():
    with pytest.raises(ValueError, match="cpu backend has no ragged_all_to_all"):
        rs.Machine.named("cpu", ragged_all_to_all=True)
