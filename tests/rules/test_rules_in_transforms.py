"""`Transfer` and `load` read the rules too, to make a part of a result from parts of operands."""

import jax
import numpy as np
from jax import lax

import reshard as rs
from tests.rules.offers import integers
from tests.support import attr, mesh_of, with_nan_padding

VALUES = {"w": integers(12, 6), "experts": integers(3, 6, 4), "at": np.int32([2, 7, 1])}
VALUES["w"][2:4, 0] = -0.0
TARGET = attr(mesh_of(3, first=5), "S0")


def transform(tree):
    w, at = tree["w"], tree["at"]
    bits, keys = jax.random.bits(jax.random.key(0), w.shape), jax.random.split(jax.random.key(1), 5)
    return {
        "bits": bits,
        "picked bits": bits[7],
        "bits by key": jax.vmap(lambda key: jax.random.bits(key, (2,)))(keys),
        "pooled": lax.reduce_window(w, -np.inf, lax.max, (3, 1), (1, 1), "SAME"),
        "convolved": lax.conv_general_dilated(
            w.T[None], w[:6, None, :3] + 1, [1], "SAME", feature_group_count=6
        )[0]
        + 99,
        "grouped": lax.ragged_dot(w, tree["experts"], at) + 999,
        "best": lax.top_k(w, 2, axis=0)[1].T,
        "read": lax.dynamic_slice_in_dim(w, at[0], 5),
        "rows": jax.vmap(lambda start: lax.dynamic_slice_in_dim(w, start, 2))(at),
        "written": lax.dynamic_update_slice_in_dim(w, w[:3] + 20, at[1], 0),
        "spread": lax.pad(lax.slice(w, (1, 0), (12, 6), (2, 1)), 7.0, [(1, -1, 2), (0, 0, 0)]),
        "turned": lax.reshape(tree["experts"], (6, 12), (1, 0, 2))[4],
    }


def assert_same_bits(results):
    for name, wanted in jax.jit(transform)(VALUES).items():
        assert results[name].numpy().tobytes() == np.asarray(wanted).tobytes(), name


def test_a_transfer_gives_the_bits_of_one_device():
    cut = attr(mesh_of(5), "S0")
    sources = {
        name: with_nan_padding(rs.DistTensor(VALUES[name], cut)) for name in ("w", "experts")
    }
    sources["at"] = VALUES["at"]
    assert_same_bits(rs.Transfer(sources, TARGET, transform=transform)(sources))


def test_a_load_gives_the_bits_of_one_device(tmp_path):
    rs.save(VALUES, tmp_path / "model")
    assert_same_bits(rs.load(tmp_path / "model", TARGET, transform=transform))
