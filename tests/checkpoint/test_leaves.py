"""Every leaf of a tree is stored, refused, or unable to hold state."""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import reshard as rs
from tests.checkpoint.samples import assert_files_hold, tp
from tests.support import attr, counting

W = counting(4)


class Model:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return x * self.w

    def apply(self, x):
        return self(x)


class ModelWithShared:
    w = W

    def __call__(self, x):
        return x * self.w


class Holder(eqx.Module):
    w: np.ndarray
    setting: object


def closing_over(w):
    return lambda x: x * w


STATEFUL = {
    "object": Model(W),
    "object with a number": Model(3),
    "class attribute": ModelWithShared(),
    "method": Model(W).apply,
    "closure": closing_over({"w": [jnp.asarray(W)]}),
    "default": lambda x, w=W: x * w,
    "generator": closing_over(np.random.default_rng(0)),
    "wrapper": functools.update_wrapper(Model(W), abs),
    "partial": functools.partial(jnp.add, W),
    "jitted object": jax.jit(Model(W)),
    "jitted closure": jax.jit(closing_over(W)),
    "setting": Holder(W, types.SimpleNamespace(w=W)),
    "callable setting": Holder(W, ModelWithShared()),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_what_can_hold_state_is_never_skipped(tmp_path, kind):
    rs.save({"step": 6}, tmp_path)
    tree = {"model": STATEFUL[kind], "step": 7}
    with pytest.raises(TypeError, match=r"leaf 'model.*left out"):
        rs.save(tree, tmp_path, overwrite=True)
    with pytest.raises(TypeError, match=r"leaf 'model.*left out"):
        rs.load(tmp_path, like=tree)
    assert rs.load(tmp_path, like={"step": 0}) == {"step": 6}


def test_functions_are_skipped_but_make_no_checkpoint(tmp_path):
    functions = [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jnp.tanh, jnp.add, np.exp, abs, jnp.float32]
    functions += [
        functools.partial(jax.nn.gelu, approximate=False),
        jax.nn.initializers.he_normal(),
    ]
    functions += [optax.adamw(optax.cosine_decay_schedule(1e-3, 10)), jax.checkpoint(jnp.sin)]
    rs.save({"w": W, "functions": functions}, tmp_path)
    assert rs.load(tmp_path, like={"functions": functions}) == {"functions": functions}
    with pytest.raises(TypeError, match="only functions"):
        rs.save(functions, tmp_path, overwrite=True)
    assert_files_hold([tmp_path / "model.safetensors"], {"w": W})


@pytest.mark.parametrize("per_rank", [False, True])
def test_strings_and_large_integers_come_back(tmp_path, per_rank):
    texts = ["shard-07", "", "\N{SNOWMAN}\0\udcff", np.str_("name"), b"\xff\0"]
    numbers = [2**64, -(2**63) - 1, 2**64 - 1, 7**6000, 5]
    state = {"w": rs.DistTensor(W, attr(tp(3), "S0")), "texts": texts, "numbers": numbers}
    rs.save(state, tmp_path, per_rank=per_rank)
    like = {"w": W, "texts": ["x", "x", "", np.str_(), b""], "numbers": [0, 0, 2**70, 0, 2**70]}
    for dtype in (None, "float16"):
        back = rs.load(tmp_path, attr(tp(2), "S0"), like=like, dtype=dtype)
        assert (back["texts"], back["numbers"]) == (texts, numbers)
    renamed = rs.load(tmp_path, like={"file": ""}, transform=lambda p: {"file": p["texts.0"]})
    assert renamed == {"file": "shard-07"}


@pytest.mark.parametrize(
    ("value", "leaf", "message"),
    [
        ("12", 0, "has the type int in `like`, but the checkpoint has the bytes b'12'"),
        (b"\xff", "", "has the type str in `like`"),
        (12, "", r"is int32 of shape \(\) in the checkpoint, but str in `like`"),
    ],
)
def test_text_and_numbers_do_not_pass_for_each_other(tmp_path, value, leaf, message):
    rs.save({"x": value}, tmp_path)
    with pytest.raises(ValueError, match=message):
        rs.load(tmp_path, like={"x": leaf})


def test_only_a_models_setting_may_be_absent_from_the_files(tmp_path):
    rs.save({"w": W}, tmp_path)
    assert rs.load(tmp_path, like=Holder(0 * W, "mine")).setting == "mine"
    with pytest.raises(ValueError, match="no tensor 'file'"):
        rs.load(tmp_path, like={"w": W, "file": ""})
    rs.save(Holder(W, "saved"), tmp_path, overwrite=True)
    assert rs.load(tmp_path, like=Holder(0 * W, "mine")).setting == "saved"


def test_a_hosts_own_part_must_have_been_saved_as_such(tmp_path):
    rs.save({"loader": {"at": 3}}, tmp_path)
    with pytest.raises(ValueError, match="was not saved with per_host='loader'"):
        rs.load(tmp_path, like={"loader": {"at": 0}}, per_host="loader")
    with pytest.raises(TypeError, match="'loader' has a layout"):
        rs.save({"loader": rs.DistTensor(W, attr(tp(2), "R"))}, tmp_path / "x", per_host="loader")
    rs.save({"at": 3}, tmp_path, overwrite=True, per_host="at")
    assert rs.load(tmp_path, like={"at": 0}, per_host="at") == {"at": 3}
