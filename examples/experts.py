"""A mixture of experts with expert parallelism: one training step, checked against one device.

Each device holds some sequences and some experts. The router and the loss are ordinary JAX code.
The dispatch is per-device code: tokens travel to their experts and back by two `all_to_all`s.

    python examples/experts.py [--tiny]
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import reshard as rs


class Config(NamedTuple):
    layers: int
    width: int
    hidden: int
    experts: int
    vocabulary: int
    batch: int
    length: int
    chosen: int = 2
    """How many experts a token goes to."""

    @property
    def capacity(self):
        """How many tokens of one sequence an expert takes. It drops any more."""
        return -(-5 * self.length * self.chosen // (4 * self.experts))


SMALL = Config(layers=2, width=256, hidden=512, experts=16, vocabulary=1024, batch=16, length=128)
TINY = Config(layers=2, width=8, hidden=12, experts=4, vocabulary=20, batch=4, length=6)
AXIS = "ep"


def made_up(config):
    """Return random weights, which are stacked over the layers, and a batch of tokens."""
    layers, width, hidden, experts, vocabulary, batch, length, _ = config
    rng = np.random.default_rng(0)
    shapes = {
        "embedding": (vocabulary, width),
        "router": (layers, width, experts),
        "up": (layers, experts, width, hidden),
        "down": (layers, experts, hidden, width),
    }
    params = {name: rng.standard_normal(s, np.float32) / width**0.5 for name, s in shapes.items()}
    return params, rng.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)


def rules(mesh):
    """The experts are shared out, and every device has all other weights."""
    return rs.Rules(mesh, {"up": "S1", "down": "S1", "*": "R"})


def through_experts(x, choices, up, down, *, config, axis=None):
    """Return what each chosen expert makes of each token, or zeros if it drops the token.

    With an `axis`, this is per-device code, and the weights are those of a device's own experts.
    """
    (batch, length, width), slots = x.shape, config.experts * config.capacity
    choices = choices.reshape(batch, -1)
    is_chosen = jax.nn.one_hot(choices, config.experts, dtype=jnp.int32)
    earlier = (jnp.cumsum(is_chosen, axis=1) * is_chosen).sum(-1) - 1
    slot = jnp.where(earlier < config.capacity, choices * config.capacity + earlier, slots)

    def packed(tokens, slot):
        return jnp.zeros((slots, width), x.dtype).at[slot].add(tokens, mode="drop")

    sent = jax.vmap(packed)(jnp.repeat(x, config.chosen, axis=1), slot)
    sent = sent.reshape(batch, config.experts, config.capacity, width)
    if axis:
        sent = lax.all_to_all(sent, axis, split_axis=1, concat_axis=0, tiled=True)
    hidden = jax.nn.gelu(jnp.einsum("becw,ewh->ebch", sent, up))
    made = jnp.einsum("ebch,ehw->becw", hidden, down)
    if axis:
        made = lax.all_to_all(made, axis, split_axis=0, concat_axis=1, tiled=True)
    made = made.reshape(batch, slots, width)
    back = jnp.take_along_axis(made, slot[..., None], axis=1, mode="fill", fill_value=0)
    return back.reshape(batch, length, config.chosen, width)


def on_one_device(config):
    return functools.partial(through_experts, config=config)


def in_parallel(config):
    """Sequences and experts are both cut along their first dim."""
    per_device = functools.partial(through_experts, config=config, axis=AXIS)
    return rs.local_map(per_device, "S0", in_attrs="S0")


def loss(params, tokens, config, dispatch):
    def layer(x, weights):
        router, up, down = weights
        normal = jax.nn.standardize(x)
        scores, choices = lax.top_k(normal @ router, config.chosen)
        made = dispatch(normal, choices, up, down)
        return x + (jax.nn.softmax(scores)[..., None] * made).sum(2), None

    stacks = params["router"], params["up"], params["down"]
    x, _ = lax.scan(layer, params["embedding"][tokens[:, :-1]], stacks)
    shares = jax.nn.log_softmax(x @ params["embedding"].T)
    return -jnp.take_along_axis(shares, tokens[:, 1:, None], axis=-1).mean()


def step(params, tokens, *, config, dispatch):
    """Return the weights after a step of SGD, and the loss before it."""
    value, gradients = jax.value_and_grad(loss)(params, tokens, config, dispatch)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), value


def main():
    rs.simulate_devices(4)
    config, mesh = TINY if "--tiny" in sys.argv else SMALL, rs.ProcessMesh(range(4), [AXIS])
    params, tokens = made_up(config)
    placed = rs.reshard(params, rules(mesh)), rs.DistTensor(tokens, rs.TensorDistAttr(mesh, "S0"))

    parallel = functools.partial(step, config=config, dispatch=in_parallel(config))
    train = rs.spmd(parallel, (rs.like(0), "R"))
    print(train.explain(*placed))
    new, value = train(*placed)

    plain = functools.partial(step, config=config, dispatch=on_one_device(config))
    expected, expected_value = jax.jit(plain)(params, tokens)
    np.testing.assert_allclose(float(value), expected_value, rtol=1e-5)
    for name, weights in expected.items():
        np.testing.assert_allclose(new[name].numpy(), weights, atol=1e-6)
    print(f"Loss {float(value):.4f}. The new weights are those of one device.")


if __name__ == "__main__":
    main()
