"""What plans cost. None of this needs devices."""

import itertools
import json
import math
import re
from statistics import geometric_mean

import numpy as np
import pytest

import reshard as rs
from benchmarks.planning import collectives, lowered
from tests.support import FEWEST_BYTES, attr, holdings, layouts, mesh_of

MESH = mesh_of(2, 4, names=["dp", "tp"])


def planned(source, target, shape=(16, 16, 16), options=FEWEST_BYTES):
    return rs.plan(shape, "float32", source, target, options=options)


def most_lacking(shape, source, target):
    held = {process: index for process, index, _, _ in holdings(shape, source)}
    return 4 * max(
        math.prod(map(len, index))
        - (math.prod(map(len, map(np.intersect1d, index, held[p]))) if p in held else 0)
        for p, index, _, _ in holdings(shape, target)
    )


@pytest.mark.parametrize(
    ("old", "new", "shape"),
    [
        (MESH, MESH, (16, 16, 16)),
        (mesh_of(2, 2, 2), mesh_of(2, 2, 2), (8, 8)),
        (mesh_of(2, 3), mesh_of(2, 3), (12, 6)),
        (MESH, mesh_of(4, first=4), (16, 16)),
        (mesh_of(3), mesh_of(2, 2, first=3), (12, 12)),
        (mesh_of(2, 2, first=1), MESH, (16, 16)),
    ],
)
def test_an_even_move_receives_just_what_a_device_lacks(old, new, shape):
    for source, target in itertools.product(layouts(old, len(shape)), layouts(new, len(shape))):
        plan = planned(source, target, shape)
        assert plan.received_bytes == plan.lower_bound_bytes == most_lacking(shape, source, target)


def test_reductions_stay_near_the_bound():
    sources = [source for source in layouts(MESH, 3, ["P"]) if source.is_partial()]
    plans = [planned(*pair) for pair in itertools.product(sources, layouts(MESH, 3))]
    ratios = [plan.received_bytes / plan.lower_bound_bytes for plan in plans]
    assert 1 <= min(ratios) <= geometric_mean(ratios) <= 1.05
    assert max(ratios) <= 1.75


def test_an_idle_axis_shares_a_reduction():
    assert planned(attr(MESH, "R,P"), "R,R").received_bytes == 1.25 * 4 * 16**3


def test_latency_buys_fewer_rounds_with_more_bytes():
    slow = rs.Options(topology=rs.Topology(latency=1.0))
    lean, quick = (planned(attr(MESH, "S0,S1"), "S2,S0", options=o) for o in (FEWEST_BYTES, slow))
    assert sum(step.rounds for step in quick.steps) == 1 < sum(step.rounds for step in lean.steps)
    assert quick.received_bytes > lean.received_bytes


def test_a_plan_prints_its_steps_and_totals():
    plan = rs.plan((64, 64), "float32", attr(MESH, "R,P"), "R,S0")
    text = str(plan)
    assert re.search(r"PToSReshardFunction +psum_scatter +tp +R,S0 +1 +12(\.0+)? KiB", text)
    assert "lower bound" in text
    assert "peak memory" in text
    assert json.loads(json.dumps(plan.to_dict()))["received_bytes"] == 12 * 1024
    assert planned(attr(MESH, "R,P"), "R,P").steps == ()


def test_512_devices_do_not_gather_the_tensor():
    plan = rs.plan((8192, 8192), "float32", attr(mesh_of(64, 8), "S0,R"), "R,S1")
    assert plan.received_bytes <= 32 << 20


def test_a_plan_prices_the_dtype_that_it_is_given():
    plans = [rs.plan((8,), dtype, attr(mesh_of(2), "S0"), "R") for dtype in ("float64", "int8")]
    assert [plan.received_bytes for plan in plans] == [32, 4]


def test_data_crosses_a_slow_link_once():
    options = rs.Options(topology=rs.Topology(devices_per_host=4, latency=0))
    plan = planned(attr(mesh_of(4), "S0"), attr(mesh_of(4, first=4), "R"), options=options)
    assert plan.cross_host_bytes == 4 * 16**3
    assert "between hosts" in str(plan)


def test_a_replica_on_the_same_host_sends():
    options = rs.Options(topology=rs.Topology(devices_per_host=4))
    plan = planned(attr(MESH, "R,S0"), "S1,S2", (256, 256, 256), options)
    assert plan.cross_host_bytes == 0


def test_many_small_blocks_are_merged_before_they_cross():
    options = rs.Options(topology=rs.Topology(latency=1e-5, bandwidth=2e11, devices_per_host=8))
    source, target = attr(mesh_of(64, 8), "S1,S0"), attr(mesh_of(64, first=512), "S0")
    plan = planned(source, target, (8192, 8192), options)
    assert sum(step.rounds for step in plan.steps) < 10
    # They cross once, and a device gets just its share of them. Its host then sorts them out.
    assert plan.cross_host_bytes == 4 * 8192**2
    assert plan.steps[0].received_bytes == plan.lower_bound_bytes


@pytest.mark.parametrize("devices_per_host", [None, 1])
def test_a_swap_of_whole_blocks_needs_only_scalars_as_scratch(devices_per_host):
    options = rs.Options(topology=rs.Topology(devices_per_host=devices_per_host))
    plan = planned(attr(mesh_of(2, 2), "S1,R"), "R,S1", (128, 128, 256), options)
    assert [step.rounds for step in plan.steps] == [1]
    assert plan.scratch_bytes < 1024


def test_a_move_between_hosts_is_not_chunked_unasked():
    options = rs.Options(topology=rs.Topology(devices_per_host=1))
    assert planned(attr(mesh_of(2, 2), "S2,S1"), "R,R", (256, 256, 256), options).chunks == 1


def test_replicas_share_the_sending():
    (step,) = planned(attr(mesh_of(4), "R"), attr(mesh_of(4, first=4), "S0")).steps
    assert step.rounds == 1


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("source", "target"), [("S0,R", "R,S1"), ("S0,S1", "S1,S0"), ("P,S0", "S1,R")]
)
def test_large_plans_lower_with_few_collectives(platform, source, target):
    few, many = (collectives(mesh_of(rows, 8), source, target, platform) for rows in (16, 64))
    assert 1 <= many <= max(few, 3)


def test_axes_of_size_1_change_no_route():
    plain = planned(attr(mesh_of(4, 2), "S0,P"), "S1,R", options=None)
    source = attr(mesh_of(1, 4, 1, 1, 1, 2), "S1,S0,P,S0,R,P")
    plan = planned(source, "S0,S1,R,S1,S0,R", options=None)
    assert [(s.collective, s.received_bytes) for s in plan.steps] == [
        (s.collective, s.received_bytes) for s in plain.steps
    ]
    assert (plan.steps[0].source, plan.steps[-1].target) == (source, plan.target.dist_attr)


def test_too_many_runs_of_indices_are_refused():
    with pytest.raises(ValueError, match="past the limit of 2,097,152 runs"):
        planned(attr(mesh_of(4096), "S0(split=4096)"), "S0", (1 << 24,))


@pytest.mark.parametrize(
    ("source", "target"), [("S0,S1", "S1,S0"), ("S0,S0", "S0,R"), ("S0(split=29),R", "S1,S0")]
)
def test_an_uneven_move_has_no_branch_for_each_device(source, target):
    options = rs.Options(machine=rs.Machine.named("tpu-v5e"))
    plan = planned(attr(mesh_of(32, 8), source), target, (50257, 1024), options)
    assert "stablehlo.case" not in lowered(plan, "tpu")
