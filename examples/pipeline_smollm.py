"""Fine-tune SmolLM2-135M-Instruct on 2 stages with tensor parallelism inside, and compare.

The model is that of llama.py, and says nothing of stages. Its layers are one scan, which is cut
unevenly since the last stage also runs the head. That is the embedding, so both stages read it.

    python examples/pipeline_smollm.py [--tiny]

It downloads 270 MB, and needs `pip install ".[examples]"`. `--tiny` makes up a model.
"""

import functools
import sys
import time

import jax
import llama
import numpy as np
import optax

import reshard as rs

TINY = llama.TINY._replace(layers=3)
STEPS, MICROBATCHES = 3, 4
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.02, momentum=0.9))
TEXTS = [
    "A pipeline gives each stage some layers of the model, and only the activations pass on.",
    "While the second stage works on one microbatch, the first has already begun with the next.",
    "The embedding is also the head, so its gradient has one part on each of the two stages.",
    "Each weight is updated where it lies, and for the global norm every stage sends one number.",
]


def step(state, tokens, config):
    gradient = jax.value_and_grad(functools.partial(llama.loss, config=config))
    value, gradients = rs.microbatched(gradient, MICROBATCHES)(state["params"], tokens)
    updates, optimizer = OPTIMIZER.update(gradients, state["optimizer"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer}, value


def layouts(mesh, config):
    """Along "pp", a stack is cut into layers. Along "tp", it is cut by heads or by hidden units."""
    first = config.layers * 2 // 3
    layers, heads = f"S0(sizes=({first},{config.layers - first}))", f"(unit={config.head_size})"
    inside = {
        **dict.fromkeys("qkv", f"S1{heads}"),
        **dict.fromkeys(["gate", "up"], "S1"),
        **dict.fromkeys(["attention_norm", "mlp_norm"], "R"),
        "o": f"S2{heads}",
        "down": "S2",
    }
    return {
        "embedding": rs.TensorDistAttr(mesh[0], "S0"),
        "layers": {name: rs.TensorDistAttr(mesh, [layers, cut]) for name, cut in inside.items()},
        "final_norm": rs.TensorDistAttr(mesh[1], "R"),
    }


def trained(title, train, state, tokens):
    """Return the loss of each step, and the weights after the last."""
    losses = []
    for number in range(STEPS):
        start = time.perf_counter()
        state, value = train(state, tokens)
        losses.append(float(value))
        print(f"{title}, step {number}: loss {losses[-1]:.5f}, {time.perf_counter() - start:.1f} s")
    weights = jax.tree.leaves(state["params"], lambda x: isinstance(x, rs.DistTensor))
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
    params, f = llama.with_layers(params), functools.partial(step, config=config)
    state = {"params": params, "optimizer": OPTIMIZER.init(params)}

    mesh = rs.ProcessMesh([[0, 1], [2, 3]], ["pp", "tp"])
    targets = layouts(mesh, config)
    momentum = optax.tree.set(state["optimizer"], trace=targets)
    placed = rs.reshard(state, {"params": targets, "optimizer": momentum})
    train = rs.pipeline(f, mesh, (rs.like(0), None), donate_argnums=0)
    print(train.explain(placed, tokens))
    losses, weights = trained("2 stages x TP", train, placed, tokens)

    expected_losses, expected = trained("One device", jax.jit(f), state, tokens)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    worst = max(np.abs(a - b).max() for a, b in zip(weights, expected, strict=True))
    assert worst < 1e-5, worst
    print(f"Losses and weights are those of one device, the weights to within {worst:.1e}.")


if __name__ == "__main__":
    main()
