"""Train GPT-2, written in plain `jax.numpy`, with three kinds of parallelism on a 2x4 mesh.

They differ only in their `Rules`. Each is checked against the same code on one device.

    python examples/train_gpt2.py --tiny                 # a made-up model, no download
    python examples/train_gpt2.py --parallelism tensor   # the released weights

On simulated devices all replicas share one memory, about 10 GiB in all. --layers 4 needs 6.
"""

import argparse
import functools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax

import reshard as rs

MESH = rs.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])

# The patterns start with *, so that they also match each weight's moments in the optimizer.
RULES = {
    "data": {"tokens": "S0,S0", "*wte.weight": "R,S0", "optimizer.*.weight": "S0,S0", "*": "R,R"},
    "tensor": {
        "tokens": "S0,R",
        "*wte.weight": "R,S0",
        "*c_attn.weight": "R,S1(split=3)",
        "*c_attn.bias": "R,S0(split=3)",
        "*c_fc.weight": "R,S1",
        "*c_fc.bias": "R,S0",
        "*c_proj.weight": "R,S0",
        "*": "R,R",
    },
    "fully-sharded": {"*.count": "R,R", "*": "S0,S0"},
}

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, eps=1e-6))
TEXT = (
    "A matrix that is too large for one device is cut into blocks, and each device holds one. "
    "When the next operation needs other blocks, the devices must exchange data, and the fewer "
    "bytes they send, the sooner the model learns. Nobody wants to write those exchanges by hand. "
)


def logits_of(params, tokens, heads, hint=lambda x: x):
    """`hint` sees the activations between blocks. `jax.jit` gains from a constraint there."""

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
        return hint(scaled * params[f"{name}.weight"] + params[f"{name}.bias"])

    def linear(x, name):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def attention(x, name):
        fused = jnp.split(linear(x, f"{name}.c_attn"), 3, axis=-1)
        q, k, v = (part.reshape(*tokens.shape, heads, -1) for part in fused)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(tokens.shape[1], dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
        return linear(mixed.reshape(x.shape), f"{name}.c_proj")

    x = hint(params["wte.weight"][tokens] + params["wpe.weight"][: tokens.shape[1]])
    for layer in range(sum(name.endswith("ln_1.weight") for name in params)):
        x = hint(x + attention(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn"))
        hidden = jax.nn.gelu(linear(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc"))
        x = hint(x + linear(hidden, f"h.{layer}.mlp.c_proj"))
    return norm(x, "ln_f") @ params["wte.weight"].T


def loss_of(params, tokens, heads, **hint):
    scores = jax.nn.log_softmax(logits_of(params, tokens[:, :-1], heads, **hint))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], axis=-1).mean()


def train_step(state, tokens, heads):
    loss, grads = jax.value_and_grad(loss_of)(state["params"], tokens, heads)
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}, loss


def initial_state(params):
    """Return the weights and the optimizer's zeros as NumPy arrays, which take no device memory."""
    shapes = jax.eval_shape(OPTIMIZER.init, params)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return {"params": params, "optimizer": zeros}


def distributed(params, tokens, heads, rules):
    """Return the training step under `rules`, with the state and the tokens that it takes."""
    state = rs.reshard(initial_state(params) | {"tokens": tokens}, rs.Rules(MESH, rules))
    tokens = state.pop("tokens")
    layouts = jax.tree.map(
        lambda t: t.dist_attr, state, is_leaf=lambda t: isinstance(t, rs.DistTensor)
    )
    step = functools.partial(train_step, heads=heads)
    return rs.spmd(step, (layouts, "R,R"), donate_argnums=0), state, tokens


def made_up(vocabulary=101, width=32, layers=2, batch=8, length=9):
    """Return random weights under GPT-2's names, and random tokens."""
    shapes = {"wte": (vocabulary, width), "wpe": (2 * (length - 1), width), "ln_f": (width,)}
    for layer in range(layers):
        shapes |= {
            f"h.{layer}.ln_1": (width,),
            f"h.{layer}.attn.c_attn": (width, 3 * width),
            f"h.{layer}.attn.c_proj": (width, width),
            f"h.{layer}.ln_2": (width,),
            f"h.{layer}.mlp.c_fc": (width, 4 * width),
            f"h.{layer}.mlp.c_proj": (4 * width, width),
        }
    rng, params = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        params[f"{name}.weight"] = rng.normal("ln_" in name, width**-0.5, shape).astype("float32")
        if name not in ("wte", "wpe"):
            params[f"{name}.bias"] = rng.normal(0, 0.02, shape[-1]).astype("float32")
    return params, rng.integers(0, vocabulary, (batch, length), np.int32)


def released(layers=12, batch=8, length=9):
    """Return the weights of openai-community/gpt2, and `TEXT` as its tokens."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    download = functools.partial(hf_hub_download, "openai-community/gpt2")
    weights = load_file(download("model.safetensors"))
    with open(download("vocab.json"), encoding="utf-8") as file:
        vocabulary = json.load(file)
    # Each word and mark of TEXT is one token, so no tokenizer is needed. Ġ stands for a space.
    words = TEXT.replace(" ", " Ġ").replace(",", " ,").replace(".", " .").split()[:-1]
    tokens = np.resize(np.array([vocabulary[word] for word in words], np.int32), (batch, length))
    dropped = tuple(f"h.{layer}." for layer in range(layers, 12))
    names = [n for n in weights if not n.startswith(dropped) and not n.endswith(".attn.bias")]
    return {name: weights[name] for name in names}, tokens


def run(forward, step, state, tokens, steps):
    """Return the first logits, the loss at each step and the trained weights, in NumPy."""
    logits, losses = np.array(forward(state["params"], tokens)), []
    for _ in range(steps):
        state, loss = step(state, tokens)
        losses.append(float(loss))
    return logits, losses, {name: np.array(x) for name, x in state["params"].items()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    tiny = os.environ.get("RESHARD_TINY") == "1"
    parser.add_argument("--tiny", action="store_true", default=tiny, help="a made-up model")
    parser.add_argument("--parallelism", choices=RULES, nargs="+", default=list(RULES))
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--layers", type=int, default=12, help="keep fewer, to save memory")
    parser.add_argument("--explain", action="store_true", help="list every inserted move")
    args = parser.parse_args(argv)

    rs.simulate_devices(MESH.size)
    (params, tokens), heads = (made_up(), 4) if args.tiny else (released(args.layers), 12)
    forward = functools.partial(logits_of, heads=heads)
    one_step = jax.jit(functools.partial(train_step, heads=heads))
    logits, losses, trained = run(
        jax.jit(forward), one_step, initial_state(params), tokens, args.steps
    )
    print("one device: losses", *(f"{loss:.5f}" for loss in losses))

    for name in args.parallelism:
        step, state, batch = distributed(params, tokens, heads, RULES[name])
        report = str(step.explain(state, batch))
        print(f"{name}: {report if args.explain else report.splitlines()[0]}", flush=True)
        its_logits, its_losses, its_weights = run(rs.spmd(forward), step, state, batch, args.steps)
        logit_error = np.abs(its_logits - logits).max() / np.abs(logits).max()
        weight_error = max(np.abs(its_weights.pop(key) - x).max() for key, x in trained.items())
        print("  losses", *(f"{loss:.5f}" for loss in its_losses))
        print(f"  largest errors: logits {logit_error:.1e} (relative), weights {weight_error:.1e}")
        np.testing.assert_allclose(its_losses, losses, rtol=1e-4)
        # One step changes a weight by about 1e-4.
        np.testing.assert_array_less([logit_error, weight_error], 1e-5)


if __name__ == "__main__":
    main()
