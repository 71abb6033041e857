"""Moves between real processes. The functions that take no fixtures run in the workers."""

import collections
import contextlib
import io
import json

import jax
import numpy as np
import pytest
from jax import lax

import reshard as rs
from reshard.cli import main
from tests.cluster import run_workers
from tests.support import attr, counting, mesh_of

pytestmark = pytest.mark.slow


def disagree():
    mesh, me, whole = mesh_of(jax.device_count()), jax.process_index() == 1, counting(8, 8)
    a, b = (rs.DistTensor(whole * n, attr(mesh, "S0")) for n in (1, 2))
    other = [rs.DistTensor(counting(8, n), attr(mesh, "S0")) for n in (4, 5)][me]
    filled = collections.OrderedDict([("a", a), ("b", b)][:: -1 if me else 1])
    exchange = rs.functions.ExchangeReshardFunction()
    for cause, call in {
        "which tensor is number 0: host 0 has 'a', and host 1 has 'b'": lambda: rs.reshard(
            filled, "R", donate=True
        ),
        "the number of tensors": lambda: rs.reshard([a, b][: 1 + me], "S1"),
        "the target of the tensor": lambda: a.reshard("S0" if me else "S1"),
        r"the type of the tensor.*\[8, 5\]": lambda: other.reshard("R"),
        "the option combine_count": lambda: a.reshard(
            "R", options=rs.Options(combine_count=1 + me)
        ),
        "the option topology": lambda: a.reshard(
            "R", options=rs.Options(topology=rs.Topology(latency=me))
        ),
        "the target of 'tensor 0": lambda: jax.jit(lambda t: rs.reshard([t], "R" if me else "S1"))(
            a
        ),
        "the target of the tensor: host 0 has S1": lambda: exchange.eval(a, "R" if me else "S1"),
    }.items():
        with pytest.raises(ValueError, match=f"The hosts disagree about {cause}"):
            call()
    registered = (
        rs.functions.register_reshard_function(exchange) if me else contextlib.nullcontext()
    )
    with registered, pytest.raises(ValueError, match="disagree about the reshard functions"):
        a.reshard("R")

    # Nothing was lost, and one host may read what it holds.
    gathered = rs.reshard({"a": a, "b": b}, "R")
    np.testing.assert_array_equal(b.numpy(), 2 * whole)
    if me:
        np.testing.assert_array_equal(gathered["a"].numpy(), whole)


@pytest.mark.parametrize("processes", [2, 4])
def test_hosts_that_disagree_all_raise_and_name_the_difference(processes):
    assert [worker.status for worker in run_workers(disagree, processes)] == [0] * processes


def cross_slow_links():
    options = rs.Options(topology=rs.Topology(latency=1e-4, host_bandwidth=1e5))
    whole, grid = counting(36, 40), mesh_of(6)
    for source, target, collective in [
        (attr(mesh_of(2), "S0"), attr(mesh_of(4, first=2), "R"), "relayed ppermute"),
        (attr(grid, "P"), attr(grid, "R"), "two-level all-reduce"),
        (attr(grid, "P(max)"), attr(grid, "S1"), "two-level reduce-scatter"),
        (attr(mesh_of(4), "S0"), attr(mesh_of(4), "S1"), "ppermute"),
    ]:
        plan = rs.plan(whole.shape, whole.dtype, source, target, options=options)
        assert collective in [step.collective for step in plan.steps], plan
        moved = rs.DistTensor(whole, source).reshard(target, options=options)
        np.testing.assert_array_equal(moved.numpy(), whole)

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["bench", "--json", "--size", "64KiB"]) == 0
    if jax.process_index() == 0:
        report = json.loads(printed.getvalue())
        assert report["machine"]["topology"]["host_bandwidth"] != rs.Topology().host_bandwidth
        assert {race["mesh"] for race in report["moves"]} == {"dp=3,tp=2"}


def test_relays_two_levels_and_the_bench_work_over_gloo():
    assert [worker.status for worker in run_workers(cross_slow_links, 3, devices_each=2)] == [0] * 3


def scatter_sums():
    mesh = mesh_of(2, 2, names=["a", "b"])
    target = attr(mesh, "S0,S0")
    for dtype, algorithm in ("float32", "auto"), ("bfloat16", "native"), ("int8", "native"):
        tensor, options = (
            rs.DistTensor(counting(8, 3, dtype=dtype), attr(mesh, "P,P")),
            rs.Options(all_reduce=algorithm),
        )
        move = jax.jit(lambda x, options=options: x.reshard(target, options=options))
        assert "reduce_scatter" not in move.lower(tensor).as_text()
        np.testing.assert_array_equal(move(tensor).numpy(), counting(8, 3, dtype=dtype))

    def own_rows(x):
        return lax.dynamic_slice_in_dim(lax.psum(x, "a"), 4 * lax.axis_index("a"), 4)

    mapped, tensor = (
        rs.local_map(own_rows, "S0,R"),
        rs.DistTensor(counting(8, 3), attr(mesh, "P,R")),
    )
    assert "reduce_scatter" not in jax.jit(mapped).lower(tensor).as_text()
    np.testing.assert_array_equal(mapped(tensor).numpy(), counting(8, 3))


def test_sums_are_scattered_without_the_collective_that_slows_gloo():
    run_workers(scatter_sums, processes=2, devices_each=2)


def move_without_waiting():
    mesh, wholes = mesh_of(jax.device_count()), [counting(4, 8), counting(256, 256)]
    chained, apart = (rs.DistTensor(whole, attr(mesh, "S0")) for whole in wholes)
    for turn in range(120):
        chained, gathered = chained.reshard(f"S{1 - turn % 2}"), apart.reshard("R")
    for tensor, whole in zip((chained, gathered), wholes, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), whole)


@pytest.mark.parametrize("devices_each", [1, 2])
def test_a_long_loop_of_moves_does_not_deadlock(devices_each):
    run_workers(move_without_waiting, 2, devices_each)


def move_behind_queued_work():
    """Devices 0 and 2 gather twice: as a column of the grid, and as a mesh of their own."""
    grid, line = mesh_of(2, 2, names=["hosts", "local"]), rs.ProcessMesh([0, 2], ["hosts"])
    first, second = counting(2, 8), -counting(2, 8)
    array = rs.DistTensor(first, attr(grid, "S0,R")).to_jax()
    on_line = rs.DistTensor(second, attr(line, "S0"))

    @jax.jit
    @jax.shard_map(
        mesh=array.sharding.mesh, in_specs=jax.P("hosts"), out_specs=jax.P(), check_vma=False
    )
    def gather_late(x):
        steps = 10_000_000 * (lax.axis_index("hosts") == 0)
        never = lax.fori_loop(0, steps, lambda _, y: lax.sin(y), lax.sin(x[0, 1])) > 2
        return lax.all_gather(x + never, "hosts", tiled=True)

    for count in (1, 1, 2, 2):
        users = gather_late(array)
        moved = rs.reshard([on_line] * count, "R")[0].to_jax().block_until_ready()
        assert users.is_ready()
        np.testing.assert_array_equal(np.asarray(users), first)
        np.testing.assert_array_equal(np.asarray(moved), second)


def test_a_move_on_one_device_of_each_host_does_not_overtake_earlier_programs():
    run_workers(move_behind_queued_work, processes=2, devices_each=2, seconds=60)
