"""The pipelines that `auto_parallel` chooses."""

import functools

import jax
import pytest

import reshard as rs
from tests.pipelines.cases import OUT
from tests.support import mesh_of
from tests.transforms.steps import (
    assert_matches,
    filled,
    floats,
    in_parts,
    least_memory,
    random_model,
    training,
)
from tests.transforms.test_recompute import mlps

SLOW_LINKS = rs.Options(topology=rs.Topology(devices_per_host=2, host_bandwidth=1e5))


def chosen(f, args, mesh=4, **settings):
    return rs.auto_parallel(f, args, mesh, out_attrs=OUT, donate_argnums=0, **settings)


@pytest.mark.parametrize("is_stacked", [True, False])
def test_slow_links_get_a_pipeline_whose_plan_is_saved_and_serves_other_shapes(
    is_stacked, tmp_path
):
    loss, args = mlps(4, is_stacked, width=128, rows=8)
    choose = functools.partial(
        chosen, in_parts(loss), args, mesh_of(4), options=SLOW_LINKS, memory_bytes=3 << 20
    )
    step = choose()
    assert [stage.process_ids for stage in step.stages] == [(0, 1), (2, 3)]
    assert step.explain().seconds < choose(stages=1).explain().seconds
    step.save_plan(path := tmp_path / "plan.json")
    again = choose(plan=path)
    texts = [
        [one.as_text() for stage in f.lower() for one in stage.values()] for f in (step, again)
    ]
    assert texts[0] == texts[1] and again.in_attrs == step.in_attrs
    for rows in (8, 16)[: 1 + is_stacked]:
        values = filled((args[0], floats(rows, 128)))
        assert_matches(again(*rs.reshard(values, again.in_attrs)), jax.jit(training(loss))(*values))
    with pytest.raises(ValueError, match="It has 2 stages"):
        choose(plan=path, stages=1)


def test_fast_links_get_none():
    loss, args = mlps(4, True, rows=4096)
    assert len(chosen(in_parts(loss), args).stages) == 1


@pytest.mark.parametrize("is_stacked", [True, False])
def test_the_stages_recompute_to_fit(is_stacked):
    loss, args = random_model(4, layers=5, is_stacked=is_stacked, rows=32, length=16)
    choose = functools.partial(chosen, f := in_parts(loss, 4), args, 2, stages=2)
    step = choose(memory_bytes=(least := least_memory(choose)))
    report = step.explain()
    assert report.peak_bytes <= least < 0.7 * choose().explain().peak_bytes
    assert any(one.by == "auto_parallel" for one in report.recomputed)
    assert_matches(step(*rs.reshard(args, step.in_attrs)), jax.jit(f)(*args))


def test_a_heavy_head_gets_fewer_layers_beside_it():
    _, (layers, x) = mlps(8, True, width=64, rows=64)

    def whole(params, x):
        x = jax.lax.scan(
            lambda x, w: (x + jax.nn.gelu(x @ w["up"]) @ w["down"], None), x, params["layers"]
        )[0]
        return jax.nn.logsumexp(x @ params["head"], -1).mean()

    args = {"layers": layers, "head": floats(64, 2048)}, x
    step = chosen(in_parts(whole, 8), args, mesh_of(2, names=["pp"]), stages=2)
    assert str(step.in_attrs[0]["layers"]["up"]) == "S0(sizes=(6,2))"
    assert step.in_attrs[0]["head"].process_mesh == step.stages[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": training(mlps(4, True)[0])}, "calls reshard.microbatched once"),
        ({"stages": 3}, "do not divide 4 devices"),
        ({"stages": 8, "mesh": 8}, "does not have weights for so many"),
        ({"jax_compatible": True}, "jax_compatible"),
        ({"in_attrs": (None, "S0"), "mesh": mesh_of(4)}, "needs an axis 'pp'"),
        ({"mesh": mesh_of(4, names=["pp"])}, "has the length 4"),
        ({"stages": 0}, "stages"),
    ],
)
def test_stages_that_cannot_be_are_refused(changes, message):
    loss, args = mlps(4, True, rows=8)
    with pytest.raises(ValueError, match=message):
        chosen(**{"f": in_parts(loss), "args": args, "stages": 2} | changes)
