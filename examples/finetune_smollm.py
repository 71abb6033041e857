"""Fine-tune SmolLM2-135M-Instruct in Flax NNX under FSDP x TP, and compare with one device.

Its 9 heads, and its 3 heads of keys and values, lie unevenly on 2 devices. Dropout draws the same
masks as on one device. The model itself says nothing of layouts.

    python examples/finetune_smollm.py [--tiny]

It downloads 270 MB, and needs Flax and `pip install ".[examples]"`. `--tiny` makes up a model.
"""

import sys
import time

import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from flax import nnx

import reshard as rs

TINY = llama.Config(layers=2, width=18, hidden=20, heads=9, kv_heads=3, vocabulary=25)
STEPS, DROPOUT = 3, 0.1
TEXTS = [
    "A tensor is cut into blocks, and each device of the mesh holds one of those blocks in memory.",
    "Training and serving want different layouts, so the weights must move from one to the other.",
    "A sum that is still pending is reduced once, at the point of the program where it is small.",
    "Nine heads do not divide by two, so one device holds five of them and the other holds four.",
]


def normalized(x, scale, config):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon) * scale


def rotated(x, config):
    half = config.head_size // 2
    angles = np.arange(x.shape[1])[:, None, None] * config.rope_base ** (-np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Layers(nnx.Module):
    """The weights of all layers, stacked. Within `nnx.scan`, it is one layer."""

    def __init__(self, config, params):
        self.config, self.dropout = config, nnx.Dropout(DROPOUT)
        for name in llama.NAMES_IN_CHECKPOINT:
            setattr(self, name, nnx.Param(jnp.asarray(params[name])))

    def __call__(self, x, key):
        config, rngs = self.config, nnx.Rngs(dropout=key)
        h = normalized(x, self.attention_norm[...], config)
        q, k, v = (
            (h @ weights[...].T).reshape(*x.shape[:2], -1, config.head_size)
            for weights in (self.q, self.k, self.v)
        )
        k, v = (jnp.repeat(y, config.heads // config.kv_heads, axis=2) for y in (k, v))
        h = jax.nn.dot_product_attention(rotated(q, config), rotated(k, config), v, is_causal=True)
        x += self.dropout(h, rngs=rngs).reshape(x.shape) @ self.o[...].T
        h = normalized(x, self.mlp_norm[...], config)
        h = jax.nn.silu(h @ self.gate[...].T) * (h @ self.up[...].T)
        return x + h @ self.down[...].T


class Llama(nnx.Module):
    def __init__(self, config, params):
        self.config, self.layers = config, Layers(config, params)
        self.embedding = nnx.Param(jnp.asarray(params["embedding"]))
        self.final_norm = nnx.Param(jnp.asarray(params["final_norm"]))

    def __call__(self, tokens, key):
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        @nnx.remat
        def through(x, layer, key):
            return layer(x, key)

        keys = jax.random.split(key, self.config.layers)
        x = through(self.embedding[...][tokens], self.layers, keys)
        return normalized(x, self.final_norm[...], self.config) @ self.embedding[...].T


def rules(mesh, config):
    """FSDP cuts the model's width. Tensor parallelism cuts whole heads, and the hidden dim."""
    heads = f"(unit={config.head_size})"
    return rs.Rules(
        mesh,
        {
            **dict.fromkeys(["*.q", "*.k", "*.v"], f"S2,S1{heads}"),
            **dict.fromkeys(["*.gate", "*.up"], "S2,S1"),
            "*.o": f"S1,S2{heads}",
            "*.down": "S1,S2",
            "*embedding": "S1,S0",
            "*": "R",
        },
    )


def step(model, optimizer, tokens, key):
    def loss(model):
        logits = model(tokens[:, :-1], key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def fresh(config, params):
    model = Llama(config, params)
    method = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.02, momentum=0.9))
    return model, nnx.Optimizer(model, method, wrt=nnx.Param)


def trained(title, train, model, optimizer, tokens):
    """Return the loss of each step, and the weights after the last."""
    losses = []
    for number in range(STEPS):
        start = time.perf_counter()
        losses.append(float(train(model, optimizer, tokens, jax.random.key(number))))
        print(f"{title}, step {number}: loss {losses[-1]:.5f}, {time.perf_counter() - start:.1f} s")
    weights = jax.tree.leaves(model, lambda x: isinstance(x, rs.DistTensor))
    return losses, [np.asarray(x) for x in weights]


def data():
    """Return the config, the weights and a batch of tokens."""
    if "--tiny" in sys.argv:
        tokens = np.random.default_rng(0).integers(TINY.vocabulary, size=(4, 6), dtype=np.int32)
        return TINY, llama.made_up(TINY), tokens
    from tokenizers import Tokenizer

    folder = llama.download()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return *llama.released(folder), np.int32([tokenizer.encode(text).ids[:17] for text in TEXTS])


def main():
    rs.simulate_devices(4)
    config, params, tokens = data()
    mesh = rs.ProcessMesh([[0, 1], [2, 3]], ["fsdp", "tp"])
    placed = (
        *rs.reshard(fresh(config, params), rules(mesh, config)),
        rs.DistTensor(tokens, rs.TensorDistAttr(mesh, "S0,R")),
    )
    train = rs.spmd(step, donate_argnums=(0, 1))
    print(train.explain(*placed, jax.random.key(0)))
    losses, weights = trained("FSDP x TP", train, *placed)
    del placed

    expected_losses, expected = trained("One device", nnx.jit(step), *fresh(config, params), tokens)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    worst = max(np.abs(a - b).max() for a, b in zip(weights, expected, strict=True))
    assert worst < 1e-5, worst
    print(f"Losses and weights are those of one device, the weights to within {worst:.1e}.")


if __name__ == "__main__":
    main()
