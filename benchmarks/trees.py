"""Whole trees, against one `jax.jit` over the tree with `out_shardings`, and `jax.device_put`."""

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import (
    MESH,
    DevicePut,
    collectives_in,
    interleaved,
    ms,
    sharding_of,
    table,
    verify,
)
from examples import gpt2

TINY_TENSORS, TINY_SHAPE = 200, (32, 32)
TINY_REPEATS, MODEL_REPEATS, FIRST_CALLS = 21, 7, 3
GPT2_PLACEMENTS = {key: (dp, tp.partition("(")[0]) for key, (dp, tp) in gpt2.PLACEMENTS.items()}
"""FSDP x TP with plain cuts, since JAX cannot cut a fused weight part by part."""


def gpt2_rules(mesh):
    """Return the rules for FSDP x TP on a mesh of two axes, and those for TP alone."""
    without_fsdp = {key: ("R", tp) for key, (_, tp) in GPT2_PLACEMENTS.items()}
    return rs.Rules(mesh, GPT2_PLACEMENTS), rs.Rules(mesh, without_fsdp)


def forget():
    """Drop every compiled program and every plan."""
    jax.clear_caches()


def race(values, sources, targets, repeats):
    """Return the cells of a tree's row for later calls, and those for first calls."""
    tree = rs.reshard(values, sources)
    arrays = {name: tensor.to_jax() for name, tensor in tree.items()}
    shardings = {name: sharding_of(targets.match(name), x.ndim) for name, x in values.items()}
    identity = jax.jit(lambda tree: tree, out_shardings=shardings)
    device_put = DevicePut(arrays, shardings)
    contenders = {
        "ours": lambda: jax.block_until_ready(rs.reshard(tree, targets)),
        "XLA": lambda: jax.block_until_ready(identity(arrays)),
        "device_put": device_put,
    }
    for function in contenders.values():
        for name, leaf in zip(sorted(values), jax.tree.leaves(function()), strict=True):
            verify(leaf, values[name], shardings[name])
    collectives = collectives_in(identity, arrays).total()

    def cells(repeats, before):
        seconds = interleaved(contenders, repeats, before)
        ours = seconds.pop("ours")
        return [ms(ours), *(f"{ms(peer)}, **{peer / ours:.2f}x**" for peer in seconds.values())]

    later = cells(repeats, device_put.prepare)
    return [*later, collectives], cells(FIRST_CALLS, lambda: (forget(), device_put.prepare()))


def measure():
    rs.simulate_devices(MESH.size)
    # JAX has no uneven shards, so the vocabulary is padded.
    weights = gpt2.released_weights()
    weights["wte.weight"] = np.pad(weights["wte.weight"], [(0, 3), (0, 0)])
    rows = {"GPT-2, FSDP x TP to TP": race(weights, *gpt2_rules(MESH), MODEL_REPEATS)}

    rng = np.random.default_rng(0)
    small = {f"t{n}": rng.random(TINY_SHAPE, np.float32) for n in range(TINY_TENSORS)}
    for source in ("S0,S0", "S0,S1"):
        rules = rs.Rules(MESH, {"*": source}), rs.Rules(MESH, {"*": "R,R"})
        name = f"{TINY_TENSORS} tensors of 4 KiB, `{source}` to `R,R`"
        rows[name] = race(small, *rules, TINY_REPEATS)
    header = ["Tree", "Ours", "XLA", "`device_put`"]
    return "\n\n".join(
        [
            "`rs.reshard` moves a whole tree on a 2x4 mesh of simulated devices. XLA is one "
            "`jax.jit` over the tree with `out_shardings`, and `device_put` is one call on the "
            "tree. GPT-2 is the released model. It goes from being cut over both axes (fully "
            "sharded and tensor-parallel, FSDP x TP) to being cut over one (TP). Its vocabulary is "
            "padded and its fused weights are cut plainly, so that JAX can express the layouts. "
            "Beside a peer's time is that time over ours, so above 1 we are faster.",
            table(
                [*header, "XLA's collectives"],
                [[name, *later] for name, (later, _) in rows.items()],
            ),
            "**The gain over XLA on the small tensors comes from something that XLA lacks on "
            "CPU.** We pack many tensors into one collective, and its CPU backend gathers each "
            "tensor by itself, as the last column shows. Its GPU compiler has a pass that combines "
            "gathers, so do not expect this ratio there. `device_put` runs no collective here: it "
            "copies through the host, whose memory simulated devices share.",
            "The first call, with no plan or program in any cache:",
            table(header, [[name, *first] for name, (_, first) in rows.items()]),
        ]
    )
