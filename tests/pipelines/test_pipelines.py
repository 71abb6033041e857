"""`pipeline`: the values of one device, what is sent between stages, and what is refused."""

import functools
import json
import xml.etree.ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import reshard as rs
from tests.pipelines.cases import OUT, check_random_case, random_case
from tests.support import attr, mesh_of
from tests.transforms.steps import assert_matches, filled, floats, in_parts, random_model, training

PAIR, GRID = mesh_of(2, names=["pp"]), mesh_of(2, 2, names=["pp", "dp"])


@pytest.mark.parametrize("seed", range(9))
def test_a_random_model_on_random_stages_equals_one_device(seed):
    check_random_case(seed)


def layer(x, w):
    return x + jnp.tanh(jax.nn.standardize(x) @ w), None


def scanned(w, x):
    return jnp.square(lax.scan(layer, x, w)[0]).mean()


def unrolled(rows_of):
    return lambda w, x: jnp.square(
        functools.reduce(lambda x, w: layer(x, w)[0], rows_of(w), x)
    ).mean()


STACK = filled((floats(5, 8, 8), floats(8, 8)))
LOSSES = {
    "indexed": unrolled(lambda w: [w[n] for n in range(len(w))]),
    "iterated": unrolled(jnp.unstack),
    "in two scans": lambda w, x: scanned(w[1:], lax.scan(layer, x, w[:1])[0]),
    "cast as a whole": lambda w, x: scanned(w.astype("float16").astype("float32"), x),
    "in one checkpoint": jax.checkpoint(scanned),
    "with weight decay": lambda w, x: scanned(w, x) + jnp.square(w).sum() + jnp.vdot(w, w),
    "with rows of its own": lambda w, x: lax.scan(
        lambda x, w: (y := layer(x, w)[0], y.mean()), x, w
    )[1].sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_stage_runs_its_own_layers_however_the_stack_is_read(name):
    f, schedule = in_parts(LOSSES[name], 2), ["1f1b", "zero-bubble"][len(name) % 2]
    step, w = (
        rs.pipeline(f, PAIR, OUT, schedule=schedule),
        rs.DistTensor(STACK[0], attr(PAIR, "S0")),
    )
    assert {one.spec.shape for one in step.explain(w, STACK[1]).transfers} <= {(), (4, 8)}
    assert_matches(step(w, STACK[1]), jax.jit(f)(*STACK), atol=1e-3 if "cast" in name else 1e-5)


def test_a_tied_weight_travels_once_a_skip_goes_straight_and_sums_are_taken_once():
    mesh = mesh_of(4, 2, names=["pp", "dp"])
    loss, args = random_model(3, layers=8, is_stacked=True, rows=2048)
    layouts = {"embed": attr(mesh[0], "R"), "layers": attr(mesh, "S0,R")}, None, attr(mesh, "R,S0")
    report = rs.pipeline(in_parts(loss, 8), mesh, OUT).explain(*rs.reshard(args, layouts))
    once = [
        (one.source, one.target, one.spec.shape) for one in report.transfers if one.repeats == 1
    ]
    assert sorted(one for one in once if one[2]) == [(0, 3, (23, 16)), (3, 0, (23, 16))]
    assert sorted(source for source, target, shape in once if not (target or shape)) == [1, 2, 3]
    each = [(one.source, one.target) for one in report.transfers if one.spec.ndim == 3]
    assert sorted(each) == [(0, 1), (0, 3), (1, 0), (1, 2), (2, 1), (2, 3), (3, 0), (3, 2)]
    assert all(one.is_direct for one in report.transfers)
    for stage in report.stages:
        assert {
            name[:5]
            for name, task in stage.tasks.items()
            if any(m.plan.source.ndim for m in task.moves)
        } == {"after"}


def test_an_unrolled_border_is_where_one_activation_passes():
    weights = rs.reshard([*STACK[0][:2]], [attr(PAIR[0], "R"), attr(PAIR[1], "R")])
    report = rs.pipeline(in_parts(unrolled(list), 2), PAIR, OUT).explain(weights, STACK[1])
    assert [(one.source, one.spec.shape) for one in report.transfers if one.repeats > 1] in (
        [(0, (4, 8)), (1, (4, 8))],
        [(1, (4, 8)), (0, (4, 8))],
    )


def test_constrain_puts_a_value_on_a_stage_and_lays_it_out_there():
    def loss(w, x):
        x = rs.constrain(jnp.tanh(x @ w), attr(GRID[1], "S1"))
        return jnp.square(rs.constrain(x @ w, "R,S0")).mean()

    args = STACK[0][0], STACK[1]
    step = rs.pipeline(f := rs.microbatched(jax.value_and_grad(loss), 2), GRID)
    w = rs.DistTensor(args[0], attr(GRID, "R,S1"))
    assert step.explain(w, args[1]).chunks == 2
    value, grad = step(w, args[1])
    assert grad.dist_attr == w.dist_attr and value.process_mesh == GRID
    assert_matches((value, grad), jax.jit(f)(*args))


def test_an_optimizer_with_a_branch_a_count_and_jax_arrays_for_a_state():
    optimizer = optax.apply_if_finite(
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=1e-3)), 3
    )

    def train(state, x):
        grads = rs.microbatched(jax.grad(scanned), 2)(state[0], x)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    mesh, want = (
        jax.make_mesh((2, 2), ["pp", "dp"], devices=jax.devices()[:4]),
        jax.device_get((STACK[0][:4], optimizer.init(STACK[0][:4]))),
    )
    state = jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*["pp", "dp"][: x.ndim]))), want
    )
    step, shardings = (
        rs.pipeline(train, mesh, rs.like(0), donate_argnums=0),
        jax.tree.map(lambda x: x.sharding, state),
    )
    assert not any(one.spec.ndim == 3 for one in step.explain(state, STACK[1]).transfers)
    for x in STACK[1], STACK[1] * np.nan, STACK[1]:
        old, state, want = state, step(state, x), jax.jit(train)(want, x)
    assert old[0].is_deleted() and jax.tree.map(lambda x: x.sharding, state) == shardings
    assert_matches(state, want)


@pytest.mark.parametrize("layout", ["S1,S2", "S0,S0", "R,R"])
def test_a_stack_in_any_other_layout_gives_the_same_values_and_keeps_it(layout):
    w, x = rs.reshard(STACK, (attr(GRID, layout), attr(mesh_of(8), "S0")))
    results = rs.pipeline(f := in_parts(scanned, 2), GRID, OUT)(w, x)
    assert results[0].dist_attr == w.dist_attr
    assert_matches(results, jax.jit(f)(*STACK))


def test_a_step_without_a_gradient_and_with_a_print_runs_too(capsys):
    def evaluate(w, x):
        total = rs.microbatched(scanned, 4, "sum")(w, x)
        jax.debug.print("the loss is finite: {}", jnp.isfinite(total))
        return total

    found = rs.pipeline(evaluate, PAIR)(
        rs.DistTensor(STACK[0], attr(PAIR, "S0(sizes=(5,0))")), STACK[1]
    )
    jax.effects_barrier()
    assert capsys.readouterr().out == "the loss is finite: True\n"
    assert_matches(found, 4 * scanned(*STACK))


def test_1f1b_holds_few_microbatches_and_no_cast_weights_for_each():
    def loss(w, x):
        x = lax.scan(lambda x, w: layer(x, w.astype(x.dtype)), x, w)[0]
        return jnp.square(x).mean()

    def peak(schedule, width, rows):
        w = rs.TensorSpec((8, width, width), "float32", attr(PAIR, "S0"))
        step = rs.pipeline(in_parts(loss, 32), PAIR, OUT, schedule=schedule, donate_argnums=0)
        return step.explain(w, jax.ShapeDtypeStruct((rows, width), jnp.bfloat16)).peak_bytes

    assert peak("1f1b", 16, 1 << 16) < 0.3 * peak("gpipe", 16, 1 << 16)
    assert peak("gpipe", 1024, 32) < 1.05 * peak("1f1b", 1024, 32)


def test_the_report_has_the_idle_share_of_the_schedule_and_draws_it():
    mesh, links = mesh_of(4, names=["pp"]), rs.Topology(bandwidth=1e15)
    options = rs.Options(machine=rs.Machine.named("h100"), topology=links)
    w = rs.TensorSpec((16, 8192, 8192), "bfloat16", attr(mesh, "S0"))
    x = jax.ShapeDtypeStruct((16 * 16384, 8192), jnp.bfloat16)
    reports = [
        rs.pipeline(in_parts(scanned, 16), mesh, OUT, schedule=name, options=options).explain(w, x)
        for name in ("1F1B", "zero_bubble")
    ]
    assert reports[0].stages[1].idle_share == pytest.approx(3 / 19, abs=0.015)
    assert reports[1].stages[1].idle_share < 0.7 * reports[0].stages[1].idle_share
    assert "stage 3" in str(reports[1]) and "W weights" in str(reports[1])
    assert "4 stages" in "".join(
        xml.etree.ElementTree.fromstring(reports[0]._repr_html_()).itertext()
    )
    assert (
        json.loads(json.dumps(reports[0].to_dict()))["stages"][0]["peak_bytes"]
        == reports[0].peak_bytes
    )


def test_a_state_saves_loads_at_other_stages_and_pushes(tmp_path):
    f, stages, _, args, layouts = random_case(0, 8)
    params, *rest = rs.reshard(args, layouts)
    rs.save(rs.pipeline(f, stages, OUT)(params, *rest)[0], path := tmp_path / "state.safetensors")
    rules = rs.Rules(PAIR, {"layers.*": "S0", "embed": "R"})
    params, _ = rs.pipeline(f, PAIR, OUT)(rs.load(path, rules, like=args[0]), *args[1:])
    served = rs.Transfer(params, attr(rs.ProcessMesh([5, 6, 7]), "S-1"))(params)
    assert_matches(served, jax.jit(f)(jax.jit(f)(*args)[0], *args[1:])[0])


def test_a_warm_step_plans_and_compiles_nothing(monkeypatch):
    w, step = (
        rs.DistTensor(STACK[0], attr(GRID, "S0,S1")),
        rs.pipeline(in_parts(scanned, 2), GRID, OUT),
    )
    w, _ = step(w, STACK[1])
    monkeypatch.delattr(rs.pipelines.program.PipelineProgram, "__init__")
    with jax.no_tracing(True):
        w, value = step(w, STACK[1])
    assert np.isfinite(float(value))


def running_mean(w, x):
    return rs.microbatched(scanned, 2)(w, x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": training(scanned)}, r"needs microbatches.*test_pipelines.py:\d+"),
        ({"f": in_parts(scanned, 3)}, "3 microbatches do not divide the 8 rows"),
        ({"f": lambda w, x: (w, running_mean(w, x) + running_mean(w, x))}, "exactly one"),
        (
            {"f": in_parts(unrolled(lambda w: w[::-1]), 2), "homes": [0, 1]},
            r"circle.*test_pipelines.py:\d+.*'params.0'",
        ),
        ({"stages": mesh_of(2)}, "axis named 'pp'"),
        ({"stages": []}, "empty list"),
        ({"stages": [PAIR, mesh_of(1)]}, "Process 0 is in several stages"),
        ({"schedule": "fast"}, "schedule is one of"),
        ({"f": None}, "takes a function"),
    ],
)
def test_bad_input_is_refused(changes, message):
    settings = {"f": in_parts(scanned, 2), "stages": PAIR} | changes
    w = rs.DistTensor(STACK[0], attr(PAIR, "S0"))
    if homes := settings.pop("homes", None):
        w = rs.reshard([*STACK[0][:2]], [attr(PAIR[n], "R") for n in homes])
    with pytest.raises((TypeError, ValueError), match=message):
        rs.pipeline(**settings)(w, STACK[1])


def test_a_pipeline_cannot_be_traced():
    w = rs.DistTensor(STACK[0][:4], attr(PAIR, "S0"))
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(rs.pipeline(in_parts(scanned, 2), PAIR))(w, STACK[1])


def test_an_op_that_needs_a_whole_stack_says_so():
    def loss(w, x):
        return lax.fori_loop(0, 4, lambda n, x: layer(x, w[n])[0], x).sum()

    w = rs.TensorSpec((4, 512, 512), "float32", attr(PAIR, "S0"))
    with pytest.warns(UserWarning, match=r"test_pipelines.py:\d+.*the whole stack"):
        rs.pipeline(rs.microbatched(loss, 2), PAIR).explain(w, floats(8, 512))
