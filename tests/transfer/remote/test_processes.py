"""A trainer of two processes pushes into a server of two, which shares no runtime with it."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from reshard.transfer.remote.connection import Connection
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
from tests.two_jobs import Notes, run_jobs

MESHES = [mesh_of(4), mesh_of(2, 2), mesh_of(3, first=1), rs.ProcessMesh([[3, 0], [1, 2]])]
SEEDS = range(6)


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


def address_in(notes, name):
    (address,) = set(notes.all_of(name))
    return address


def train_random_cases(notes):
    for seed in SEEDS:
        values, layouts, transform, _ = random_case(seed)
        sources = rs.reshard(values, layouts)
        with rs.Publisher(sources, transform=transform) as publisher:
            publisher.publish(sources)
            notes.leave(f"address-{seed}", publisher.address)
            notes.all_of(f"done-{seed}")


def serve_random_cases(notes):
    for seed in SEEDS:
        values, _, transform, targets = random_case(seed)
        wanted = jax.jit(transform)(jax.tree.map(jnp.asarray, values))
        with rs.Subscriber(address_in(notes, f"address-{seed}"), targets) as subscriber:
            for name, result in subscriber.pull().items():
                assert result.dist_attr == targets[name]
                assert_local_blocks_match(result, np.asarray(wanted[name]))
        notes.leave(f"done-{seed}")


LARGE = counting(600, 500)


def train_replicas_and_alone(notes):
    """First both hosts hold all of a tensor, and then the second has no device in the mesh."""
    for mesh, text in ((mesh_of(4), "R"), (mesh_of(2), "P")):
        with rs.Publisher(tensor := rs.DistTensor(LARGE, attr(mesh, text))) as publisher:
            publisher.publish(tensor)
            if mesh.size == 2 and jax.process_index() == 1:
                with pytest.raises(RuntimeError, match="Ask host 0"):
                    notes.leave(text, publisher.address)
                notes.leave(text)
            else:
                notes.leave(text, publisher.address)
            notes.all_of(f"done-{text}")


def serve_uneven_replicas_and_alone(notes):
    for text, mesh, layout in (
        ("R", mesh_of(2, 2), "R,S0(unit=7)"),
        ("P", mesh_of(2, first=2), "S1"),
    ):
        with rs.Subscriber(notes.all_of(text)[0], attr(mesh, layout)) as subscriber:
            assert_local_blocks_match(subscriber.pull(), LARGE)
        notes.leave(f"done-{text}")


def train_on_and_on(notes):
    with rs.Publisher(params(0, mesh_of(4))) as publisher:
        with pytest.raises(ValueError, match="disagree about the version"):
            publisher.publish(params(0, mesh_of(4)), version=jax.process_index())
        notes.leave("address", publisher.address)
        notes.all_of("ready")
        for version in range(20):
            publisher.publish(params(version, mesh_of(4)))
        notes.all_of("done")


def serve_replicas(notes):
    """Return the versions that this host has pulled."""
    layout, patch, received = attr(mesh_of(4), "R"), pytest.MonkeyPatch(), []
    with subscriber_of(address_in(notes, "address"), 60, layout) as subscriber:
        notes.leave("ready")
        weights, seen = None, []
        while subscriber.version != 19:
            weights = subscriber.pull(out=weights, newer_than=subscriber.version)
            seen.append(subscriber.version)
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
    notes.leave("done")
    return seen


def train(folder):
    train_random_cases(notes := Notes(folder, 2))
    train_replicas_and_alone(notes)
    train_on_and_on(notes)
    notes.leave("trainer")


def serve(folder):
    serve_random_cases(notes := Notes(folder, 2))
    serve_uneven_replicas_and_alone(notes)
    notes.leave("server", serve_replicas(notes))


@pytest.mark.slow
def test_all_hosts_of_a_server_get_the_values_of_one_version_or_all_fail():
    _, (first, second) = run_jobs(train, serve, processes=2, devices_each=2)
    assert first == second
