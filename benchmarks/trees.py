"""Whole trees, against one `jax.jit` over the tree with `out_shardings`."""

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import MESH, interleaved, ms, sharding_of, table, verify
from examples import gpt2


def forget():
    """Drop every compiled program and, as any change of the registry does, every plan."""
    jax.clear_caches()
    rs.functions.register_reshard_function(rs.functions.RToSReshardFunction()).remove()


def race(values, sources, targets, repeats):
    tree = rs.reshard(values, sources)
    arrays = {name: tensor.to_jax() for name, tensor in tree.items()}
    shardings = {name: sharding_of(targets.match(name), x.ndim) for name, x in values.items()}
    identity = jax.jit(lambda tree: tree, out_shardings=shardings)
    contenders = {
        "XLA": lambda: jax.block_until_ready(identity(arrays)),
        "ours": lambda: jax.block_until_ready(rs.reshard(tree, targets)),
    }
    for function in contenders.values():
        for name, leaf in zip(sorted(values), jax.tree.leaves(function()), strict=True):
            verify(leaf, values[name], shardings[name])
    warm, first = interleaved(contenders, repeats), interleaved(contenders, 5, before=forget)
    return [
        cell
        for times in (warm, first)
        for cell in (
            ms(times["ours"]),
            ms(times["XLA"]),
            f"**{times['XLA'] / times['ours']:.2f}x**",
        )
    ]


def measure():
    rs.simulate_devices(MESH.size)
    rng, rows = np.random.default_rng(0), []
    small = {f"t{n}": rng.random((32, 32), np.float32) for n in range(200)}
    for source in ("S0,S0", "S0,S1"):
        rules = rs.Rules(MESH, {"*": source}), rs.Rules(MESH, {"*": "R,R"})
        rows.append([f"200 tensors of 4 KiB, `{source}` to `R,R`", *race(small, *rules, 41)])

    # JAX has neither uneven nor fused shards, so both contenders get plain, even ones.
    weights = gpt2.released_weights()
    weights["wte.weight"] = np.pad(weights["wte.weight"], [(0, 3), (0, 0)])
    plain = {key: (dp, tp.partition("(")[0]) for key, (dp, tp) in gpt2.PLACEMENTS.items()}
    rules = rs.Rules(MESH, plain), rs.Rules(MESH, {k: ("R", tp) for k, (_, tp) in plain.items()})
    rows.append(["GPT-2, FSDP x TP to TP", *race(weights, *rules, 9)])
    return "\n\n".join(
        [
            "`rs.reshard` on a 2x4 mesh, against one `jax.jit` over the tree with `out_shardings`. "
            "GPT-2's vocabulary is padded and its fused weights are cut plainly, so that JAX can "
            "express the layouts. A first call starts with no plan or program in any cache.",
            table(["Tree", "Ours", "XLA", "Ratio", "Our first call", "XLA's", "Ratio"], rows),
        ]
    )
