"""Real processes over gloo. The functions that take no fixtures run in the workers."""

import itertools
import os
import signal
import time

import jax
import numpy as np
import pytest

import reshard as rs
from tests.cluster import HEARTBEAT_SECONDS, run_workers
from tests.support import FEWEST_BYTES, attr, counting, holdings, layouts, mesh_of

pytestmark = pytest.mark.slow


def check(tensor, whole):
    for process, index, _, _ in holdings(whole.shape, tensor.dist_attr):
        if jax.devices()[process].process_index != jax.process_index():
            with pytest.raises(ValueError, match="on another host"):
                tensor.local(process)
        elif not tensor.dist_attr.is_partial():
            np.testing.assert_array_equal(np.asarray(tensor.local(process)), whole[np.ix_(*index)])
    np.testing.assert_array_equal(tensor.numpy(), whole)


def own_terms(layout, whole):
    """Each process builds only its own terms: the value times its rank, counted from 1."""
    ids = layout.process_mesh.process_ids
    mine = [p for p in ids if jax.devices()[p].process_index == jax.process_index()]
    return rs.DistTensor.from_local({p: whole * (p + 1) for p in mine}, layout, whole.shape)


def make_every_move():
    line, square, whole = mesh_of(4), mesh_of(2, 2), counting(5, 6)
    for source, target in itertools.permutations(layouts(line, 2, ["P"]), 2):
        check(rs.DistTensor(whole, source).reshard(target), whole)
    check(rs.DistTensor(whole, attr(square, "S0,S1")).reshard("S1,S0", options=FEWEST_BYTES), whole)
    check(own_terms(attr(line, "P"), whole).reshard("P(max)"), 10 * whole)
    for algorithm in ("native", "circulant", "pipelined"):
        options = rs.Options(all_reduce=algorithm)
        check(own_terms(attr(line, "P(avg)"), whole).reshard("R", options=options), 2.5 * whole)
    holed = whole.copy()
    holed[0, 0] = np.nan if jax.process_index() == 1 else 1
    assert np.isnan(own_terms(attr(line, "P(max)"), holed).numpy()[0, 0])

    low, high = mesh_of(2), mesh_of(2, first=2)
    tensor = rs.DistTensor(whole, attr(square, "S0,P"))
    for layout in [(low, "S1"), (square, "S1,S0"), (high, "S0"), (high, "S1"), (low, "R")]:
        check(tensor := tensor.reshard(attr(*layout), donate=True), whole)
    check(tensor.reshard(attr(mesh_of(1, first=2), "R")), whole)

    large, options = counting(65, 64), rs.Options(max_scratch_bytes=8000)
    tree = rs.reshard({"large": large, "small": whole}, attr(low, "S0"))
    tree = rs.reshard(tree, attr(high, "S1"), options=options, donate=True)
    check(tree["large"], large)
    check(tree["small"], whole)
    assert rs.plan((8,), "float32", attr(low, "S0"), attr(high, "S0")).cross_host_bytes == 32


@pytest.mark.parametrize("processes", [2, 4])
def test_every_kind_of_move_works_between_processes(processes):
    workers = run_workers(make_every_move, processes, devices_each=4 // processes)
    assert [worker.status for worker in workers] == [0] * processes


def move_until_one_dies():
    tensor = rs.DistTensor(counting(8, 8), attr(mesh_of(jax.device_count()), "S0"))
    for number in itertools.count():
        tensor = tensor.reshard("S1").reshard("S0").block_until_ready()
        if number == 3 and jax.process_index() == 1:
            print(f"killed at {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("processes", [2, 4])
def test_a_killed_worker_ends_the_others_with_an_error(processes):
    workers = run_workers(move_until_one_dies, processes, check=False)
    killed_at = float(workers[1].output.rpartition("killed at ")[2].split()[0])
    assert all(worker.status for worker in workers)
    assert time.time() - killed_at < HEARTBEAT_SECONDS + 30
