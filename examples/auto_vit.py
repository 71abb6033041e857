"""Train a library's vision transformer in a third of the memory that data parallelism needs.

The model is ViT-Tiny from Equimo, as that library builds it: with dropout, and with no layouts and
no `jax.checkpoint`. Memory is XLA's count for the compiled step on one of 4 simulated devices.

    python examples/auto_vit.py [--tiny]

It needs `pip install ".[examples]"`. Weights and images are random. `--tiny` shrinks the model.
"""

import sys

import equinox as eqx
import jax
import numpy as np
import optax

import reshard as rs

DEVICES, IMAGES, IS_TINY = 4, 16, "--tiny" in sys.argv
OPTIMIZER = optax.sgd(1e-3) if IS_TINY else optax.adamw(1e-4, eps=1e-4)
SMALLER = {"dim": 12, "depths": [8], "img_size": 16, "patch_size": 2, "num_classes": 10}


def model_and_batch():
    from equimo.models import vit_tiny_patch16_224  # This starts JAX, so the devices come first.

    changes = SMALLER if IS_TINY else {}
    model = vit_tiny_patch16_224(key=jax.random.key(0), drop_path_rate=0.1, **changes)
    rng, size = np.random.default_rng(0), changes.get("img_size", 224)
    images = rng.standard_normal((IMAGES, 3, size, size), np.float32)
    return model, (images, rng.integers(10, size=IMAGES, dtype=np.int32))


def peak_bytes(lowered):
    """Return XLA's count of arguments, results and temporaries, less what is donated."""
    sizes = lowered.compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


def data_parallel(train):
    """Return the step in plain JAX, with the batch cut by rows and all else on every device."""
    mesh = jax.sharding.Mesh(jax.devices()[:DEVICES], "data")
    whole, rows = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    return jax.jit(
        train, in_shardings=(whole, whole, whole, rows), out_shardings=whole, donate_argnums=(0, 1)
    )


def main():
    rs.simulate_devices(DEVICES)
    model, batch = model_and_batch()
    params, rest = eqx.partition(model, eqx.is_array)

    def loss(params, key, images, labels):
        model, keys = eqx.combine(params, rest), jax.random.split(key, len(images))
        logits = jax.vmap(lambda image, key: model(image, key=key, inference=False))(images, keys)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def train(params, state, key, batch):
        value, grads = jax.value_and_grad(loss)(params, key, *batch)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    args = params, OPTIMIZER.init(params), jax.random.key(1), batch
    usual = peak_bytes(data_parallel(train).lower(*args))
    step = rs.auto_parallel(
        train,
        args,
        DEVICES,
        memory_bytes=usual // 3,
        out_attrs=(rs.like(0), rs.like(1), None),
        donate_argnums=(0, 1),
        time_limit=1 if IS_TINY else 60,
    )
    print(step.explain())
    ours = peak_bytes(step.lower())
    print(f"Data parallelism takes {usual / 2**20:.2f} MiB, and this step {ours / 2**20:.2f} MiB.")
    assert 3 * ours <= usual

    weights, _, value = step(*rs.reshard(args, step.in_attrs))
    expected, _, expected_value = jax.jit(train)(*args)
    np.testing.assert_allclose(float(value), expected_value, rtol=1e-5)
    # A step changes a weight by about 1e-4.
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(b.numpy(), a, atol=2e-6), expected, weights
    )
    print(f"Loss {float(value):.5f}. The loss and the weights are those of one device.")


if __name__ == "__main__":
    main()
