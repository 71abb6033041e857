"""A trainer of two processes pushes into a server of two, which shares no runtime with it."""

import concurrent.futures
import random
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.transfer.remote.connection import Connection
from tests.cluster import run_workers
from tests.support import attr, counting, holdings, mesh_of
from tests.transfer.remote.support import (
    NAMES,
    SHAPE,
    assert_is_unreadable,
    in_the_middle,
    params,
    subscriber_of,
)
from tests.transfer.test_transforms import bits, random_layout, random_transform

MESHES = [mesh_of(4), mesh_of(2, 2), mesh_of(3, first=1), rs.ProcessMesh([[3, 0], [1, 2]])]
SEEDS = range(8)


def random_case(seed):
    """Every other case is large enough for replicas to share the pull out among them."""
    rng = random.Random(seed)
    sizes = [[3, 4, 8, 12, 26], [150, 162]][seed % 2]
    shape = tuple(rng.choice(sizes) for _ in range(2 if seed % 2 else rng.randint(1, 3)))
    values, transform = {name: bits(rng, shape) for name in "xy"}, random_transform(rng, shape)
    old, new = rng.choice(MESHES), rng.choice(MESHES)
    layouts = {name: random_layout(rng, old, shape) for name in values}
    results = jax.eval_shape(transform, values)
    targets = {name: random_layout(rng, new, x.shape) for name, x in results.items()}
    return values, layouts, transform, targets


def assert_local_blocks_match(tensor, whole):
    assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype)
    for process, index, _, _ in holdings(whole.shape, tensor.dist_attr):
        if jax.devices()[process].process_index == jax.process_index():
            assert np.asarray(tensor.local(process)).tobytes() == whole[np.ix_(*index)].tobytes()


def tell(folder, name, text=""):
    """Leave a note for the other job, under the number of this host."""
    (draft := Path(folder, f"{name}.{jax.process_index()}.draft")).write_text(text)
    draft.rename(draft.with_suffix(""))


def heard(folder, name):
    """Wait for that note from both hosts of the other job, which must say the same."""
    paths, deadline = [Path(folder, f"{name}.{n}") for n in range(2)], time.monotonic() + 150
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline and not Path(folder, "failed").exists(), name
        time.sleep(0.02)
    (text,) = {path.read_text() for path in paths}
    return text


def train_random_cases(folder):
    for seed in SEEDS:
        values, layouts, transform, _ = random_case(seed)
        sources = rs.reshard(values, layouts)
        with rs.Publisher(sources, transform=transform) as publisher:
            publisher.publish(sources)
            tell(folder, f"address-{seed}", publisher.address)
            heard(folder, f"done-{seed}")


def serve_random_cases(folder):
    for seed in SEEDS:
        values, _, transform, targets = random_case(seed)
        wanted = jax.jit(transform)(jax.tree.map(jnp.asarray, values))
        with rs.Subscriber(heard(folder, f"address-{seed}"), targets) as subscriber:
            for name, result in subscriber.pull().items():
                assert result.dist_attr == targets[name]
                assert_local_blocks_match(result, np.asarray(wanted[name]))
        tell(folder, f"done-{seed}")


def train_on_and_on(folder):
    with rs.Publisher(params(0, mesh_of(4))) as publisher:
        with pytest.raises(ValueError, match="disagree about the version"):
            publisher.publish(params(0, mesh_of(4)), version=jax.process_index())
        tell(folder, "address", publisher.address)
        heard(folder, "ready")
        for version in range(20):
            publisher.publish(params(version, mesh_of(4)))
        heard(folder, "done")


def serve_replicas(folder):
    layout, patch, received = attr(mesh_of(4), "R"), pytest.MonkeyPatch(), []
    with subscriber_of(heard(folder, "address"), 60, layout) as subscriber:
        tell(folder, "ready")
        weights = None
        while subscriber.version != 19:
            weights = subscriber.pull(out=weights, newer_than=subscriber.version)
            for tensor in weights.values():
                assert_local_blocks_match(tensor, counting(*SHAPE) + subscriber.version)

        def lose_the_link():
            if jax.process_index() == 1:
                raise ConnectionError("The link of one host is down.")

        in_the_middle(patch, lose_the_link)
        with pytest.raises(ConnectionError, match="one host is down"):
            subscriber.pull(out=weights)
        assert_is_unreadable(weights)

        finish = Connection.finish
        patch.setattr(Connection, "finish", lambda *a: received.append(finish(*a)) or received[-1])
        for tensor in subscriber.pull(out=weights).values():
            assert_local_blocks_match(tensor, counting(*SHAPE) + 19)
        patch.undo()
        assert sum(data.size for data in received) == len(NAMES) * counting(*SHAPE).nbytes // 2
    tell(folder, "done")


def train(folder):
    train_random_cases(folder)
    train_on_and_on(folder)


def serve(folder):
    serve_random_cases(folder)
    serve_replicas(folder)


@pytest.mark.slow
def test_all_hosts_of_a_server_get_the_values_of_one_version_or_all_fail(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(run_workers, job, 2, 2, [str(tmp_path)]) for job in (train, serve)]
        for job in concurrent.futures.as_completed(jobs):
            if job.exception():
                (tmp_path / "failed").touch()
            job.result()
