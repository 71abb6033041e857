"""What `auto_parallel` recomputes, and how many microbatches it chooses."""

import functools
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import reshard as rs
from tests.partitioner.test_memory import xla_peak
from tests.support import mesh_of
from tests.transforms.steps import (
    MIXERS,
    assert_matches,
    filled,
    floats,
    in_parts,
    least_memory,
    random_model,
    training,
)

LINE = mesh_of(2, names=["x"])
H100 = rs.Options(machine=rs.Machine.named("h100"))


def chosen(f, args, mesh=LINE, **settings):
    return rs.auto_parallel(
        f, args, mesh, out_attrs=(rs.like(0), None), donate_argnums=0, **settings
    )


def mlps(layers, is_stacked, width=32, rows=2048, wrap=lambda layer: layer):
    def layer(x, w):
        return x + jax.nn.gelu(x @ w["up"]) @ w["down"], None

    def loss(params, x):
        if is_stacked:
            return jnp.square(lax.scan(wrap(layer), x, params)[0]).mean()
        return jnp.square(functools.reduce(lambda x, w: wrap(layer)(x, w)[0], params, x)).mean()

    lead = (layers,) * is_stacked
    one = {"up": floats(*lead, width, 4 * width), "down": floats(*lead, 4 * width, width)}
    return loss, (one if is_stacked else [one] * layers, floats(rows, width))


def recomputed(step, by="auto_parallel"):
    return {entry.op for entry in step.explain().recomputed if entry.by == by}


@pytest.mark.parametrize("seed", range(len(MIXERS)))
def test_a_random_program_under_a_random_budget_equals_one_device(seed, tmp_path):
    loss, args = random_model(seed, layers=4, is_stacked=seed % 2, rows=32)
    f = in_parts(loss, 2) if seed % 3 == 0 else training(loss)
    # The estimate alone decides for a machine that is not at hand, so nothing else is compiled.
    cpu = rs.Machine.named("cpu")
    options = rs.Options(machine=rs.Machine(backend="tpu", chip="cpu", topology=cpu.topology))
    choose = functools.partial(chosen, f, args, options=options)
    least, most = least_memory(choose), choose(recompute=False).explain().peak_bytes
    by_layouts_alone = least_memory(functools.partial(choose, recompute=False))
    assert least < 0.8 * most and least < by_layouts_alone
    budget = random.Random(seed).randint(least, (least + by_layouts_alone) // 2)
    step = choose(memory_bytes=budget)
    assert step.explain().peak_bytes <= budget and recomputed(step)
    step.save_plan(path := tmp_path / "plan.json")
    # Without its digest, each layout in the plan has to be proved right.
    path.write_text(path.read_text().replace('"digest": "', '"digest": "0'))
    step = choose(plan=path)
    assert_matches(step(*rs.reshard(args, step.in_attrs)), jax.jit(f)(*args))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_spare_memory_buys_time_and_matmuls_are_recomputed_last(is_stacked):
    loss, args = mlps(8, is_stacked, width=256, rows=1024)
    choose = functools.partial(
        chosen, training(loss), args, options=rs.Options(machine=rs.Machine.named("cpu", flops=2e9))
    )
    steps = [free := choose()]
    steps += [
        choose(memory_bytes=int(free.explain().peak_bytes * n))
        for n in (0.65, 0.3 if is_stacked else 0.42)
    ]
    assert ["dot_general" in recomputed(step) for step in steps] == [False, False, True]
    assert [bool(recomputed(step)) for step in steps] == [False, True, True]
    seconds = [step.explain().seconds for step in steps]
    assert seconds == sorted(set(seconds))
    assert xla_peak(steps[-1]) <= steps[-1].explain().memory_bytes
    with pytest.raises(ValueError, match="recompute=True"):
        choose(memory_bytes=steps[-1].explain().memory_bytes, recompute=False)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_what_a_checkpoint_policy_keeps_stays_kept(is_stacked):
    policy = jax.checkpoint_policies.dots_saveable
    wrap = functools.partial(jax.checkpoint, policy=policy, prevent_cse=not is_stacked)
    loss, args = mlps(4, is_stacked, wrap=wrap)
    choose = functools.partial(chosen, training(loss), args)
    step = choose(memory_bytes=least_memory(choose))
    assert "tanh" in recomputed(step, "jax.checkpoint")
    assert "dot_general" not in recomputed(step)


def test_a_side_effect_runs_once():
    seen = []

    def noted(layer):
        return lambda x, w: jax.debug.callback(lambda _: seen.append(1), x[0, 0]) or layer(x, w)

    loss, args = mlps(4, True, wrap=noted)
    choose = functools.partial(chosen, training(loss), args)
    step = choose(memory_bytes=least_memory(choose))
    jax.block_until_ready(step(*filled(args)))
    jax.effects_barrier()
    assert recomputed(step) and len(seen) == 4


@pytest.mark.parametrize("is_stacked", [False, True])
def test_what_cannot_be_recomputed_waits_in_host_memory_last_of_all(is_stacked):
    loss, args = mlps(12, is_stacked, width=8, rows=1 << 16)
    choose = functools.partial(chosen, training(loss), args, options=H100)
    step = choose(memory_bytes=(least := least_memory(choose)))
    assert step.explain().offloaded
    assert not choose(memory_bytes=3 * least).explain().offloaded
    values = filled(args)
    assert_matches(step(*values), jax.jit(training(loss))(*values))


def test_the_fewest_microbatches_are_chosen_that_the_budget_asks_for():
    loss, args = mlps(2, True, rows=4096)
    choose = functools.partial(chosen, in_parts(loss), args)
    free = choose().explain()
    step = choose(memory_bytes=free.peak_bytes // 6)
    assert free.choice.microbatches == 1 and 4 <= step.explain().choice.microbatches <= 32
    assert xla_peak(step) <= free.peak_bytes // 6
    for rows in 4096, 6006:  # Other rows get a count of their own, within the same budget.
        values = filled((args[0], floats(rows, 32)))
        params, _ = results = step(*rs.reshard(values, step.in_attrs))
        assert step.explain(*values).peak_bytes <= free.peak_bytes // 6
        assert {name: x.dist_attr for name, x in params.items()} == step.in_attrs[0]
        assert_matches(results, jax.jit(training(loss))(*values))


def test_a_model_in_bfloat16_keeps_to_its_budget_by_the_count_of_the_compiler():
    loss, args = mlps(4, False, width=128, rows=512)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), args)
    budget = int(0.8 * xla_peak(chosen(training(loss), args)))
    assert xla_peak(chosen(training(loss), args, memory_bytes=budget)) <= budget


def test_two_gradients_in_a_row_are_both_recomputed():
    loss, args = mlps(4, False)

    def twice(params, x):
        return training(loss)(training(loss)(params, x)[0], x)

    choose = functools.partial(chosen, twice, args)
    step = choose(memory_bytes=int(0.55 * choose().explain().peak_bytes))
    values = filled(args)
    assert_matches(step(*values), jax.jit(twice)(*values))


def test_a_layer_is_recomputed_only_when_its_gradient_comes_although_it_ends_in_a_mask():
    def masked(layer):
        return lambda x, w: (x + jnp.where(x > 0, layer(x, w)[0], 0), None)

    models = mlps(8, False), mlps(8, False, wrap=masked)
    plain, with_masks = (
        least_memory(functools.partial(chosen, training(loss), args, time_limit=1e-3))
        for loss, args in models
    )
    assert with_masks < 1.25 * plain


def test_a_scan_that_casts_its_weights_can_be_planned_in_stages():
    def layer(x, w):
        return jnp.tanh(x @ w.astype(x.dtype).T), None

    def loss(weights, x):
        return lax.scan(layer, x, weights)[0].astype(jnp.float32).mean()

    args = floats(4, 32, 32), jax.ShapeDtypeStruct((64, 32), jnp.bfloat16)
    assert len(chosen(in_parts(loss, 4), args, 2, stages=2).stages) == 2
