"""A Llama of Flax's own layers, with float32 weights, bfloat16 matmuls and no remat."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from examples import llama

Dense = functools.partial(nn.Dense, use_bias=False, dtype=jnp.bfloat16)
Norm = functools.partial(nn.RMSNorm, dtype=jnp.bfloat16)


def _rotated(x, base):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] / base ** (jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Layer(nn.Module):
    config: llama.Config

    @nn.compact
    def __call__(self, x, _):
        config, h = self.config, Norm()(x)
        q, k, v = (
            Dense(heads * config.head_size)(h).reshape(*x.shape[:2], heads, -1)
            for heads in (config.heads, config.kv_heads, config.kv_heads)
        )
        q, k = _rotated(q, config.rope_base), _rotated(k, config.rope_base)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += Dense(config.width)(mixed.reshape(x.shape))
        h = Norm()(x)
        hidden = nn.silu(Dense(config.hidden)(h)) * Dense(config.hidden)(h)
        return x + Dense(config.width)(hidden), None


class Llama(nn.Module):
    config: llama.Config
    scan: bool

    @nn.compact
    def __call__(self, tokens):
        config = self.config
        x = nn.Embed(config.vocabulary, config.width, dtype=jnp.bfloat16)(tokens)
        if self.scan:
            stacked = nn.scan(
                Layer, {"params": 0}, split_rngs={"params": True}, length=config.layers
            )
            x, _ = stacked(config)(x, None)
        else:
            for _ in range(config.layers):
                x, _ = Layer(config)(x, None)
        return Dense(config.vocabulary)(Norm()(x)).astype(jnp.float32)


def loss_and_shapes(config, scan):
    """Return the loss of predicting each next token, and the shapes of the weights."""
    model = Llama(config, scan)

    def loss(params, tokens):
        logits = model.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 1), "int32")))
