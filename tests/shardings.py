"""JAX's own meshes and shardings, for tests."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def jax_mesh(ids=range(4), names=("tp",), kind=AUTO):
    return Mesh(np.array(jax.devices())[np.array(ids)], names, axis_types=(kind,) * len(names))


def named(*spec, ids=range(4), kind=AUTO, memory_kind=None, **more):
    return NamedSharding(jax_mesh(ids, kind=kind), jax.P(*spec, **more), memory_kind=memory_kind)


def random_mesh(rng):
    """Return a mesh of some devices in any order, with one to three axes of any types."""
    shapes = [(1,), (2,), (3,), (4,), (8,), (2, 2), (1, 4), (2, 3), (2, 4), (4, 2), (2, 2, 2)]
    shape = rng.choice([shape for shape in shapes if np.prod(shape) <= jax.device_count()])
    ids = rng.sample(range(jax.device_count()), int(np.prod(shape)))
    devices = np.array(jax.devices())[sorted(ids) if rng.random() < 0.5 else ids].reshape(shape)
    kinds = rng.choice([[AUTO] * 3, [EXPLICIT] * 3, rng.choices([AUTO, EXPLICIT], k=3)])
    return Mesh(devices, tuple("xyz"[: len(shape)]), axis_types=tuple(kinds[: len(shape)]))


def random_sharding(rng, mesh, ndim):
    """Return a sharding that suits lengths of 24, with its spec spelled in any way."""
    dims = [[] for _ in range(ndim)]
    for name in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        if ndim and rng.random() < 0.7:
            rng.choice(dims).append(name)
    while dims and not dims[-1] and rng.random() < 0.5:
        dims.pop()
    spec = jax.P(*(tuple(names) or None for names in dims))
    return NamedSharding(mesh, spec, memory_kind="pinned_host" if rng.random() < 0.15 else None)


def assert_lies_as(array, whole, sharding):
    assert isinstance(array, jax.Array)
    assert (array.sharding, array.shape, array.dtype) == (sharding, whole.shape, whole.dtype)
    assert {shard.device for shard in array.addressable_shards} == sharding.addressable_devices
    for shard in array.addressable_shards:
        assert shard.data.sharding.memory_kind == sharding.memory_kind
        np.testing.assert_array_equal(np.asarray(shard.data), whole[shard.index])
