"""`auto_parallel`: what it chooses, that it fits, and that it runs."""

import functools
import itertools
import re
import xml.etree.ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reshard as rs
from reshard.devices.hosts.agreement import exchanged, hosts_of
from reshard.tensor.dist_tensor import is_tensor
from tests.cluster import run_workers
from tests.partitioner.test_memory import xla_peak
from tests.partitioner.test_programs import STEPS
from tests.support import attr, layouts, mesh_of
from tests.transforms import steps
from tests.transforms.steps import assert_matches, filled, floats

LINE, GRID = mesh_of(4, names=["x"]), mesh_of(2, 2, names=["a", "b"])
H100 = rs.Options(machine=rs.Machine.named("h100"))
SLOW = rs.Options(machine=rs.Machine(flops=1e3, memory_bandwidth=1e3))
"""On such devices, even tiny tensors are worth cutting."""


def block(x, w):
    return x + jnp.tanh(x @ w["up"]) @ w["down"], None


def train(params, x):
    def loss(params):
        if isinstance(params, dict):
            return jnp.square(lax.scan(jax.checkpoint(block), x, params)[0]).mean()
        return jnp.square(functools.reduce(lambda x, w: block(x, w)[0], params, x)).mean()

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def model(width, hidden, rows, layers=2, scanned=False):
    lead = (layers,) * scanned
    one = {"up": floats(*lead, width, hidden), "down": floats(*lead, hidden, width)}
    return one if scanned else [one] * layers, floats(rows, width)


def chosen(args, mesh=LINE, f=train, **settings):
    return rs.auto_parallel(
        f, args, mesh, out_attrs=(rs.like(0), None), donate_argnums=0, **settings
    )


def texts(tree):
    return jax.tree.map(str, tree)


def least_memory(args):
    return steps.least_memory(functools.partial(chosen, args))


def test_many_rows_are_cut_by_data_and_large_weights_by_tensor():
    assert texts(chosen(model(64, 64, 1 << 16)).in_attrs[1]) == "S0"
    step = chosen(model(1024, 8192, 64))
    assert texts(step.in_attrs[0]) == [{"up": "S1", "down": "S0"}] * 2
    assert step.explain().choice.gap < 0.01


@pytest.mark.parametrize("scanned", [False, True])
def test_less_memory_takes_longer_and_gives_the_values_of_one_device(scanned):
    args = model(128, 256, 1024, layers=4, scanned=scanned)
    free = chosen(args).explain()
    step = chosen(args, memory_bytes=(budget := least_memory(args)))
    report = step.explain()
    assert report.peak_bytes <= budget < free.peak_bytes
    assert report.seconds > free.seconds
    assert xla_peak(step) <= budget
    values = filled(args)
    params, x = rs.reshard(values, step.in_attrs)
    results = step(params, x)
    assert_matches(results, jax.jit(train)(*values))
    found = jax.tree.map(lambda t: t.dist_attr, results[0], is_leaf=is_tensor)
    assert found == step.in_attrs[0]


@pytest.mark.parametrize(
    "mesh", [mesh_of(3), mesh_of(1, 2, 3), mesh_of(2, 2, 2)], ids=lambda m: m.size
)
def test_programs_of_uneven_shapes_match_one_device(mesh):
    some = STEPS[[3, 6, 8].index(mesh.size) :: 3]

    def f(x, y):
        chained = functools.reduce(lambda x, step: step(x, y), some, x)
        return chained, jax.grad(lambda y: jnp.sin(some[0](chained, y)).sum())(y)

    values = filled((floats(5, 5),) * 2)
    step = rs.auto_parallel(f, values, mesh, options=SLOW)
    assert step.explain().moves
    results = step(*rs.reshard(values, step.in_attrs))
    assert not any(tensor.dist_attr.is_partial() for tensor in results)
    assert_matches(results, jax.jit(f)(*values))


def test_no_layouts_of_the_arguments_do_better_under_spmd():
    def f(x, up, down):
        return jnp.tanh(x @ up) @ down

    args = floats(512, 256), floats(256, 2048), floats(2048, 256)
    seconds = [
        rs.spmd(f, "R")
        .explain(*(rs.TensorSpec(x.shape, x.dtype, a) for x, a in zip(args, attrs, strict=True)))
        .seconds
        for attrs in itertools.product(layouts(LINE, 2), repeat=3)
    ]
    found = rs.auto_parallel(f, args, LINE, out_attrs="R").explain().seconds
    assert found == pytest.approx(min(seconds), rel=0.02)


@pytest.mark.parametrize(("heads", "cut"), [(8, "split=3"), (7, "split=3,unit=64")])
def test_a_fused_weight_gets_a_fused_cut(heads, cut):
    def attention(x, qkv, out):
        q, k, v = (part.reshape(1, len(x), heads, 64) for part in jnp.split(x @ qkv, 3, axis=1))
        return jax.nn.dot_product_attention(q, k, v).reshape(len(x), -1) @ out

    args = floats(64, 4096), floats(4096, 3 * heads * 64), floats(heads * 64, 4096)
    settings = {"in_attrs": ("R", None, None), "out_attrs": "R"}
    slow_links = rs.Options(topology=rs.Topology(latency=0.02))
    step = rs.auto_parallel(attention, args, LINE, options=slow_links, **settings)
    assert str(step.in_attrs[1]) == f"S1({cut})"


@pytest.mark.parametrize(
    "in_attrs",
    [([None, {"up": "S0", "down": None}], "R"), rs.Rules(LINE, {"params.1.up": "S0", "x": "R"})],
    ids=["tree", "rules"],
)
def test_what_the_user_has_decided_stays(in_attrs):
    params, x = texts(chosen(model(1024, 8192, 64), in_attrs=in_attrs).in_attrs)
    assert (params[1]["up"], params[0]["up"], x) == ("S0", "S1", "R")


def test_a_constraint_and_per_device_code_keep_their_layouts():
    def f(x, w):
        rows = rs.local_map(lambda x: x - lax.pmean(x, "x"), "S0", in_attrs="S0")(x @ w)
        return rs.constrain(rows @ w, "S1")

    values = filled((floats(8, 4), floats(4, 4)))
    step = rs.auto_parallel(f, values, LINE, options=SLOW)
    found, blocks = step(*values), (values[0] @ values[1]).reshape(4, 2, 4)
    assert found.dist_attr == attr(LINE, "S1")
    assert_matches(found, (blocks - blocks.mean(0)).reshape(8, 4) @ values[1])
    with pytest.raises(ValueError, match="has no layout yet"):
        rs.auto_parallel(rs.local_map(jnp.tanh, "S0"), values[:1], LINE)


def test_keys_numbers_and_static_arguments_pass():
    def f(x, key, scale, name):
        return {name: x * scale * jax.random.bernoulli(key, 0.5, x.shape)}

    args = filled(floats(8, 6)), jax.random.key(0), 2.0, "y"
    step = rs.auto_parallel(f, args, GRID, options=SLOW)
    assert not step.in_attrs[0].is_replicated()
    assert_matches(step(*rs.reshard(args, step.in_attrs)), f(*args))


def test_in_attrs_serve_an_initialiser_and_a_checkpoint(tmp_path):
    args = model(16, 32, 8, scanned=True)
    step = chosen(args, GRID, options=SLOW)
    params = rs.spmd(lambda: jax.tree.map(jnp.ones_like, args[0]), step.in_attrs[0])()
    rs.save(params, tmp_path / "model.safetensors")
    loaded = rs.load(tmp_path / "model.safetensors", step.in_attrs[0])
    assert {name: tensor.dist_attr for name, tensor in loaded.items()} == step.in_attrs[0]


def test_a_count_of_devices_gets_a_mesh_that_suits_the_hosts():
    step = chosen(model(4096, 16384, 8192, layers=1), 32, options=H100)
    assert (step.mesh.size, step.mesh.dim_names) == (32, ("outer", "inner"))
    assert 8 % step.mesh.shape[1] == 0
    assert chosen(model(4, 4, 4, layers=1), 1).mesh.size == 1


def test_the_explanation_folds_layers_and_draws_itself():
    step = chosen(model(1024, 8192, 64, layers=3), mesh_of(4, names=["<b>"]))
    assert re.search(r"params\.\*\.up +float32\[1024, 8192\] +S1 +3 ", str(step.explain()))
    text = "".join(xml.etree.ElementTree.fromstring(step._repr_html_()).itertext())
    assert "<b>=4" in text
    assert "gap to the solver's bound" in text


def test_other_shapes_run():
    step = chosen(model(8, 8, 8, layers=1), options=SLOW)
    for rows in 12, 8, 12:
        values = filled(model(8, 8, rows, layers=1))
        assert_matches(step(*rs.reshard(values, step.in_attrs)), jax.jit(train)(*values))
    x = jax.jit(lambda *values: step(*values)[1])(*rs.reshard(values, step.in_attrs))
    assert_matches(x, jax.jit(train)(*values)[1])


def gram(x):
    return jnp.tanh(x @ x.T) @ x


@pytest.mark.parametrize(("rows", "layout"), [(500, "S1"), (256, "R")])
def test_other_shapes_and_layouts_get_new_layouts_inside_or_are_refused(rows, layout):
    """Where links are this slow, every device would rather do all the work."""
    slow_links = rs.Options(topology=rs.Topology(latency=0.01))
    settings = {"out_attrs": "R", "options": slow_links}
    x = rs.DistTensor(value := filled(floats(rows, 8)), attr(LINE, layout))
    with pytest.raises(ValueError, match=r"(?s)other shapes.*No layouts") as error:
        rs.auto_parallel(gram, (floats(8, 8),), LINE, memory_bytes=4096, **settings)(x)
    least = int(re.search(r"memory_bytes=(\d+)", str(error.value))[1])
    step = rs.auto_parallel(gram, (floats(8, 8),), LINE, memory_bytes=least, **settings)
    assert xla_peak(step, x) <= least < rs.spmd(gram, **settings).explain(x).peak_bytes
    assert_matches(step(x), jax.jit(gram)(value))


def test_the_least_scratch_does_for_every_move():
    def step(limit):
        settings = {"in_attrs": ("S1", "S0"), "out_attrs": ("S0", "R")}
        options, args = rs.Options(max_scratch_bytes=limit), (floats(64, 8), floats(301, 203))
        return rs.auto_parallel(lambda *xs: xs, args, LINE, options=options, **settings)

    with pytest.raises(ValueError, match="least that would do") as error:
        step(1)
    assert len(step(error.value.least).explain().moves) == 2


def test_a_tensor_that_lies_otherwise_counts_against_the_budget():
    step = rs.auto_parallel(jnp.tanh, (floats(256, 256),), LINE, memory_bytes=200_000)
    with pytest.raises(ValueError, match="other shapes, layouts"):
        step(rs.DistTensor(np.ones((256, 256), "float32"), attr(LINE, "R")))


def batched_loop(x):
    return jax.vmap(lambda x: lax.while_loop(lambda x: x.sum() < 9, gram, x))(x)


def swapping_loop(x):
    """XLA takes more for this than the estimate says."""
    return lax.fori_loop(0, 5, lambda _, c: (c[1] + 1, c[0].T.reshape(x.shape)), (x, x * 2))[0]


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (batched_loop, (2, 256, 4)),
        (swapping_loop, (256, 64)),
        (lambda x: jnp.searchsorted(x[0], x), (256, 64)),
        (lambda x: gram(x.astype("bfloat16")), (256, 4)),
    ],
)
def test_the_least_budget_is_accepted_and_holds_under_xla(f, shape):
    with pytest.raises(ValueError, match="No layouts") as error:
        rs.auto_parallel(f, (floats(*shape),), LINE, memory_bytes=1)
    least = int(re.search(r"memory_bytes=(\d+)", str(error.value))[1])
    step = rs.auto_parallel(f, (floats(*shape),), LINE, memory_bytes=least)
    assert xla_peak(step) <= least == step.explain().memory_bytes


@pytest.mark.parametrize("shape", [(4, 2), (8,)])
def test_a_tensor_from_another_mesh_is_moved_to_the_chosen_one(shape):
    def f(x):
        return jnp.tanh(x)[:, :10]

    x, mesh = filled(floats(2, 12)), mesh_of(2, 4)
    step = rs.auto_parallel(f, (x,), mesh, out_attrs="S0,S1", options=SLOW)
    found = step(rs.DistTensor(x, attr(mesh_of(*shape), "R")))
    assert found.dist_attr == attr(mesh, "S0,S1")
    assert_matches(found, f(x))


def test_an_initialiser_of_only_a_key_runs_on_the_mesh_within_its_budget():
    def init(key):
        return jax.random.normal(key, (64, 64))

    step = rs.auto_parallel(init, (key := jax.random.key(0),), GRID, memory_bytes=24_000)
    assert max(step.explain().peak_bytes, xla_peak(step)) <= 24_000
    assert step(key).process_mesh == GRID
    assert_matches(step(key), init(key))


@pytest.mark.parametrize("rows", [64, 1 << 16])
def test_no_result_is_left_partial(rows):
    step = rs.auto_parallel(lambda x: (x.T @ x, x.sum()), (floats(rows, 2),), LINE, options=SLOW)
    assert texts([t.dist_attr for t in step(np.ones((rows, 2), "float32"))]) == ["R", "R"]


@pytest.mark.parametrize("scale", [0.5, floats()])
def test_a_scalar_may_come_as_a_number_or_an_array_and_an_argument_by_name(scale):
    x = filled(floats(8, 4))
    step = rs.auto_parallel(lambda scale, x: x * scale, (scale, x), LINE, options=SLOW)
    for found in step(0.5, x), step(jnp.float32(0.5), x=x), step(x=x, scale=0.5):
        assert not found.dist_attr.is_replicated()
        assert_matches(found, x / 2)


def test_a_search_with_no_time_still_gives_layouts():
    args = model(64, 64, 1 << 16)
    report = chosen(args, GRID, time_limit=1e-9).explain()
    assert report.choice.is_out_of_time and "time limit" in str(report)
    assert not chosen(args, GRID).explain().choice.is_out_of_time
    with pytest.raises(ValueError, match="ended by time_limit"):
        chosen(args, GRID, time_limit=1e-9, memory_bytes=1000)


def test_a_plan_that_there_was_no_time_to_compile_is_checked_before_its_first_call():
    def step(**settings):
        return rs.auto_parallel(
            swapping_loop, (floats(256, 64),), LINE, time_limit=1e-9, **settings
        )

    unchecked = step()
    estimate = unchecked.explain().peak_bytes
    assert estimate < xla_peak(unchecked)
    with pytest.raises(ValueError, match="The compiler takes more memory"):
        step(memory_bytes=estimate)(np.ones((256, 64), "f4"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": None}, "takes a function"),
        ({"args": floats(4)}, "tuple of the function's arguments"),
        ({"mesh": 0}, "mesh"),
        ({"mesh": mesh_of(2, 2, 2, 2)}, "up to 3 mesh axes"),
        ({"memory_bytes": "16GiB"}, "memory_bytes"),
        ({"time_limit": 0}, "time_limit"),
        ({"recompute": "no"}, "recompute is True or False"),
        ({"in_attrs": ("S0",), "args": (floats(5),), "jax_compatible": True}, "JAX cannot express"),
        ({"in_attrs": ("S0", "S0")}, "does not fit args"),
        ({"in_attrs": ("S3",)}, "Leaf '0'"),
        ({"in_attrs": (attr(GRID, "S0,R"),)}, "puts it on the mesh"),
        ({"in_attrs": rs.Rules(LINE, {"y": "S0"})}, "'y' decides no argument.*: x"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rs.auto_parallel(**{"f": lambda x: x, "args": (floats(4),), "mesh": LINE} | changes)


def choose_together():
    """The second host has no time to search."""
    args = model(16, 32, 8)
    limits = {"time_limit": 1e-9} if jax.process_index() else {}
    step = chosen(args, GRID, options=SLOW, **limits)
    values = filled(args)
    assert_matches(step(*rs.reshard(values, step.in_attrs)), jax.jit(train)(*values))
    text = f"from host {jax.process_index()}" * (1 + 9 * jax.process_index())
    assert exchanged(text, hosts_of([GRID]), "a test") == ["from host 0", "from host 1" * 10]


@pytest.mark.slow
def test_all_hosts_end_with_the_same_layouts():
    run_workers(choose_together, processes=2, devices_each=2)


def test_a_weak_type_stays_weak_under_the_layouts_that_were_chosen():
    weights, scale = jnp.ones((8, 8), jnp.bfloat16), jnp.full((8, 8), 2.0)
    step = rs.auto_parallel(jnp.multiply, (weights, scale), LINE, options=SLOW)
    assert step(weights, scale).dtype == jnp.bfloat16
    assert step.explain().choice.gap == step.explain(weights, scale).choice.gap < 1


def test_a_static_argument_is_seen_as_it_is():
    def f(x, copies):
        return jnp.tile(x, (copies, 1))

    x = filled(floats(8, 4))
    step = rs.auto_parallel(f, (x, 2), LINE, static_argnums=1, options=SLOW)
    for copies in 2, 3:
        assert_matches(step(*rs.reshard((x, copies), step.in_attrs)), f(x, copies))


def test_a_plan_for_plain_jax_takes_and_returns_its_arrays_without_a_copy():
    values = filled(model(6, 20, 12))
    with pytest.raises(ValueError, match="jax_compatible=True"):
        _ = chosen(model(7, 7, 7), options=SLOW).in_shardings
    step = chosen(values, options=SLOW, jax_compatible=True)
    params, x = jax.device_put(values, step.in_shardings)
    assert not x.is_fully_replicated or not params[0]["up"].is_fully_replicated
    want, results = jax.jit(train)(params, x), step(params, x)
    assert params[0]["up"].is_deleted()
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(results, is_tensor))
    assert jax.tree.map(lambda x: x.sharding, results[0]) == step.in_shardings[0]
    assert_matches(results, want)


def test_the_batch_is_cut_although_its_first_reader_wants_all_of_it():
    def f(table, w, tokens):
        return jnp.tanh(table[tokens] @ w) @ w

    args = floats(1 << 18, 8192), floats(8192, 8192), jax.ShapeDtypeStruct((256, 4096), "int32")
    step = rs.auto_parallel(f, args, mesh_of(8), options=H100, in_attrs=("S1", None, None))
    assert str(step.in_attrs[2]) == "S0"
