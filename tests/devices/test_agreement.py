"""Hosts that differ get an error, never each other's data. These functions run in the workers."""

import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils

import reshard as rs
from tests.cluster import run_workers
from tests.support import attr, before_each_send, counting, mesh_of

pytestmark = pytest.mark.slow
ONE_BY_ONE = rs.Options(combine_count=0)


def refused(subject, call, *arguments):
    with pytest.raises(ValueError, match=f"The hosts disagree about .*{subject}"):
        call(*arguments)


def repeat_calls_in_another_order():
    me, rows = jax.process_index(), attr(mesh_of(2), "S0")
    whole = attr(rows.process_mesh, "R")
    trees = [{name: rs.DistTensor(counting(4) * n, rows)} for n, name in enumerate("ab")]
    steps = [rs.spmd(lambda x, k=k: x.sum() * k) for k in (2.0, 3.0)]
    pushes = [rs.Transfer(trees[1], whole) for _ in range(2)]
    for number in (0, 1):
        rs.reshard(trees[number], "R"), steps[number](trees[1]["b"]), pushes[number](trees[1])

    refused("which tensor is number 0", rs.reshard, trees[me], "R")
    refused("operation", steps[me], trees[1]["b"])
    refused("which Transfer", pushes[me], trees[1])
    refused("which Transfer", [pushes[0], rs.Transfer(trees[1], whole)][me], trees[1])
    refused("the call", [lambda: rs.reshard(trees[0], "R"), lambda: steps[0](trees[1]["b"])][me])
    refused("the type", rs.reshard, [trees[1], {"b": rs.DistTensor(counting(9), rows)}][me], "R")
    # Many rounds later, when the first have been cleared away, the hosts are still in step.
    scaled = rs.spmd(lambda x, k: x.sum() * k)
    for number in range(150):
        assert float(steps[0](trees[1]["b"])) == 20
        assert float(scaled(trees[1]["b"], number)) == 10 * number


def repeat_a_call_late():
    """A host that misses the quick check of a repeated call meets the others all the same."""
    tensor = rs.DistTensor(counting(6), attr(mesh_of(2), "S0"))
    for delay in (0, 2, 0, 0):
        time.sleep(delay * jax.process_index())
        np.testing.assert_array_equal(tensor.reshard("R").numpy(), counting(6))


def give_values_that_differ():
    me, rows = jax.process_index(), attr(mesh_of(2), "S0")
    own, tensor = counting(4, 3), rs.DistTensor(counting(4, 3), rows)
    own[-1, -1] = me
    whole = attr(rows.process_mesh, "R")
    sharding = tensor.reshard("R").to_jax().sharding
    for value in own, jnp.asarray(own), np.asfortranarray(own).astype("bfloat16"):
        refused("the value of the tensor", rs.DistTensor, value, rows)
        refused("the value of 'w'", rs.reshard, {"v": counting(2), "w": value}, whole)
        refused("the value of", rs.reshard, value, sharding)
    refused("the value of", rs.reshard, jax.random.key(me), whole)
    refused("the value of argument 1", rs.spmd(jnp.add), tensor, own)
    refused("the value of argument 1", rs.spmd(lambda x, _: x), tensor, jax.random.key(me))
    refused("the value of argument 1", rs.local_map(lambda x, k: x * k, "S0"), tensor, me)
    refused("the value of argument", lambda: tensor * (2.0 + me))
    closed, counter = jnp.asarray(own), {"step": np.int32(me)}
    refused("closes over", rs.spmd(lambda x: x + closed), tensor)
    refused("the value of 'step'", rs.Transfer(counter, whole), counter)
    with pytest.raises(ValueError, match="Processes 0 and 1 are replicas"):
        rs.DistTensor.from_local({me: own}, whole, own.shape)

    scale = jnp.full(3, 2.0 + me)
    for transform in (
        lambda x: x * scale,
        lambda x: lax.fori_loop(0, 2, lambda _, y: y * (2.0 + me), x),
        lambda x: lax.cond(x[0, 0] > 0, lambda y: y * scale, jnp.sin, x),
        lambda x: lax.while_loop(lambda y: y[0, 0] < 9, [jnp.exp, jnp.cosh][me], x),
    ):
        refused("operation", rs.Transfer(tensor, rows, transform=transform), tensor)

    # The same numbers pass, however they lie in memory, and so do blocks of each host's own.
    same = [np.ascontiguousarray, np.asfortranarray][me](counting(4, 3))
    np.testing.assert_array_equal(rs.DistTensor(same, whole).numpy(), counting(4, 3))
    batch = rs.DistTensor.from_local({me: np.float32([me])}, rows, (2,))
    assert batch.numpy().tolist() == [0, 1]


def log_on_one_host():
    loss = rs.spmd(jnp.mean)(rs.DistTensor(counting(8), attr(mesh_of(2), "S0")))
    if jax.process_index() == 0:
        assert (float(loss), f"{loss * 2:.1f}", bool(loss > 4)) == (4.5, "9.0", True)
        assert float(jnp.square(loss)) == 20.25
    elsewhere = loss.reshard(attr(mesh_of(1), "R"))
    if jax.process_index() == 0:
        assert elsewhere.item() == 4.5
    else:
        with pytest.raises(ValueError, match=r"Read it on one of the hosts \[0\]"):
            float(elsewhere)


def wait_for_a_host_that_does_not_come():
    tensor = rs.DistTensor(counting(4), attr(mesh_of(2), "S0"))
    if jax.process_index() == 0:
        os.environ["RESHARD_TIMEOUT_SECONDS"] = "1"
        with pytest.raises(TimeoutError, match=r"Hosts \[1\] did not make this call within 1 s"):
            tensor.reshard("R")
        del os.environ["RESHARD_TIMEOUT_SECONDS"]
    multihost_utils.sync_global_devices("given up")
    np.testing.assert_array_equal(tensor.reshard("S0").numpy(), counting(4))


def pushing():
    def weights(first):
        values = [np.full((4, 8), first + n, "float32") for n in range(6)]
        return rs.reshard(values, attr(mesh_of(1), "R"))

    push = rs.Transfer(weights(0), attr(mesh_of(1, first=1), "R"), options=ONE_BY_ONE)
    return push, push(weights(0)), weights(100)


def on_the_trainers_third_batch(action):
    """Make host 0 do `action` in the middle of a push. Return the patch that does so."""
    patch, is_trainer = pytest.MonkeyPatch(), jax.process_index() == 0
    before_each_send(patch, lambda number, _: number == 2 and is_trainer and action())
    return patch


def interrupt_a_push():
    def press_ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    push, served, new = pushing()
    patch = on_the_trainers_third_batch(press_ctrl_c)
    with pytest.raises([KeyboardInterrupt, RuntimeError][jax.process_index()]) as failure:
        push(new, out=served)
    patch.undo()
    assert jax.process_index() == 0 or "Host 0 was interrupted" in str(failure.value)
    served = push(new, out=failure.value.tree)
    assert [tensor.numpy()[0, 0] for tensor in served] == [*range(100, 106)]


def disagree_in_every_way():
    repeat_calls_in_another_order()
    repeat_a_call_late()
    give_values_that_differ()
    log_on_one_host()
    wait_for_a_host_that_does_not_come()
    interrupt_a_push()


def test_hosts_that_differ_raise_and_can_go_on():
    run_workers(disagree_in_every_way, processes=2)


def fail_in_a_push():
    def run_out_of_memory():
        raise MemoryError

    push, served, new = pushing()
    on_the_trainers_third_batch(run_out_of_memory)
    if jax.process_index() == 0:
        with pytest.raises(MemoryError):
            push(new, out=served)
        os.environ["RESHARD_TIMEOUT_SECONDS"] = "8"
        with pytest.raises(TimeoutError):
            push(new)
    else:
        with pytest.raises(RuntimeError, match=r"Host 0 raised MemoryError.*Restart"):
            push(new, out=served)
        with pytest.raises(RuntimeError, match="failed part-way"):
            served[0].local(1)
        with pytest.raises(RuntimeError, match="Restart"):
            push(new, out=served)
    print("raised as it should", flush=True)
    os._exit(0)  # The server's device still waits for the rest of the push.


def test_a_host_that_fails_part_way_leaves_no_other_waiting_or_reading_a_mixture():
    for worker in run_workers(fail_in_a_push, processes=2, check=False):
        assert "raised as it should" in worker.output, worker.output
