"""Pipelines on real processes: their values, and a stage that fails or dies."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.pipelines.execution import Execution
from tests.cluster import run_workers
from tests.pipelines.cases import OUT, check_random_case
from tests.pipelines.test_pipelines import PAIR, STACK, scanned
from tests.support import attr
from tests.transforms.steps import assert_matches, in_parts

pytestmark = pytest.mark.slow


def random_cases(*seeds):
    for seed in seeds:
        check_random_case(seed)


@pytest.mark.parametrize(("processes", "devices", "seeds"), [(2, 2, [2, 7]), (4, 1, [3, 5])])
def test_a_random_model_on_random_stages_equals_one_device(processes, devices, seeds):
    run_workers(random_cases, processes, devices, seeds)


def own_stages_only():
    compiled, real = [], Execution._compiled  # noqa: SLF001
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Execution,
            "_compiled",
            lambda self, task: compiled.append(task.stage) or real(self, task),
        )
        f = in_parts(scanned)
        step = rs.auto_parallel(f, STACK, 2, stages=2, out_attrs=OUT, memory_bytes=1 << 20)
        _, value = step(*rs.reshard(STACK, step.in_attrs))
    assert {*compiled} == {jax.process_index()}
    assert_matches(value, jax.jit(f)(*STACK)[1])


def test_a_host_compiles_only_its_own_stage_of_a_chosen_pipeline():
    run_workers(own_stages_only, 2)


def kept_result():
    def train(w, x):
        grads = rs.microbatched(jax.grad(lambda w, x: (x @ w[0] @ w[1]).sum()), 2)(w, x)
        return jax.tree.map(jnp.subtract, w, grads), grads

    whole, x = [np.eye(2, dtype="f4")] * 2, np.ones((2, 2), "f4")
    step = rs.pipeline(train, PAIR, (rs.like(0), rs.like(0)), donate_argnums=0)
    w, grads = step([rs.DistTensor(one, attr(PAIR[n], "R")) for n, one in enumerate(whole)], x)
    step(w, x)
    assert_matches(grads, jax.jit(train)(whole, x)[1])


def test_a_result_on_another_host_outlives_the_donation_of_an_equal_one():
    run_workers(kept_result, 2)


def failing(how):
    """The second stage fails in the middle of the second step."""
    calls = []

    def fail(x):
        calls.append(1)
        if len(calls) == 6:
            os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else 1 / 0
        return np.float32(1)

    def loss(w, x):
        value = scanned(w, x)
        return value * jax.pure_callback(
            fail, jax.ShapeDtypeStruct((), jnp.float32), jax.lax.stop_gradient(value)
        )

    step = rs.pipeline(in_parts(loss, 4), PAIR, OUT, donate_argnums=0)
    w, _ = step(rs.DistTensor(STACK[0], attr(PAIR, "S0")), STACK[1])
    with pytest.raises((RuntimeError, ValueError)) as error:
        step(w, STACK[1])
    with pytest.raises((RuntimeError, ValueError), match=r"deleted|donated"):
        w.local(jax.process_index())
    print("raised:", error.value, flush=True)
    os._exit(0)  # JAX would wait for a host whose collectives are out of step.


@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_stage_that_fails_ends_the_other_with_an_error_and_leaves_no_state(how):
    first, _ = run_workers(failing, 2, arguments=[how], check=False, seconds=90)
    assert "raised:" in first.output, first.output
