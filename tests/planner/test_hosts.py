"""Moves between hosts. Simulated devices run them, with the hosts that the topology names."""

import itertools
import math
import pickle
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reshard as rs
from benchmarks.planning import llama_70b
from reshard.views.dispatch import html_of
from tests import strategies
from tests.support import (
    assert_every_block_matches,
    attr,
    collectives_in,
    holdings,
    layouts,
    mesh_of,
    random_tensor,
)


def slow_links(devices_per_host, **more):
    """Links on which even a tiny tensor is worth relaying, in several chunks."""
    links = rs.Topology(
        latency=1, bandwidth=1e3, host_bandwidth=1, devices_per_host=devices_per_host
    )
    return rs.Options(topology=links, **more)


def cluster(name, devices_per_host):
    links = rs.Topology(latency=1e-5, bandwidth=2e11, devices_per_host=devices_per_host)
    return rs.Options(machine=rs.Machine.named(name), topology=links)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("one_mesh", [True, False])
@settings(max_examples=25)
@given(data=st.data(), shape=strategies.shapes, devices_per_host=st.integers(1, 4))
def test_random_moves_between_hosts_keep_the_value(one_mesh, fused, data, shape, devices_per_host):
    dtype, mesh = data.draw(st.sampled_from(strategies.DTYPES)), data.draw(strategies.meshes())
    other = mesh if one_mesh else data.draw(strategies.meshes())
    source = data.draw(strategies.layouts_on(mesh, shape, dtype, fused))
    target = data.draw(strategies.layouts_on(other, shape, dtype, fused))
    tensor, whole = random_tensor(shape, source, dtype)
    assert_every_block_matches(tensor.reshard(target, options=slow_links(devices_per_host)), whole)


RELAYS = {
    "a chain": (1, attr(mesh_of(1), "R"), attr(mesh_of(7, first=1), "R")),
    "a chain from a member": (1, attr(mesh_of(1), "R"), attr(mesh_of(5), "R")),
    "a chain of teams": (2, attr(mesh_of(2), "S0"), attr(mesh_of(6, first=2), "R")),
    "two chains": (1, attr(mesh_of(1), "R"), attr(mesh_of(3, 2, first=2), "R,S1")),
    "uneven teams": (2, attr(mesh_of(2), "S1"), attr(mesh_of(5, first=3), "R")),
    "teams on one mesh": (2, attr(mesh_of(2, 4), "S0,R"), attr(mesh_of(2, 4), "S1,R")),
}


@pytest.mark.parametrize(("devices_per_host", "source", "target"), RELAYS.values(), ids=RELAYS)
@pytest.mark.parametrize("shapes", [[(7, 5)], [(12, 8), (4, 4), (4, 4)]], ids=str)
def test_receivers_pass_on_what_they_get(devices_per_host, source, target, shapes):
    made = [random_tensor(shape, source, seed=n) for n, shape in enumerate(shapes)]
    tree, options = [tensor for tensor, _ in made], slow_links(devices_per_host)
    exchange = rs.functions.ExchangeReshardFunction()
    assert_every_block_matches(exchange.eval(tree[0], target, options=options), made[0][1])
    for moved, (_, whole) in zip(rs.reshard(tree, target, options=options), made, strict=True):
        assert_every_block_matches(moved, whole)
    plan = rs.plan((1200, 800), "float32", source, target, options=options)
    assert plan.steps[0].collective == "relayed ppermute"
    assert plan.seconds < 1.1 * plan.limit_seconds


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        *((name, rs.ProcessMesh([0, 4, 1, 2, 5, 3])) for name in rs.ReduceType),
        # A second axis changes only the groups. Inside a host, a sum scatters and a max permutes.
        *((name, mesh_of(2, 4)) for name in ("sum", "max")),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_a_reduction_in_two_levels_is_right(name, mesh):
    dtype = bool if name in ("any", "all") else np.int32 if name == "avg" else np.float32
    rest = ["S1"] * (mesh.ndim - 1)
    tensor, whole = random_tensor((25, 4), attr(mesh, [*rest, f"P({name})"]), dtype)
    for function, word, collective in [
        (rs.functions.PToSReshardFunction(), "S0", "two-level reduce-scatter"),
        (rs.functions.PToRReshardFunction(), "R", "two-level all-reduce"),
    ]:
        target, options = attr(mesh, [*rest, word]), slow_links(2)
        assert_every_block_matches(function.eval(tensor, target, options=options), whole)
        spec = rs.TensorSpec(tensor.shape, dtype, tensor.dist_attr)
        step = function.step(
            rs.functions.Move(spec, rs.TensorSpec(spec.shape, dtype, target), options)
        )
        assert step.collective.collective.name == collective


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", jnp.bfloat16])
def test_two_hosts_swap_by_a_sum_only_where_they_would_take_turns(dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (16, 64), np.uint8)
    tensor = rs.DistTensor(bits.view(dtype), attr(mesh_of(2, 2), "S0,S1"))
    gpus = rs.Options(machine=rs.Machine.named("h100"), topology=slow_links(1).topology)
    for options, collective in [(slow_links(1), "all_reduce"), (gpus, "collective_permute")]:

        def move(tensor, options=options):
            return tensor.reshard("S1,S0", options=options)

        assert collectives_in(move, tensor) == [collective]
        assert move(tensor).numpy().tobytes() == bits.tobytes()


def held_by_host(shape, layout, devices_per_host, one_replica=False):
    held = np.zeros((160, *shape), bool)
    for process, index, _, others in holdings(shape, layout):
        kinds = [placement for placement in layout.placements if not placement.is_partial()]
        if not (
            one_replica and any(c and p.is_replicated() for c, p in zip(others, kinds, strict=True))
        ):
            held[process // devices_per_host][np.ix_(*index)] = True
    return held


def least_crossings(source, target, devices_per_host):
    """Return how often the mean element must pass between hosts, by counting."""
    shape = (math.lcm(source.process_mesh.size, target.process_mesh.size),) * 2
    have, need = (held_by_host(shape, layout, devices_per_host) for layout in (source, target))
    if not source.is_partial():
        return (need & ~have).sum(0).mean()
    terms = held_by_host(shape, source, devices_per_host, one_replica=True).sum(0)
    return (terms + need.sum(0) - 1 - (have & need).any(0)).mean()


@pytest.mark.parametrize("machine", ["cpu", "h100"])
@pytest.mark.parametrize(
    ("devices_per_host", "old", "new"),
    [
        (8, mesh_of(8, 8), mesh_of(8, 8)),
        (4, mesh_of(4, 8), mesh_of(4, 8)),
        (8, mesh_of(64), mesh_of(64)),
        (8, mesh_of(4, 8), mesh_of(4, 8, first=32)),
        (4, mesh_of(8, first=64), mesh_of(8, 8)),
        (8, mesh_of(64, 8), mesh_of(8, first=512)),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_large_moves_cross_between_hosts_little_more_than_they_must(
    machine, devices_per_host, old, new
):
    pairs = list(itertools.product(layouts(old, 2, ["P"]), layouts(new, 2)))
    for source, target in random.Random(0).sample(pairs, 6):
        options = cluster(machine, devices_per_host)
        plan = rs.plan((32768, 32768), "float32", source, target, options=options)
        least = least_crossings(source, target, devices_per_host) * 4 * 32768**2
        assert least * 0.999 <= plan.cross_host_bytes <= 1.25 * least, plan
        assert plan.limit_seconds <= plan.seconds


@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_an_all_reduce_on_8_hosts_crosses_14_times(machine):
    layout = attr(mesh_of(8, 8), "P,P")
    options = rs.Options(
        machine=rs.Machine.named(machine), topology=rs.Topology(devices_per_host=8)
    )
    plan = rs.plan((8192, 8192), "float32", layout, "R,R", options=options)
    assert plan.cross_host_bytes == 14 * 4 * 8192**2
    assert machine == "cpu" or [step.collective for step in plan.steps] == ["psum"]


def test_a_large_model_leaves_its_trainer_once():
    tree, serving = llama_70b(mesh_of(64, 8)), mesh_of(64, first=512)
    rules = rs.Rules(serving, {"*norm": "R", "*.o": "S1", "*.down": "S1", "*": "S0"})
    plan = rs.plan_tree(tree, rules, options=rs.Options(machine=rs.Machine.named("h100")))
    assert plan.cross_host_bytes < 1.05 * sum(2 * math.prod(spec.shape) for spec in tree.values())


def test_the_sender_of_a_slow_link_is_priced():
    options = rs.Options(topology=rs.Topology(host_bandwidth=1e6, devices_per_host=1))
    source, target = attr(mesh_of(1), "R"), attr(mesh_of(3, first=1), "S0")
    plan = rs.plan((3_000_000,), "int8", source, target, options=options)
    assert plan.limit_seconds == 3
    assert plan.seconds == pytest.approx(3, rel=0.01)
    assert "limit of the links 3 s (1.00x)" in str(plan)


def test_the_limit_is_what_the_busiest_host_must_send_or_receive():
    old, new, shape = mesh_of(2, 3), mesh_of(2, 2, first=3), (7, 6)
    links = rs.Topology(bandwidth=1e9, host_bandwidth=0.5, devices_per_host=2)
    for source, target in itertools.product(layouts(old, 2), layouts(new, 2)):
        have, need = (held_by_host(shape, layout, 2) for layout in (source, target))
        lacks = need & ~have
        sends = have & (have.sum(0) == 1) & lacks.any(0)
        plan = rs.plan(shape, "int8", source, target, options=rs.Options(topology=links))
        most = max(lacks.sum((1, 2)).max(), sends.sum((1, 2)).max())
        assert plan.limit_seconds == pytest.approx(most, abs=1e-6)


def test_a_relay_works_under_jit_and_vmap():
    source, target = attr(mesh_of(2, 4), "S0,R"), attr(mesh_of(2, 4), "S1,R")
    tensor, whole = random_tensor((8, 8), source)
    move = jax.vmap(
        lambda k: (
            jax.tree.map(lambda x: k * x, tensor).reshard(target, options=slow_links(2)).to_jax()
        )
    )
    np.testing.assert_array_equal(jax.jit(move)(jnp.arange(2.0)), [0 * whole, whole])


@pytest.mark.parametrize("limit", [None, 3000])
@pytest.mark.parametrize("target", ["S0", "R"])
def test_a_target_axis_that_spans_hosts_is_split_on_the_way_only(target, limit):
    links = rs.Topology(
        latency=1e-3, bandwidth=1e9, host_latency=1, host_bandwidth=1e4, devices_per_host=2
    )
    options = rs.Options(topology=links, max_scratch_bytes=limit)
    source, layout = attr(mesh_of(4), "S1"), attr(mesh_of(4, first=4), target)
    tensor, whole = random_tensor((32, 32), source)
    plan = rs.plan(whole.shape, whole.dtype, source, layout, options=options)
    assert plan.target.dist_attr == plan.steps[-1].target == layout
    assert target == "R" or limit or plan.steps[0].target.process_mesh.shape == (2, 2)
    for moved in (
        tensor.reshard(layout, options=options),
        *rs.reshard([tensor] * 2, layout, options=options),
    ):
        assert moved.dist_attr == layout
        assert_every_block_matches(moved, whole)


@pytest.mark.parametrize("name", ["sum", "max", "prod"])
def test_two_levels_work_under_vmap(name):
    tensor, whole = random_tensor((8, 8), attr(mesh_of(8), f"P({name})"))
    batch = jax.tree.map(lambda x: jnp.stack([x.copy()] * 2), tensor)
    for target in ("R", "S0"):
        moved = jax.vmap(lambda t, to=target: t.reshard(to, options=slow_links(4)).to_jax())(batch)
        np.testing.assert_array_equal(moved, [whole, whole])


def test_a_chain_may_have_nothing_to_carry():
    tensor, whole = random_tensor((1, 64), attr(mesh_of(1), "R"))
    assert_every_block_matches(
        tensor.reshard(attr(mesh_of(2, 4), "S0,R"), options=slow_links(1)), whole
    )


@pytest.mark.parametrize("devices_per_host", [1, 3, 4])
def test_no_plan_beats_the_limit_and_every_plan_can_be_shown_and_pickled(devices_per_host):
    old, options = mesh_of(2, 2, 2), slow_links(devices_per_host)
    targets = layouts(old, 2) + layouts(mesh_of(3, 3, first=6), 2) * 3
    pairs = list(itertools.product(layouts(old, 2, ["P"]), targets))
    for source, target in random.Random(0).sample(pairs, 25):
        plan = rs.plan((24, 10), "float32", source, target, options=options)
        assert plan.limit_seconds <= plan.seconds
        assert "<svg" in html_of(plan)
        assert str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_hosts_that_each_hold_all_terms_have_no_slow_limit():
    layout = attr(mesh_of(2, 2, 4), "R,R,P")
    plan = rs.plan((16, 2), "float32", layout, "R,S1,R", options=slow_links(4))
    assert plan.cross_host_bytes == 0
    assert plan.limit_seconds <= plan.seconds
