"""An Equinox model goes in and comes out whole."""

import subprocess
import sys

import equinox as eqx
import jax

import reshard as rs
from tests.models.common import MESH, X, assert_same_values, batch


class Block(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    repeats: int
    name: str

    def __call__(self, x, key):
        for _ in range(self.repeats):
            x = self.dropout(self.mlp(x), key=key)
        return x


def test_an_equinox_model_keeps_its_settings(tmp_path):
    key = jax.random.key(0)
    plain = Block(eqx.nn.MLP(5, 5, 7, 1, key=key), eqx.nn.Dropout(0.1), 2, "block")
    model = rs.reshard(plain, rs.Rules(MESH, {"*": {"tp": "S0"}}))
    run = rs.spmd(lambda model, x: (rs.constrain(model, "R"), jax.vmap(model, (0, None))(x, key)))
    assert_same_values(run(model, batch()), (plain, jax.vmap(plain, (0, None))(X, key)))
    rs.save(model, tmp_path)
    assert_same_values(rs.load(tmp_path, like=model), plain)
    assert_same_values(rs.spmd(eqx.combine)(*eqx.partition(model, eqx.is_array)), plain)


def test_no_library_of_models_is_imported():
    code = (
        "import sys, reshard, reshard.paddle; print({'flax', 'equinox', 'optax'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
