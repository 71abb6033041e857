"""Moves between meshes."""

import gc

import jax
import numpy as np
import pytest

import reshard as rs
from reshard.utils.caches import ALL_CACHES
from tests.support import assert_every_block_matches, attr, counting, mesh_of, random_tensor

MESHES = {
    "disjoint": (mesh_of(2, 2), mesh_of(4, first=4)),
    "overlapping": (mesh_of(3), mesh_of(4, first=1)),
    "subset": (mesh_of(2, 4), mesh_of(2, first=5)),
    "superset": (mesh_of(2, first=3), mesh_of(2, 3)),
    "reshaped": (mesh_of(4), mesh_of(2, 2)),
    "reversed": (mesh_of(4), rs.ProcessMesh([3, 2, 1, 0])),
    "from one": (mesh_of(1, first=7), mesh_of(3)),
    "to one": (mesh_of(2, 2), mesh_of(1, first=6)),
}


def padded(mesh, word):
    return attr(mesh, [word, "S1"][: mesh.ndim])


@pytest.mark.parametrize(("old", "new"), MESHES.values(), ids=MESHES)
@pytest.mark.parametrize(("source", "target"), [("S0", "R"), ("P(avg)", "S0"), ("R", "P")])
def test_a_move_lands_on_the_target_devices_only(old, new, source, target):
    tensor, whole = random_tensor((7, 6), padded(old, source))
    assert_every_block_matches(tensor.reshard(padded(new, target)), whole, rtol=1e-6)


def programs_outside_bounded_caches():
    """Empty the package's bounded caches, and return every compiled program that is still alive."""
    ALL_CACHES.cache_clear()
    gc.collect()
    return jax.devices()[0].client.live_executables()


def test_a_move_leaves_no_program_that_the_bounded_caches_cannot_drop():
    before = programs_outside_bounded_caches()
    rs.DistTensor(counting(37, 41), attr(mesh_of(2), "S0")).reshard(attr(mesh_of(3, first=4), "S1"))
    assert len(jax.devices()[0].client.live_executables()) > len(before)
    left = [program for program in programs_outside_bounded_caches() if program not in before]
    assert [program.hlo_modules()[0].name for program in left] == []


def test_other_devices_are_refused_under_jit():
    tensor = rs.DistTensor(counting(8), attr(mesh_of(4), "S0"))
    for mesh in (mesh_of(4, first=4), mesh_of(2), rs.ProcessMesh([1, 0, 2, 3])):
        with pytest.raises(ValueError, match="outside the jitted function"):
            jax.jit(lambda t, mesh=mesh: t.reshard(attr(mesh, "R")))(tensor)


def test_another_shape_of_the_same_devices_works_under_jit():
    tensor, whole = random_tensor((5, 6), attr(mesh_of(4), "S0"))
    moved = jax.jit(lambda t: t.reshard(attr(mesh_of(2, 2), "S1,R")))(tensor)
    assert_every_block_matches(moved, whole)


@pytest.mark.parametrize("limit", [None, 30_000])
def test_nothing_passes_through_the_host(limit):
    tensor, whole = random_tensor((128, 192), attr(mesh_of(2, 4), "S0,S1"))
    target, options = attr(mesh_of(3, first=4), "S1"), rs.Options(max_scratch_bytes=limit)
    sharding = tensor.reshard(target, options=options).storage.sharding
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        moved = tensor.reshard(target, options=options)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device"):
            jax.device_put(tensor.to_jax(), sharding)
    np.testing.assert_array_equal(moved.numpy(), whole)
