"""Train SmolLM2-135M-Instruct for a step within a budget of memory, with no layout written by hand.

With adamw, data parallelism would hold more than 2 GiB on each device. The budget is 1 GiB.

    python examples/auto_smollm.py [--tiny]

It downloads 270 MB, and needs `pip install ".[examples]"`. `--tiny` makes up a model.
"""

import functools
import sys

import jax
import llama
import numpy as np
import optax

import reshard as rs

DEVICES, OPTIMIZER = 4, optax.adamw(1e-4, eps=1e-6)
TEXT = (
    "A model that is too large for one device is cut into blocks, and each device holds some of "
    "them. Which cuts are best depends on the shapes, on the links and on the memory. "
) * 4


def train(params, state, tokens, *, config):
    loss, grads = jax.value_and_grad(llama.loss)(params, tokens, config)
    updates, state = OPTIMIZER.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def data():
    """Return the config, the weights, a batch of tokens and the budget."""
    if "--tiny" in sys.argv:
        tokens = np.random.default_rng(0).integers(llama.TINY.vocabulary, size=(4, 5))
        return llama.TINY, llama.made_up(llama.TINY), np.int32(tokens), 360_000
    from tokenizers import Tokenizer

    folder = llama.download()
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(TEXT).ids
    return *llama.released(folder), np.int32(tokens[: 4 * 17]).reshape(4, 17), 1 << 30


def main():
    rs.simulate_devices(DEVICES)
    config, params, tokens, budget = data()
    params, f = llama.with_layers(params), functools.partial(train, config=config)
    whole = 4 * sum(x.nbytes for x in jax.tree.leaves(params))
    print(f"Weights, gradients and moments are {whole / budget:.1f} times the budget.")

    step = rs.auto_parallel(
        f,
        (params, jax.eval_shape(OPTIMIZER.init, params), tokens),
        DEVICES,
        memory_bytes=budget,
        out_attrs=(rs.like(0), rs.like(1), None),
        donate_argnums=(0, 1),
    )
    print(step.explain())
    weights, batch = rs.reshard((params, tokens), step.in_attrs[::2])
    state = rs.spmd(OPTIMIZER.init, step.in_attrs[1])(weights)
    weights, state, loss = step(weights, state, batch)

    expected, _, expected_loss = jax.jit(f)(params, OPTIMIZER.init(params), tokens)
    np.testing.assert_allclose(float(loss), expected_loss, rtol=1e-5)
    # A step changes a weight by about 1e-4.
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(b.numpy(), a, atol=2e-5), expected, weights
    )
    print(f"Loss {float(loss):.5f}. The loss and the weights are those of one device.")


if __name__ == "__main__":
    main()
