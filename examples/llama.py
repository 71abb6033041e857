"""A Llama-style model in plain JAX: its form in training, its form in serving, and decoding.

Matrices are (outputs, inputs). The trainer stacks each weight over the layers.
"""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import reshard as rs


class Config(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    rope_base: float = 10_000.0
    epsilon: float = 1e-5

    @property
    def head_size(self):
        return self.width // self.heads


TINY = Config(layers=2, width=48, hidden=64, heads=3, kv_heads=1, vocabulary=96)
PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
NEW_TOKENS = 8

NAMES_IN_CHECKPOINT = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}


def training_shapes(config):
    layers, width, hidden = config.layers, config.width, config.hidden
    return {
        **dict.fromkeys(["q", "o"], (layers, width, width)),
        **dict.fromkeys(["k", "v"], (layers, config.kv_heads * config.head_size, width)),
        **dict.fromkeys(["gate", "up"], (layers, hidden, width)),
        **dict.fromkeys(["attention_norm", "mlp_norm"], (layers, width)),
        "down": (layers, width, hidden),
        "embedding": (config.vocabulary, width),
        "final_norm": (width,),
    }


def made_up(config):
    """Return random float32 weights in the trainer's form."""
    rng = np.random.default_rng(0)
    return {
        name: rng.standard_normal(shape, np.float32) / (1 if "norm" in name else 4)
        for name, shape in training_shapes(config).items()
    }


def download():
    """Return the folder of SmolLM2-135M-Instruct."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return Path(path).parent


def released(folder):
    """Return the config of a downloaded model, and its float32 weights in the trainer's form."""
    from safetensors.numpy import load_file

    settings = json.loads(Path(folder, "config.json").read_text())
    config = Config(
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        hidden=settings["intermediate_size"],
        heads=settings["num_attention_heads"],
        kv_heads=settings["num_key_value_heads"],
        vocabulary=settings["vocab_size"],
        rope_base=settings["rope_theta"],
        epsilon=settings["rms_norm_eps"],
    )
    tensors = load_file(Path(folder, "model.safetensors"))
    params = {
        ours: np.stack([tensors[f"model.layers.{n}.{theirs}.weight"] for n in range(config.layers)])
        for ours, theirs in NAMES_IN_CHECKPOINT.items()
    }
    params["embedding"] = tensors["model.embed_tokens.weight"]
    params["final_norm"] = tensors["model.norm.weight"]
    return config, {name: x.astype(np.float32) for name, x in params.items()}


def training_rules(mesh):
    """FSDP, which cuts every weight along the model's width."""
    return rs.Rules(mesh, {"o": "S1", "down": "S1", "*": "S-1"})


def with_layers(params):
    """Return the trainer's weights with the stacked ones under "layers", as `loss` takes them."""
    layers = {name: params[name] for name in NAMES_IN_CHECKPOINT}
    return {name: x for name, x in params.items() if name not in layers} | {"layers": layers}


def loss(params, tokens, config, *, scan=True, remat=True, hint=lambda x: x):
    """Return the loss of predicting each next token. `hint` sees the activations between blocks."""
    tokens, labels = tokens[:, :-1], tokens[:, 1:]
    half = config.head_size // 2
    positions = np.arange(tokens.shape[1])[:, None, None]
    angles = positions / config.rope_base ** (np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def normalized(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon) * scale

    def heads(x, weight):
        return (x @ weight.T).reshape(*tokens.shape, -1, config.head_size)

    def rotated(x):
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def layer(x, weights):
        h = hint(normalized(x, weights["attention_norm"]))
        q, k, v = (heads(h, weights[name]) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = hint(x + mixed.reshape(x.shape) @ weights["o"].T)
        h = hint(normalized(x, weights["mlp_norm"]))
        hidden = jax.nn.silu(h @ weights["gate"].T) * (h @ weights["up"].T)
        return hint(x + hidden @ weights["down"].T), None

    layer = jax.checkpoint(layer) if remat else layer
    x = hint(params["embedding"][tokens])
    if scan:
        x, _ = jax.lax.scan(layer, x, params["layers"])
    else:
        for weights in params["layers"]:
            x, _ = layer(x, weights)
    logits = hint(normalized(x, params["final_norm"])) @ params["embedding"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1).mean()


def serving_rules(mesh, config):
    """Tensor parallelism: each device has whole heads, and its part of each fused weight."""
    return rs.Rules(
        mesh,
        {
            "*.qkv": f"S0(split=3,unit={config.head_size})",
            "*.o": f"S1(unit={config.head_size})",
            "*.gate_up": "S0(split=2)",
            "*.down": "S1",
            "*norm": "R",
            "*": "S0",
        },
    )


def to_serving(params, config):
    """Return the server's form: bfloat16, a dict for each layer, fused matrices and a tied head."""
    params = {name: x.astype(jnp.bfloat16) for name, x in params.items()}

    def one_for_each_query(x):
        heads = x.reshape(config.kv_heads, config.head_size, config.width)
        return jnp.repeat(heads, config.heads // config.kv_heads, axis=0).reshape(-1, config.width)

    def layer(n):
        q, k, v, gate, up = (params[name][n] for name in ("q", "k", "v", "gate", "up"))
        return {
            "qkv": jnp.concatenate([q, one_for_each_query(k), one_for_each_query(v)]),
            "gate_up": jnp.concatenate([gate, up]),
            **{name: params[name][n] for name in ("o", "down", "attention_norm", "mlp_norm")},
        }

    return {
        "embedding": params["embedding"],
        "layers": [layer(n) for n in range(config.layers)],
        "final_norm": params["final_norm"],
        "head": params["embedding"],
    }


def next_token(weights, tokens, length, config):
    """Return the likeliest token after `tokens[:length]`. Activations are float32."""
    positions, half = np.arange(len(tokens)), config.head_size // 2
    angles = positions[:, None, None] * config.rope_base ** (-np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def normalized(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon) * scale

    def rotated(x):
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = weights["embedding"][tokens].astype(jnp.float32)
    for layer in weights["layers"]:
        qkv = normalized(x, layer["attention_norm"]) @ layer["qkv"].T
        q, k, v = (part.reshape(len(x), config.heads, -1) for part in jnp.split(qkv, 3, axis=1))
        scores = jnp.einsum("qhd,khd->hqk", rotated(q), rotated(k)) / config.head_size**0.5
        shares = jax.nn.softmax(jnp.where(positions[:, None] >= positions, scores, -jnp.inf))
        x += jnp.einsum("hqk,khd->qhd", shares, v).reshape(x.shape) @ layer["o"].T
        gate, up = jnp.split(normalized(x, layer["mlp_norm"]) @ layer["gate_up"].T, 2, axis=1)
        x += (jax.nn.silu(gate) * up) @ layer["down"].T
    return jnp.argmax(weights["head"] @ normalized(x[length - 1], weights["final_norm"]))


def decode(next_token, weights, prompt):
    """Return the tokens that follow the prompt, each the likeliest."""
    tokens = np.array(prompt + [0] * NEW_TOKENS, np.int32)
    for length in range(len(prompt), len(tokens)):
        tokens[length] = next_token(weights, tokens.copy(), np.int32(length)).item()
    return tokens[len(prompt) :].tolist()
