"""Losses at sizes that suit GPUs, to hold `peak_bytes` against the GPU compiler's count.

No constant of the memory model was fitted to them. The three with a mark showed a rule that it
lacked: that the result of an activation is stored, and not worked out again.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import reshard as rs

MESH = rs.ProcessMesh(np.arange(16).reshape(2, 8), ["dp", "tp"])
narrow = functools.partial(jax.tree.map, lambda x: x.astype(jnp.bfloat16))


def _spec(layout, *shape, dtype="float32"):
    return rs.TensorSpec(shape, dtype, rs.TensorDistAttr(MESH, layout))


def _attention(x, memory, w, size=64):
    q, k, v = (
        (y @ w[n]).reshape(*y.shape[:2], -1, size)
        for n, y in zip("qkv", (x, memory, memory), strict=True)
    )
    return jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ w["o"]


def _mlp(x, w):
    return jax.nn.gelu(x @ w["up"]) @ w["down"]


def _normalized(x):
    return jax.nn.standardize(x.astype("float32")).astype(x.dtype)


def _entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels).mean()


def _block(width, inward, outward, *lead):
    square = {name: _spec(inward, *lead, width, width) for name in "qkv"}
    return square | {
        "o": _spec(outward, *lead, width, width),
        "up": _spec(inward, *lead, width, 4 * width),
        "down": _spec(outward, *lead, 4 * width, width),
    }


def bert(params, tokens):
    """Unrolled, with the norm after each block, no remat, and a tied head."""
    params = narrow(params)
    x = params["words"][tokens]
    for w in params["layers"]:
        x = _normalized(x + _attention(x, x, w))
        x = _normalized(x + _mlp(x, w))
    return _entropy(x[:, ::8] @ params["words"].T, tokens[:, ::8])


def translator(params, tokens):
    """An encoder, and a decoder that attends to it. Both are scanned and rematted."""

    def stack(x, layers, memory=None):
        @jax.checkpoint
        def layer(x, w):
            h, w = _normalized(x), narrow(w)
            x += _attention(h, h if memory is None else memory, w)
            return x + _mlp(_normalized(x), w), None

        return _normalized(lax.scan(layer, x, layers)[0])

    words = narrow(params["words"])
    memory = stack(words[tokens[:, :1024]], params["encoder"])
    x = stack(words[tokens[:, 1024:-1]], params["decoder"], memory)
    return _entropy(x @ words.T, tokens[:, 1025:])


def adapters(params, batch):
    """LoRA: thin matrices are trained beside frozen bfloat16 weights."""
    x, frozen = batch

    @jax.checkpoint
    def layer(x, weights):
        w, (inward, outward) = weights[0], narrow(weights[1])
        h = _normalized(x)
        x += _attention(h, h, w, 128) + h @ inward @ outward
        return x + _mlp(_normalized(x), w), None

    return jnp.square(lax.scan(layer, x, (frozen, params))[0].astype("float32")).mean()


def experts(params, x):
    """Each group of tokens is sent to its experts by a one-hot matmul."""
    for w in narrow(params):
        gates = jax.nn.softmax((x @ w["router"]).astype("float32"))
        chosen = jax.nn.one_hot(gates.argmax(-1), gates.shape[-1])
        seats = jax.nn.one_hot((chosen.cumsum(1) * chosen - 1).astype("int32"), 128)
        sent = jnp.einsum("gtec,gtd->egcd", narrow(seats), x)
        hidden = jax.nn.relu(jnp.einsum("egcd,edh->egch", sent, w["up"]))
        made = jnp.einsum("egch,ehd->egcd", hidden, w["down"])
        x += jnp.einsum("gtec,egcd->gtd", narrow(seats * gates[..., None]), made)
    return jnp.square(x.astype("float32")).mean()


def recommender(params, ids):
    """Large tables are looked up, and the rows are multiplied pair by pair."""
    rows = jnp.stack([table[ids[:, n]] for n, table in enumerate(params["tables"])], 1)
    x = jnp.einsum("bid,bjd->bij", rows, rows).reshape(len(ids), -1)
    for w in params["top"]:
        x = jax.nn.relu(x @ w)
    return jax.nn.softplus(x.sum(1)).mean()


def denoiser(params, x):
    """A perceptron with skips from its first half to its second, and a noisy input."""
    noise = jax.random.normal(jax.random.key(0), x.shape, x.dtype)
    h, skips = x + noise, []
    for w in narrow(params["down"]):
        skips.append(h := jax.nn.silu(_normalized(h) @ w))
    for w in narrow(params["up"]):
        h = jax.nn.silu(jnp.concatenate([h, skips.pop()], -1) @ w)
    return jnp.square((h - noise).astype("float32")).mean()


def linear_attention(params, x):
    """A scan over chunks of the sequence, inside each layer."""

    def chunk(state, qkv):
        q, k, v = qkv
        state = 0.9 * state + jnp.einsum("bthd,bthe->bhde", k, v)
        return state, jnp.einsum("bthd,bhde->bthe", q, state)

    for w in narrow(params):
        h = _normalized(x)
        qkv = [(h @ w[n]).reshape(len(x), 16, -1, 16, 128).swapaxes(0, 1) for n in "qkv"]
        mixed = lax.scan(chunk, jnp.zeros((len(x), 16, 128, 128), x.dtype), qkv)[1]
        x += mixed.swapaxes(0, 1).reshape(x.shape) @ w["o"]
        x += _mlp(_normalized(x), w)
    return jnp.square(x.astype("float32")).mean()


def parallel_blocks(params, tokens):
    """As in PaLM, attention and the MLP share one norm. It is unrolled, with a remat for each."""

    @jax.checkpoint
    def layer(x, w):
        h, w = _normalized(x), narrow(w)
        return x + _attention(h, h, w, 128) + _mlp(h, w)

    words = narrow(params["words"])
    x = functools.reduce(layer, params["layers"], words[tokens[:, :-1]])
    return _entropy(_normalized(x) @ words.T, tokens[:, 1:])


def perceiver(params, inputs):
    """A few latents attend to a long input, again and again, with one set of weights."""
    params = narrow(params)

    def layer(x, _):
        x += _attention(_normalized(x), inputs, params)
        return x + _mlp(_normalized(x), params), None

    x = lax.scan(jax.checkpoint(layer), inputs[:, :256], length=8)[0]
    return jnp.square(x.astype("float32")).mean()


def distillation(params, batch):
    """A student matches the logits of a frozen teacher."""
    x, teacher = batch

    def logits(params):
        def layer(x, w):
            return x + _mlp(_normalized(x), w), None

        return (lax.scan(layer, x, params["layers"])[0] @ params["head"]).astype("float32")

    return optax.softmax_cross_entropy(
        logits(narrow(params)), jax.nn.softmax(logits(teacher))
    ).mean()


def diffusion(params, batch):
    """As in DiT, a condition scales and shifts each block's input."""
    x, condition = batch

    @functools.partial(
        jax.checkpoint, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    )
    def layer(x, w):
        w = narrow(w)
        scale, shift = jnp.split((condition @ w["modulation"])[:, None], 2, -1)
        h = _normalized(x) * (1 + scale) + shift
        x += _attention(h, h, w)
        return x + _mlp(_normalized(x) * (1 + scale) + shift, w), None

    return jnp.square((lax.scan(layer, x, params)[0] - x).astype("float32")).mean()


def sparse_autoencoder(params, x):
    """One very wide layer, in float32."""
    codes = jax.nn.relu(x @ params["encoder"] + params["bias"])
    return jnp.square(codes @ params["decoder"] - x).mean() + 1e-3 * codes.sum(1).mean()


def graph_network(params, batch):
    """Messages are gathered along edges, and summed at the nodes."""
    x, edges = batch

    def messages(x, edges, w):
        sent = jax.nn.relu(jnp.concatenate([x[edges[0]], x[edges[1]]], -1) @ w["edge"])
        return x + jnp.tanh(jax.ops.segment_sum(sent, edges[1], len(x)) @ w["node"])

    for w in params:
        x = jax.vmap(messages, (0, 0, None))(x, edges, w)
    return jnp.square(x).mean()


def gated_mixer(params, x):
    """As in gMLP, half of the hidden units are mixed along the sequence, and gate the others."""
    for w in narrow(params):
        kept, mixed = jnp.split(jax.nn.gelu(_normalized(x) @ w["up"]), 2, -1)
        x += (kept * jnp.einsum("bsd,st->btd", _normalized(mixed), w["across"])) @ w["down"]
    return jnp.square(x.astype("float32")).mean()


def cases():
    """Yield a name, a loss, its weights and its batch."""
    bf16, ids = (functools.partial(_spec, dtype=dtype) for dtype in ("bfloat16", "int32"))
    weights = {"words": _spec("S1,S0", 65536, 4096), "layers": [_block(4096, "S0,S1", "S1,S0")] * 3}
    yield "Parallel blocks, FSDP x tensor", parallel_blocks, weights, ids("S0,R", 8, 2049)
    yield "Perceiver, data", perceiver, _block(1024, "R,R", "R,R"), bf16("S0,S0", 128, 8192, 1024)

    def model(spec, layers):
        stack = {"up": spec("S1,S1", layers, 2048, 8192), "down": spec("S1,S1", layers, 8192, 2048)}
        return {"layers": stack, "head": spec("S0,S0", 2048, 32768)}

    batch = bf16("S0,S0", 64, 2048, 2048), model(bf16, 24)
    yield "Distillation, fully sharded", distillation, model(_spec, 6), batch
    weights = _block(1536, "R,S1", "R,S2", 20) | {"modulation": _spec("R,S1", 20, 1536, 3072)}
    batch = bf16("S0,S0", 128, 1024, 1536), bf16("S0,S0", 128, 1536)
    yield "Diffusion transformer, sharded in each host", diffusion, weights, batch
    weights = {
        "encoder": _spec("R,S1", 4096, 1 << 18),
        "bias": _spec("R,S0", 1 << 18),
        "decoder": _spec("R,S0", 1 << 18, 4096),
    }
    yield "Sparse autoencoder, tensor", sparse_autoencoder, weights, _spec("S0,R", 32768, 4096)
    weights = [{"edge": _spec("R,R", 1024, 512), "node": _spec("R,R", 512, 512)}] * 4
    batch = _spec("S0,S0", 256, 1024, 512), ids("S0,S0", 256, 2, 8192)
    yield "Graph network, data", graph_network, weights, batch
    layer = {
        "up": _spec("S0,S0", 2048, 12288),
        "across": _spec("S0,S0", 1024, 1024),
        "down": _spec("S0,S0", 6144, 2048),
    }
    yield "Gated mixer, fully sharded¹", gated_mixer, [layer] * 4, bf16("S0,S0", 128, 1024, 2048)
    weights = {"words": _spec("R,R", 30528, 1024), "layers": [_block(1024, "R,R", "R,R")] * 4}
    yield "BERT, data", bert, weights, _spec("S0,S0", 512, 512, dtype="int32")
    stack = _block(2048, "S1,S1", "S2,S2", 12)
    weights = {"words": _spec("S0,S0", 32128, 2048), "encoder": stack, "decoder": stack}
    yield (
        "Encoder and decoder, fully sharded",
        translator,
        weights,
        _spec("S0,S0", 128, 1537, dtype="int32"),
    )
    frozen = _block(4096, "R,S2", "R,S1", 16)
    frozen = {n: rs.TensorSpec(x.shape, "bfloat16", x.dist_attr) for n, x in frozen.items()}
    thin = _spec("R,R", 16, 4096, 16), _spec("R,R", 16, 16, 4096)
    yield "LoRA, tensor", adapters, thin, (bf16("S0,R", 16, 2048, 4096), frozen)
    layer = {
        "router": _spec("R,R", 2048, 16),
        "up": _spec("S0,S0", 16, 2048, 8192),
        "down": _spec("S0,S0", 16, 8192, 2048),
    }
    yield "Mixture of experts", experts, [layer] * 3, bf16("S0,S0", 128, 1024, 2048)
    top = [_spec("R,R", *shape) for shape in [(64, 2048), (2048, 2048), (2048, 1024)]]
    weights = {"tables": [_spec("S0,S0", 1 << 21, 128)] * 8, "top": top}
    yield "Recommender", recommender, weights, _spec("S0,S0", 1 << 18, 8, dtype="int32")
    weights = {"down": [_spec("R,S0", 4096, 4096)] * 4, "up": [_spec("R,S0", 8192, 4096)] * 4}
    yield "Denoiser, sharded in each host¹", denoiser, weights, bf16("S0,S0", 1 << 18, 4096)
    weights = [_block(2048, "S0,S1", "S1,S0")] * 3
    yield (
        "Linear attention, FSDP x tensor¹",
        linear_attention,
        weights,
        bf16("S0,R", 32, 4096, 2048),
    )
