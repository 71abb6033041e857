"""Transfers between separate devices, where only the collectives run on both meshes."""

import jax
import numpy as np
import pytest

import reshard as rs
from reshard.runtime.shipment import Shipment
from tests.support import assert_every_block_matches, attr, mesh_of, random_tensor

LINE, GRID, OTHER_GRID = mesh_of(3), mesh_of(2, 2), mesh_of(2, 2, first=4)


@pytest.fixture
def parcels(monkeypatch):
    """What each shipment was given to send."""
    seen, real = [], Shipment.send
    monkeypatch.setattr(Shipment, "send", lambda self, x: seen.append(x) or real(self, x))
    return seen


def pushed(shape, source, target, dtype=np.float32, options=None):
    """Push two tensors, check every block, and return the plan."""
    tensors, wholes = zip(*(random_tensor(shape, source, dtype, n) for n in (1, 2)), strict=True)
    push = rs.Transfer(tensors, target, options=options)
    for moved, whole in zip(push(tensors, out=push(tensors)), wholes, strict=True):
        assert_every_block_matches(moved, whole)
    return push.plan


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((7, 6), attr(GRID, "P,S1"), attr(OTHER_GRID, "S0,R")),
        ((7, 6), attr(GRID, "S1,R"), attr(OTHER_GRID, "P,S0")),
        ((8, 5), attr(LINE, "S1"), attr(rs.ProcessMesh([7, 4, 6]), "S0(split=2)")),
        ((), attr(LINE, "R"), attr(OTHER_GRID, "R,R")),
    ],
)
def test_each_end_finds_its_place_on_its_own_mesh(shape, source, target, parcels):
    pushed(shape, source, target)
    assert parcels


@pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "complex64"])
def test_every_kind_of_element_arrives_as_it_was(dtype, parcels):
    pushed((5, 4), attr(LINE, "S0"), attr(mesh_of(2, first=5), "S1"), jax.numpy.dtype(dtype))
    assert parcels


def test_receivers_may_pass_messages_on(parcels):
    topology = rs.Topology(devices_per_host=2, latency=1e-4, host_bandwidth=1e5)
    ends = attr(mesh_of(2), "S0"), attr(mesh_of(4, first=2), "R")
    plan = pushed((36, 40), *ends, options=rs.Options(topology=topology))
    assert parcels
    assert "relayed ppermute" in str(plan)


def test_a_block_that_goes_whole_to_several_devices_is_packed_once(parcels):
    pushed((4, 6), attr(mesh_of(1), "R"), attr(mesh_of(3, first=1), "R"))
    assert sum(x.size for x in jax.tree.leaves(parcels[-1])) == 2 * 4 * 6


def test_a_lone_block_that_travels_as_it_is_needs_no_shipment(parcels):
    ends = attr(LINE, "S0"), attr(mesh_of(3, first=3), "S0")
    pushed((6, 4), *ends, options=rs.Options(combine_count=0))
    assert not parcels
