"""Plans for accelerators have none of CPU's habits, and do not waste memory."""

import itertools

import jax
import numpy as np
import pytest

import reshard as rs
from reshard.planner import memory
from reshard.utils.caches import ALL_CACHES
from tests.support import attr, mesh_of

H100 = rs.Options(machine=rs.Machine.named("h100"))


@pytest.mark.parametrize(("source", "target"), [("P", "R"), ("P", "S0"), ("S0", "R"), ("S0", "S1")])
def test_only_cpu_needs_scratch_to_widen_bfloat16(source, target):
    def scratch(name, dtype):
        options = rs.Options(machine=rs.Machine.named(name))
        plan = rs.plan((512, 512), dtype, attr(mesh_of(8), source), target, options=options)
        return plan.scratch_bytes

    assert scratch("h100", "bfloat16") <= scratch("h100", "uint16")
    assert scratch("cpu", "bfloat16") > scratch("cpu", "uint16")


@pytest.mark.parametrize("name", ["h100", "tpu-v5e"])
def test_barriers_and_no_conditions_order_the_waves(name):
    tensors = [
        rs.DistTensor(np.ones((64, 64 * n), "float32"), attr(mesh_of(8), "S0")) for n in (1, 2)
    ]
    machine = rs.Machine.named(name)
    options = rs.Options(machine=machine, max_scratch_bytes=1 << 20, combine_count=0)
    assert len(rs.plan_tree(tensors, "R", options=options).waves) == 2
    traced = jax.jit(lambda tensors: rs.reshard(tensors, "R", options=options)).trace(tensors)
    text = traced.lower(lowering_platforms=(machine.backend.platform.replace("gpu", "cuda"),))
    assert "optimization_barrier" in text.as_text()
    assert "stablehlo.case" not in text.as_text()


def test_no_move_takes_twice_the_memory_for_a_few_percent_of_its_time(monkeypatch):
    mesh, texts = mesh_of(4, 8), ["S0,S1", "S1,S0", "S1,S1", "S0,R", "R,S1", "S2,S0"]

    def plans():
        ALL_CACHES.cache_clear()
        return [
            rs.plan((1024, 1024, 1024), "bfloat16", attr(mesh, source), target, options=H100)
            for source, target in itertools.permutations(texts, 2)
        ]

    with monkeypatch.context() as patch:
        patch.setattr(memory, "_leaner", lambda route, _: route)
        quickest = plans()
    chosen = plans()
    pairs = [*zip(chosen, quickest, strict=True)]
    assert all(a.seconds <= 1.1 * b.seconds and a.peak_bytes <= b.peak_bytes for a, b in pairs)
    assert any(2 * a.peak_bytes <= b.peak_bytes for a, b in pairs)
    for plan in chosen:
        data = plan.source.block_bytes + plan.target.block_bytes
        if (limit := plan.peak_bytes // 2 - data) > 0:
            options = rs.Options(machine=H100.machine, max_scratch_bytes=limit)
            ends = plan.source.dist_attr, plan.target.dist_attr
            lean = rs.plan(plan.source.shape, "bfloat16", *ends, options=options)
            assert lean.chunks > 1 or lean.seconds > 1.05 * plan.seconds
