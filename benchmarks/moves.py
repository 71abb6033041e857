"""One tensor between pairs of layouts on 8 simulated devices, against XLA and device_put."""

import random
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import (
    MESH,
    DevicePut,
    interleaved,
    moving_pairs,
    sharding_of,
    table,
    timed,
    verify,
)

SIZES = {"16 KiB": (16, 101), "8 MiB": (128, 21), "64 MiB": (256, 7)}
"""The side of the cube, and how often each contender runs."""
PAIRS = 70
PLOT = Path(__file__).parent.parent / "docs" / "images" / "speed.svg"


def race(whole, source, target, repeats):
    """Return the peers' times over ours, and our first call's over XLA's."""
    tensor, sharding = rs.DistTensor(whole, source), sharding_of(target, whole.ndim)
    array, identity = tensor.to_jax(), jax.jit(lambda x: x, out_shardings=sharding)
    device_put = DevicePut(array, sharding)
    contenders = {
        "ours": lambda: tensor.reshard(target).block_until_ready(),
        "XLA": lambda: identity(array).block_until_ready(),
        "device_put": device_put,
    }
    first = {}
    for name, contender in contenders.items():
        first[name], result = timed(contender)
        verify(result.to_jax() if name == "ours" else result, whole, sharding)
        del result
    seconds = interleaved(contenders, repeats, before=device_put.prepare)
    ratios = {peer: seconds[peer] / seconds["ours"] for peer in ("XLA", "device_put")}
    return ratios | {"first": first["ours"] / first["XLA"]}


def measure():
    rs.simulate_devices(MESH.size)
    every_pair, results, rows, splits = moving_pairs(MESH, 3), {}, [], []
    pairs = random.Random(0).sample(every_pair, PAIRS)
    for size, (side, repeats) in SIZES.items():
        whole = np.arange(side**3, dtype=np.float32).reshape((side,) * 3)
        found = results[size] = {pair: race(whole, *pair, repeats) for pair in pairs}
        xla = {pair: result["XLA"] for pair, result in found.items()}
        worst = min(xla, key=xla.get)
        rows.append(
            [
                size,
                f"**{mean(found, 'XLA')}**",
                f"{xla[worst]:.2f}x, `{worst[0]}` to `{worst[1]}`",
                f"{sum(ratio < 1 / 1.1 for ratio in xla.values())} of {PAIRS}",
                mean(found, "device_put"),
                mean(found, "first"),
            ]
        )
        copied = {p: r for p, r in found.items() if not p[1].is_shard()}
        cut = {p: r for p, r in found.items() if p[1].is_shard()}
        splits.append(
            [size, *(mean(s, peer) for peer in ("XLA", "device_put") for s in (copied, cut))]
        )
    plot(results)
    header = ["Tensor", "Against XLA", "Worst pair", "Pairs over 1.1x XLA's time"]
    kinds = ["target has replicas", "target has none"]
    counts = ", ".join(f"{repeats} times at {size}" for size, (_, repeats) in SIZES.items())
    return "\n\n".join(
        [
            "A float32 cube moves from one layout to another on a 2x4 mesh of simulated devices, "
            f"with default options. There are {len(every_pair)} pairs of layouts made of `R`, "
            f"`S0`, `S1` and `S2` between which data has to move, and {PAIRS} of them are drawn at "
            "random with a fixed seed. XLA is `jax.jit(lambda x: x, out_shardings=...)`.",
            f"Every pair is timed alike: the three contenders take turns, {counts}. A ratio is the "
            "other's median time over ours, with Python's overhead, so above 1 we are faster. The "
            "table gives geometric means over the pairs. The columns on single pairs include the "
            "noise of single timings. The last column is the other way round: it is the time of "
            "our first call, which plans and compiles, over that of XLA's.",
            table([*header, "Against `device_put`", "Our first call over XLA's"], rows),
            "![Speed against XLA for each pair of layouts](images/speed.svg)",
            "A target has replicas if several devices hold the same block. On simulated devices, "
            "`device_put` builds the tensor once on the host, and replicas can then share that "
            "memory, which real devices cannot do. So here are the same runs, by kind of target:",
            table(
                ["Tensor", *(f"{p}, {k}" for p in ("XLA", "`device_put`") for k in kinds)], splits
            ),
        ]
    )


def mean(results, key):
    return f"{geometric_mean(result[key] for result in results.values()):.2f}x"


def plot(results):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (size, found), style in zip(results.items(), [":", "--", "-"], strict=True):
        axes.plot(sorted(result["XLA"] for result in found.values()), style, label=size)
    axes.axhline(1, color="gray", linewidth=0.7)
    axes.set(xlabel="pairs of layouts, sorted", ylabel="XLA's time over ours", yscale="log")
    axes.set_yticks(ticks := [0.5, 1, 2, 4, 8], [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(PLOT, metadata={"Date": None})
