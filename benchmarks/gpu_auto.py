"""`rs.auto_parallel` on a model without remat, against `jax.jit` with the best remat policy.

XLA's GPU compiler builds both for H100s. Nothing is run.
"""

import functools
from unittest import mock

import jax

import reshard as rs
from benchmarks import gpu, models
from benchmarks.timing import ms, table
from reshard.devices.meshes import storage_sharding

BUDGETS = 12, 28, 72
MESH, TOKENS = gpu.mesh_of(8, 8), jax.ShapeDtypeStruct((128, 2049), "int32")
STATE = models.state_shapes(models.llama_shapes(models.LLAMA_8B))
POLICIES = {
    "Recompute all": jax.checkpoint,
    "Keep the weights' matmuls": functools.partial(
        jax.checkpoint, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
    "None": lambda layer: layer,
}


def _step(remat, **hint):
    """Return the training step, with `remat` in place of the model's `jax.checkpoint`."""

    def loss(params, tokens):
        with mock.patch("jax.checkpoint", remat):
            return gpu.mixed_precision_loss(params, tokens, models.LLAMA_8B, **hint)

    return models.training_step(loss)


def _under_jit(remat):
    rules = rs.Rules(MESH, models.llama_rules("fully-sharded"))
    specs = models.specs_of(STATE | {"tokens": TOKENS}, rules)
    state = jax.tree.map(storage_sharding, specs)
    rows = state.pop("tokens")
    step = _step(remat, hint=lambda x, _: jax.lax.with_sharding_constraint(x, rows))
    peer = jax.jit(step, in_shardings=(state, rows), out_shardings=(state, None), donate_argnums=0)
    return gpu.built(peer.lower(STATE, TOKENS))


def _figures(time, peak):
    return f"{ms(time.seconds)} ({peak / 2**30:.1f} GiB)"


def _row(gib, peers):
    step = rs.auto_parallel(
        _step(POLICIES["None"]),
        (STATE, TOKENS),
        MESH,
        memory_bytes=gib << 30,
        out_attrs=(rs.like(0), None),
        donate_argnums=0,
        time_limit=600,
    )
    ours, peak = gpu.built(step.lower())
    assert peak <= gib << 30
    fitting = [name for name, (_, held) in peers.items() if held <= gib << 30]
    best = min(fitting, key=lambda name: peers[name][0].seconds)
    speed = peers[best][0].seconds / ours.seconds
    row = [f"{gib} GiB", _figures(ours, peak), _figures(*peers[best]), best, f"**{speed:.2f}x**"]
    print(*row, flush=True)
    return row


def measure():
    rs.simulate_devices(MESH.size, machine="h100")
    peers = {name: _under_jit(remat) for name, remat in POLICIES.items()}
    header = ["Budget", "`auto_parallel`", "`jax.jit`", "Its remat policy", "Speed-up"]
    return (
        "**These programs were compiled, and not run.** Times are modelled [as above]"
        "(#compiled-for-h100s), and the memory in brackets is XLA's count. The step is adamw for "
        "a scanned Llama 8B on 64 H100s, with 128 sequences of 2,048 tokens, float32 weights and "
        "bfloat16 matmuls. `auto_parallel` gets the model with no `jax.checkpoint`, no layouts and "
        "no constraints. `jax.jit` gets fully sharded state, constraints on all activations, and "
        "the quickest of three policies that fits: `jax.checkpoint` around each layer, the same "
        "with `dots_with_no_batch_dims_saveable`, or none. With none it takes "
        f"{peers['None'][1] / 2**30:.0f} GiB.\n\n"
        + table(header, [_row(gib, peers) for gib in BUDGETS])
    )
