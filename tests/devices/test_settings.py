"""Every entry point works under each of JAX's settings, on its first call and on a later one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import reshard as rs
from tests.support import attr, counting, mesh_of

LINE, OTHERS = mesh_of(4, names=["tp"]), mesh_of(3, first=4, names=["tp"])


def explicit_mesh():
    return jax.set_mesh(jax.make_mesh((2,), ("fsdp",), devices=jax.devices()[:2]))


SETTINGS = {
    "set_mesh": explicit_mesh,
    "disable_jit": jax.disable_jit,
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "default_device": lambda: jax.default_device(jax.devices()[7]),
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "no rank promotion": lambda: jax.numpy_rank_promotion("raise"),
}


def pushed(t, target, **keywords):
    push = rs.Transfer({"w": t}, target, **keywords)
    return push({"w": t}, out=push({"w": t}))["w"]


def saved(t, folder, **keywords):
    rs.save({"w": t}, folder, overwrite=True, **keywords)
    return rs.load(folder, attr(OTHERS, "S1(split=2)"))["w"]


def optimized(t):
    optimizer = rs.shard_optimizer(optax.sgd(1.0, momentum=0.9))
    return optax.apply_updates(t + t, optimizer.update(t, optimizer.init(t), t)[0])


def chosen(t):
    return rs.auto_parallel(jnp.abs, (t,), LINE)(t)


def by_columns(t):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[4:7], ["x"]), jax.P(None, "x"))
    return rs.DistTensor.from_jax(rs.reshard(rs.reshard(t, "R").to_jax(), sharding))


def scanned(x):
    return lax.scan(lambda total, row: (total + row, row), x[0], x)[1]


LIMIT = rs.Options(max_scratch_bytes=8000)
CALLS = {
    "constructor": lambda t, value, _: rs.DistTensor(value, attr(LINE, "P(max)")),
    "constructor of an array": lambda t, *_: rs.DistTensor(t.reshard("R").local(0), t.dist_attr),
    "from_local": lambda t, *_: t.from_local({p: t.local(p) for p in range(4)}, t.dist_attr),
    "move": lambda t, *_: t.reshard("P").reshard("S1").reshard("S1"),
    "move in chunks": lambda t, *_: t.reshard("S1", options=LIMIT),
    "other mesh": lambda t, *_: t.reshard(attr(OTHERS, "S1")),
    "other mesh in chunks": lambda t, *_: t.reshard(attr(OTHERS, "S1"), options=LIMIT),
    "tree": lambda t, value, _: rs.reshard([t, t, value], attr(OTHERS, "R"))[1],
    "donation": lambda t, *_: rs.reshard([t.reshard("S1")], attr(OTHERS, "S0"), donate=True)[0],
    "arrays": lambda t, *_: by_columns(t),
    "one function": lambda t, *_: rs.functions.SToRReshardFunction().eval(t, "R"),
    "push": lambda t, *_: pushed(t, attr(OTHERS, "S1")),
    "push in one exchange": lambda t, *_: pushed(t, attr(mesh_of(2, first=4), "S1")),
    "push in place": lambda t, *_: pushed(t, attr(LINE, "S1")),
    "transform": lambda t, *_: pushed(
        t, attr(OTHERS, "S1"), transform=lambda p: {"w": jnp.abs(p["w"].T).T}
    ),
    "push in chunks": lambda t, *_: pushed(t, attr(OTHERS, "S1"), options=LIMIT),
    "spmd": lambda t, *_: rs.spmd(scanned)(t),
    "spmd of an array": lambda t, *_: rs.spmd(jnp.maximum)(t, t.reshard("S1").to_jax()),
    "operators": lambda t, *_: (t + t - t).T.T[:],
    "local_map": lambda t, *_: rs.local_map(lambda x: x * 1, "S0")(t),
    "auto_parallel": lambda t, *_: chosen(t),
    "optimizer": lambda t, *_: optimized(t),
    "files": lambda t, _, folder: saved(t, folder),
    "per-rank files": lambda t, _, folder: saved(t, folder, per_rank=True),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CALLS)
def test_an_entry_point_works_under_a_setting(name, setting, tmp_path):
    # Each setting has a shape of its own, so that no program has been made before.
    value = counting(13 + 4 * [*SETTINGS].index(setting), 300)
    tensor = rs.DistTensor(value, attr(LINE, "S0"))
    for _ in range(2):
        with SETTINGS[setting]():
            found = CALLS[name](tensor, value, tmp_path).numpy()
        np.testing.assert_array_equal(found, value)
