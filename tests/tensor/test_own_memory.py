"""A result shares no memory with its source, so a snapshot outlives the next push or donation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reshard as rs
from tests.support import attr, counting, mesh_of

LINE, WHOLE = mesh_of(4), counting(8, 4)


def addresses(x):
    shards = getattr(x, "storage", x).addressable_shards
    return {shard.data.unsafe_buffer_pointer() for shard in shards}


def like_array(t):
    return rs.reshard(t.storage, t.storage.sharding)


RESULTS = {
    "the same layout": lambda t: t.reshard(t.dist_attr),
    "in a tree": lambda t: rs.reshard({"w": t}, t.dist_attr)["w"],
    "twice in a tree": lambda t: rs.reshard([t, t], t.dist_attr)[1],
    "an array": like_array,
    "other axis names": lambda t: t.reshard(attr(mesh_of(4, names=["x"]), str(t.dist_attr))),
    "one more axis": lambda t: t.reshard(attr(mesh_of(4, 1), f"{t.dist_attr},R")),
    "fewer devices": lambda t: t.reshard(attr(mesh_of(2), "R")),
    "more devices": lambda t: t.reshard(attr(mesh_of(8), "R")),
    "constructor": lambda t: rs.DistTensor(t, t.dist_attr),
    "constructor of an array": lambda t: rs.DistTensor(t.storage, t.dist_attr),
    "from_local": lambda t: t.from_local({p: t.local(p) for p in range(4)}, t.dist_attr),
    "constrain": lambda t: rs.constrain(t, t.dist_attr),
    "operator": lambda t: (+t).astype(t.dtype).reshape(t.shape),
    "spmd": rs.spmd(lambda x: x),
    "spmd of an array": lambda t: rs.spmd(lambda x: x)(t.storage),
    "spmd of one device's array": lambda t: rs.spmd(lambda x: x)(t.local(0)),
    "local_map": lambda t: rs.local_map(lambda x: x, t.dist_attr)(t),
    "push": lambda t: rs.Transfer(t, t.dist_attr)(t),
}


@pytest.mark.parametrize("text", ["R", "S0"])
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_memory_of_its_own(name, text):
    source = rs.DistTensor(WHOLE, attr(LINE, text))
    assert addresses(RESULTS[name](source)).isdisjoint(addresses(source))


@pytest.mark.parametrize("text", ["R", "S0(split=2)", "P"])
def test_a_snapshot_does_not_change_with_the_next_push(text):
    def weights(step):
        return {"w": rs.DistTensor(WHOLE + step, attr(LINE, "S1"))}

    push = rs.Transfer(weights(0), attr(LINE, text))
    served = push(weights(0))
    snapshot = rs.reshard(served, attr(LINE, text))
    push(weights(1), out=served)
    np.testing.assert_array_equal(snapshot["w"].numpy(), WHOLE)


def test_a_donated_source_that_is_in_its_layout_is_not_copied_but_its_tied_twin_is():
    source = rs.DistTensor(WHOLE, attr(LINE, "S0"))
    before = addresses(source)
    first, second = rs.reshard([source, source], "S0", donate=True)
    assert addresses(first) == before and addresses(second).isdisjoint(before)
    np.testing.assert_array_equal(second.numpy(), WHOLE)


def test_an_offloaded_tensor_is_copied_within_its_memory():
    sharding = rs.DistTensor(WHOLE, attr(LINE, "S0")).storage.sharding
    source = jax.device_put(jnp.asarray(WHOLE), sharding.with_memory_kind("pinned_host"))
    copy = rs.reshard(source, source.sharding)
    assert copy.sharding == source.sharding and addresses(copy).isdisjoint(addresses(source))
