"""`explain().peak_bytes` against XLA's own count, on models that it was not fitted to."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import reshard as rs
from benchmarks import models
from benchmarks.timing import MESH, peak_bytes, table
from benchmarks.train_step import experts_case
from examples import llama


def perceptron(params, x):
    for weight in params:
        x = jax.nn.relu(x @ weight)
    return jnp.square(x).mean()


def convolutional(params, x):
    for kernel in params:
        x = x + jax.nn.relu(lax.conv(jax.nn.standardize(x, 1), kernel, (1, 1), "SAME"))
    return jax.nn.logsumexp(x.mean((2, 3)), axis=1).mean()


def recurrent(params, xs):
    def cell(state, x):
        keep, write, new = jnp.split(x @ params["input"] + state @ params["state"], 3, axis=-1)
        state = jax.nn.sigmoid(keep) * state + jax.nn.sigmoid(write) * jnp.tanh(new)
        return state, state

    return jnp.square(lax.scan(cell, jnp.zeros_like(xs[0]), xs)[1] - xs).mean()


def mixer(params, x):
    for number, (across, up, down) in enumerate(params):
        x += jnp.einsum("bsd,st->btd", jax.nn.standardize(x), across)
        hidden = jax.nn.gelu(jax.nn.standardize(x) @ up)
        x += (hidden * jax.random.bernoulli(jax.random.key(number), 0.9, hidden.shape)) @ down
    return jnp.square(x).mean()


def vision(params, images):
    x = images.reshape(len(images), 8, 8, 8, 8, 3).swapaxes(2, 3).reshape(len(images), 64, -1)
    for qkv, out, up, down in params:
        parts = jnp.split(jax.nn.standardize(x) @ qkv, 3, axis=-1)
        heads = (part.reshape(*x.shape[:2], 4, -1) for part in parts)
        x += jax.nn.dot_product_attention(*heads).reshape(x.shape) @ out
        x += jax.nn.relu(jax.nn.standardize(x) @ up) @ down
    return jax.nn.logsumexp(x.mean(1), axis=1).mean()


def contrastive(params, pairs):
    towers = (
        functools.reduce(lambda x, w: jnp.tanh(x @ w), *side)
        for side in zip(params, pairs, strict=True)
    )
    left, right = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in towers)
    return -jnp.trace(jax.nn.log_softmax(left @ right.T))


def _spec(layout, *shape, dtype="float32"):
    return rs.TensorSpec(shape, dtype, rs.TensorDistAttr(MESH, layout))


def _descending(loss):
    def step(params, x):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))

    return step


def cases():
    """Yield a name, a function and its arguments, with the first of which its result lies."""
    layers = [_spec("S0,S0", 512, 512)] * 6
    yield "Perceptron, fully sharded", _descending(perceptron), layers, _spec("S0,S0", 2048, 512)
    layers = [_spec("R,S1", 512, 2048), _spec("R,S0", 2048, 512)] * 2
    yield "Perceptron, tensor", _descending(perceptron), layers, _spec("S0,R", 1024, 512)
    kernels, images = [_spec("R,R", 32, 32, 3, 3)] * 4, _spec("S0,S0", 32, 32, 32, 32)
    yield "Convolutional, data", _descending(convolutional), kernels, images
    cell = dict.fromkeys(["input", "state"], _spec("R,S1(split=3)", 256, 768))
    yield "Recurrent, tensor", _descending(recurrent), cell, _spec("S1,R", 32, 64, 256)
    blocks = [(_spec("R,R", 128, 128), _spec("R,S1", 256, 1024), _spec("R,S0", 1024, 256))] * 2
    yield "Mixer with dropout", _descending(mixer), blocks, _spec("S0,R", 8, 128, 256)
    cuts = {
        "R,S1(split=3)": (192, 576),
        "S1,S0": (192, 192),
        "S0,S1": (192, 768),
        "R,S0": (768, 192),
    }
    blocks = [[_spec(layout, *shape) for layout, shape in cuts.items()]] * 2
    yield "Vision transformer", _descending(vision), blocks, _spec("S0,R", 32, 64, 64, 3)
    towers, pairs = [[_spec("S0,R", 384, 384)] * 3] * 2, [_spec("S0,S0", 2048, 384)] * 2
    yield "Two towers", _descending(contrastive), towers, pairs
    config = llama.Config(layers=6, width=384, hidden=1024, heads=12, kv_heads=2, vocabulary=1000)
    for name, rules in ("fully sharded", "fully-sharded"), ("FSDP x tensor", "tensor"):
        rules = rs.Rules(MESH, models.llama_rules(rules))
        params = models.specs_of({"params": models.llama_shapes(config)}, rules)["params"]
        tokens = rs.TensorSpec((16, 65), "int32", rules.match("tokens"))
        loss = functools.partial(llama.loss, config=config)
        yield f"Llama with 2 KV heads, {name}", _descending(loss), params, tokens


def _steps():
    for name, f, params, x in cases():
        yield name, rs.spmd(f, params, donate_argnums=0), params, x
    yield "Mixture of experts", *experts_case().under_spmd()


def whole_layers_held():
    """Return the peak of Llama 8B on 64 devices, and the whole layers that one turn holds."""
    config, mesh = models.LLAMA_8B, rs.ProcessMesh(np.arange(64).reshape(8, 8))
    rules = rs.Rules(mesh, models.llama_rules("fully-sharded"))
    state = models.specs_of(models.state_shapes(models.llama_shapes(config)), rules)
    tokens = rs.TensorSpec((64, 2049), "int32", rules.match("tokens"))
    options = rs.Options(machine=rs.Machine.named("h100"))
    step = rs.spmd(models.llama_step(config), (state, "R"), options=options, donate_argnums=0)
    report = step.explain(state, tokens)
    layer = sum(4 * np.prod(x.shape[1:]) for x in jax.tree.leaves(state["params"]["layers"]))
    plans = [move.plan for move in report.moves if ".layers." in move.name]
    # The forward and the backward loop each gather a layer.
    gathered = sum(
        plan.target.block_bytes for plan in plans if not plan.source.dist_attr.is_partial()
    )
    summed = sum(plan.source.block_bytes for plan in plans if plan.source.dist_attr.is_partial())
    return report.peak_bytes, gathered / 2 / layer, summed / layer


def measure():
    rs.simulate_devices(MESH.size)
    rows = []
    for name, step, *args in _steps():
        ours, theirs = step.explain(*args).peak_bytes, peak_bytes(step.lower(*args).compile())
        sizes = (f"{size / 2**20:.1f} MiB" for size in (ours, theirs))
        rows.append([*itertools.chain([name], sizes), f"{theirs / ours:.2f}"])
        print(*rows[-1], flush=True)
    peak, weights, gradients = whole_layers_held()
    return "\n\n".join(
        [
            "Training steps on 8 devices. The estimate was built on the GPT-2 and the Llama of "
            "[a training step](#a-training-step), and its constants were fitted to those alone. "
            "The convolutional model, the Llama and the mixture each showed a rule that it lacked. "
            "The other six rows are out of sample.",
            table(["Model", "`peak_bytes`", "XLA", "XLA over ours"], rows),
            "Llama 8B in float32, scanned, rematted and fully sharded over 64 H100s with 2,048 "
            f"tokens each, is planned at {peak / 2**30:.1f} GiB. A turn of a loop holds the whole "
            f"weights of at most {weights:.1f} layers, and the whole gradients of {gradients:.1f}.",
        ]
    )
