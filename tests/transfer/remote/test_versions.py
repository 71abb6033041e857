"""A pull gives one whole version, whatever the trainer and other servers do meanwhile."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
import time
import weakref

import jax
import numpy as np
import pytest

import reshard as rs
from reshard.transfer.remote import versions
from reshard.transfer.remote.channel import VersionDroppedError
from reshard.transfer.remote.snapshot import SnapshotMaker
from tests.cluster import ROOT
from tests.support import attr, mesh_of
from tests.transfer.remote.support import (
    assert_is_unreadable,
    assert_is_version,
    in_the_middle,
    params,
    subscriber_of,
)


@pytest.fixture
def publisher():
    with rs.Publisher(params(0)) as publisher:
        yield publisher


@pytest.fixture
def subscriber(publisher):
    with subscriber_of(publisher.address) as subscriber:
        yield subscriber


@pytest.fixture
def snapshots_alive(monkeypatch):
    """A function that counts the snapshots whose memory has not been freed."""
    made, blocks = [], SnapshotMaker.blocks

    def watched(*arguments):
        result = blocks(*arguments)
        made.append(weakref.ref(result[0, 0]))
        return result

    def count():
        gc.collect()
        return sum(reference() is not None for reference in made)

    monkeypatch.setattr(SnapshotMaker, "blocks", watched)
    return count


@contextlib.contextmanager
def other_job(role):
    command = [sys.executable, "-m", "tests.transfer.remote.support", role]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, cwd=ROOT) as job:
        try:
            yield job
        finally:
            job.kill()


def test_a_pull_gives_the_newest_version_as_it_was_when_published(publisher, subscriber):
    assert (publisher.version, subscriber.version, subscriber.newest_version()) == (None,) * 3
    publisher.publish(params(0))
    publisher.publish(latest := params(7), version=np.int32(7))
    jax.jit(lambda tree: jax.tree.map(lambda x: -x, tree), donate_argnums=0)(latest)
    assert subscriber.newest_version() == 7
    assert_is_version(subscriber.pull(), 7)
    publisher.publish(params(8))
    assert (publisher.version, subscriber.version) == (8, 7)
    with pytest.raises(ValueError, match="Version 8 is not newer than 8"):
        publisher.publish(params(0), version=8)


def test_a_pull_waits_for_a_newer_version_and_a_timeout_leaves_out_alone(publisher, subscriber):
    with pytest.raises(TimeoutError, match=r"No version was published within 0\.5 seconds"):
        subscriber.pull(timeout=0.5)
    publisher.publish(params(1), version=1)
    weights = subscriber.pull()
    with pytest.raises(TimeoutError, match="No version newer than 1"):
        subscriber.pull(out=weights, newer_than=subscriber.version, timeout=0.5)
    assert_is_version(weights, subscriber.version)
    (later := threading.Timer(0.2, publisher.publish, [params(2)])).start()
    assert_is_version(subscriber.pull(out=weights, newer_than=subscriber.version), 2)
    later.join()


def test_versions_published_during_a_pull_do_not_mix_into_it(
    snapshots_alive, publisher, subscriber, monkeypatch
):
    def go_on():
        for version in range(2, 7):
            publisher.publish(params(version))
        assert snapshots_alive() == 2

    publisher.publish(params(1), version=1)
    in_the_middle(monkeypatch, go_on)
    assert_is_version(weights := subscriber.pull(), 1)
    assert (subscriber.version, snapshots_alive()) == (1, 1)
    assert_is_version(subscriber.pull(out=weights), 6)
    publisher.close()
    assert snapshots_alive() == 0


def test_a_pull_whose_version_is_dropped_starts_again(publisher, subscriber, monkeypatch):
    publisher.publish(params(1), version=1)
    weights = subscriber.pull()
    publisher.publish(params(2))
    monkeypatch.setattr(versions, "MAX_OLD_VERSIONS", 0)
    in_the_middle(monkeypatch, lambda: publisher.publish(params(3)))
    assert_is_version(subscriber.pull(out=weights), 3)
    assert subscriber.version == 3


def test_of_too_many_old_versions_the_stalled_and_then_the_youngest_are_dropped(monkeypatch):
    store, now = versions.Versions(), [0.0]
    monkeypatch.setattr(versions.time, "monotonic", lambda: now[0])
    for version in range(4):
        store.add(version, f"snapshot {version}")
        store.hold(f"reader {version}", version, seconds=0)
    assert store.kept == [0, 1, 3]
    with pytest.raises(VersionDroppedError, match="Version 2"):
        store.held_by("reader 2")
    now[0] += versions.STALL_SECONDS + 1
    assert [store.held_by(f"reader {n}") for n in (1, 3)] == ["snapshot 1", "snapshot 3"]
    store.add(4, "snapshot 4")
    assert store.kept == [1, 3, 4]


def test_several_servers_pull_whole_versions_while_the_trainer_goes_on(publisher):
    seen, trees = {}, [params(version) for version in range(12)]

    def serve(text):
        with subscriber_of(publisher.address, layout=attr(mesh_of(2, first=4), text)) as subscriber:
            weights = None
            while subscriber.version != len(trees) - 1:
                weights = subscriber.pull(out=weights, newer_than=subscriber.version)
                assert_is_version(weights, subscriber.version)
            seen[text] = subscriber.version

    servers = [threading.Thread(target=serve, args=[text]) for text in ("S0", "S1", "R")]
    for server in servers:
        server.start()
    for tree in trees:
        publisher.publish(tree)
        time.sleep(0.05)
    for server in servers:
        server.join()
    assert seen == {"S0": 11, "S1": 11, "R": 11}


@pytest.mark.slow
def test_a_server_that_stalls_and_dies_in_a_pull_holds_up_nobody(
    snapshots_alive, publisher, subscriber
):
    publisher.publish(params(1), version=1)
    with other_job("serve_and_stall") as server:
        print(publisher.address, file=server.stdin, flush=True)
        assert server.stdout.readline() == "stalling\n"
        for version in (2, 3):
            publisher.publish(params(version))
            assert_is_version(subscriber.pull(), version)
        assert snapshots_alive() == 2
    for _ in range(200):
        if snapshots_alive() == 1:
            break
        time.sleep(0.05)
    assert snapshots_alive() == 1
    publisher.publish(params(4))
    assert_is_version(subscriber.pull(), 4)


@pytest.mark.slow
def test_a_trainer_that_stalls_or_dies_in_a_pull_leaves_no_mixture(publisher, monkeypatch):
    with other_job("train") as trainer, subscriber_of(trainer.stdout.readline()) as subscriber:
        print(1, file=trainer.stdin, flush=True)
        weights, spare = subscriber.pull(), subscriber.pull()
        print(2, file=trainer.stdin, flush=True)

        in_the_middle(monkeypatch, lambda: trainer.send_signal(signal.SIGSTOP))
        with pytest.raises(TimeoutError, match="within the timeout"):
            subscriber.pull(out=weights, newer_than=1, timeout=2)
        assert_is_unreadable(weights)
        assert subscriber.version is None
        trainer.send_signal(signal.SIGCONT)
        assert_is_version(subscriber.pull(out=weights), 2)

        in_the_middle(monkeypatch, lambda: (trainer.kill(), trainer.wait()))
        with pytest.raises(ConnectionError, match=r"The publisher at 127\.0\.0\.1") as failure:
            subscriber.pull(out=weights)
        assert "cannot be read" in failure.value.__notes__[0]
        assert_is_unreadable(weights)
        with pytest.raises(ConnectionError, match="Cannot reach"):
            subscriber.pull(out=spare)
        assert_is_version(spare, 1)

    publisher.publish(params(3))
    with subscriber_of(publisher.address) as subscriber:
        assert_is_version(subscriber.pull(out=weights), 3)


def test_jax_arrays_of_a_failed_pull_are_deleted_and_can_be_lent_again(publisher, monkeypatch):
    publisher.publish(params(1))
    with subscriber_of(publisher.address, layout=jax.devices()[3]) as subscriber:
        weights = subscriber.pull()
        in_the_middle(monkeypatch, publisher.close)
        with pytest.raises(ConnectionError):
            subscriber.pull(out=weights)
    assert all(x.is_deleted() for x in weights.values())
    with rs.Publisher(latest := params(2)) as restarted:
        restarted.publish(latest)
        with subscriber_of(restarted.address, layout=jax.devices()[3]) as subscriber:
            np.testing.assert_array_equal(subscriber.pull(out=weights)["h"], latest["h"].numpy())
