"""In a TPU slice, a message takes longer the further it goes and the more share its links."""

import collections

import numpy as np
import pytest

import reshard as rs
from reshard.hardware.torus import torus_of
from tests.support import attr

TPU = rs.Options(machine=rs.Machine.named("tpu-v5e"))


def walk(torus, sender, receiver):
    """Yield the links on a message's way, as a chip, an axis and a direction."""
    at = [*torus.places[sender]]
    for axis, (length, end) in enumerate(zip(torus.shape, torus.places[receiver], strict=True)):
        while at[axis] != end:
            is_forward = (end - at[axis]) % 16 < 8 if length == 16 else end > at[axis]
            yield (*at, axis, is_forward)
            at[axis] = (at[axis] + (1 if is_forward else -1)) % length


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("chips", [8, 64, 128, 256])
def test_the_load_of_messages_is_that_of_walking_each(chips, seed):
    torus, receivers = torus_of(np.arange(chips)), np.random.default_rng(seed).permutation(chips)
    ways = [[*walk(torus, *ends)] for ends in enumerate(receivers)]
    busiest = max(collections.Counter(link for way in ways for link in way).values())
    load = torus.between(np.arange(chips), receivers, np.full(chips, 100))
    assert load == (max(map(len, ways)), 4 * busiest)  # A link has a quarter of a chip's rate.


@pytest.mark.parametrize(("chips", "last", "hops"), [(16, 3, 3), (64, 7, 7), (256, 15, 1)])
def test_only_an_axis_of_16_wraps_around(chips, last, hops):
    load = torus_of(np.arange(chips)).between(np.array([0]), np.array([last]), np.ones(1))
    assert load.hops == hops


@pytest.mark.parametrize(
    ("members", "hops", "slowdown"),
    [(range(8), 7, 4), (range(0, 8, 2), 6, 8), (range(16), 8, 2), (range(256), 16, 1)],
    ids=["a line", "every other chip", "a ring", "the whole slice"],
)
def test_a_gather_has_the_links_among_its_members(members, hops, slowdown):
    assert torus_of(np.arange(256)).in_groups(np.array(members), False) == (hops, slowdown)


@pytest.mark.parametrize("size", [64, 1 << 26], ids=["latency", "bandwidth"])
def test_a_plan_among_neighbours_is_quicker_than_among_distant_chips(size):
    def seconds(processes):
        source = attr(rs.ProcessMesh(processes), "S0")
        return rs.plan((size,), "float32", source, "R", options=TPU).seconds

    assert seconds([60, 61, 62, 63]) < 0.9 * seconds([57, 59, 61, 63])
