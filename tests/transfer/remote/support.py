"""A small model whose every element tells its version, and ways to act in the middle of a pull."""

import itertools
import os
import signal
import sys

import numpy as np
import pytest

import reshard as rs
from reshard.transfer.remote.connection import Connection
from tests.support import assert_every_block_matches, attr, counting, mesh_of

NAMES, SHAPE = "abcdefgh", (256, 256)
IN_MANY_ROUNDS = 1 << 19
"""A memory limit under which a tensor is a round of its own, and is written once it has come."""


def params(version, mesh=None):
    layout = attr(mesh or mesh_of(2), "S0")
    return {name: rs.DistTensor(counting(*SHAPE) + version, layout) for name in NAMES}


def subscriber_of(address, timeout=20, layout=None):
    options = rs.Options(max_scratch_bytes=IN_MANY_ROUNDS)
    return rs.Subscriber(
        address, layout or attr(mesh_of(3), "S1"), options=options, timeout=timeout
    )


def assert_is_version(weights, version):
    for name in NAMES:
        assert_every_block_matches(weights[name], counting(*SHAPE) + version)


def assert_is_unreadable(weights):
    for tensor in weights.values():
        with pytest.raises(RuntimeError, match="failed part-way"):
            np.asarray(tensor)


def in_the_middle(monkeypatch, act, after=2):
    """Call `act` once, when a pull has written some tensors and has not yet asked for the last."""
    calls, finish = itertools.count(), Connection.finish

    def watched(*arguments):
        if next(calls) == after:
            act()
        return finish(*arguments)

    monkeypatch.setattr(Connection, "finish", watched)


def train():
    """Publish each version that is read from the input."""
    with rs.Publisher(params(0)) as publisher:
        print(publisher.address, flush=True)
        for version in map(int, sys.stdin):
            publisher.publish(params(version), version=version)


def serve_and_stall():
    def stall():
        print("stalling", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)

    in_the_middle(pytest.MonkeyPatch(), stall)
    subscriber_of(sys.stdin.readline()).pull()


if __name__ == "__main__":
    rs.simulate_devices(3)
    globals()[sys.argv[1]]()
