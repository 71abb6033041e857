"""One tensor between all pairs of layouts on 8 simulated devices, against XLA and device_put."""

import sys
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import MESH, interleaved, moving_pairs, sharding_of, table, timed, verify

SIZES = {"16 KiB": (16, 101), "8 MiB": (128, 21), "64 MiB": (256, 5)}
"""The side of the cube, and how often each contender runs."""
PLOT = Path(__file__).parent.parent / "docs" / "images" / "speed.svg"


def race(whole, source, target, repeats):
    """Return the peers' times over ours, and our first call's over XLA's."""
    tensor, sharding = rs.DistTensor(whole, source), sharding_of(target, whole.ndim)
    array, identity = tensor.to_jax(), jax.jit(lambda x: x, out_shardings=sharding)
    shards = [shard.data for shard in array.addressable_shards]

    def device_put():
        # An array keeps the host copy that device_put makes of it, so each call gets a new one.
        fresh = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
        return jax.device_put(fresh, sharding).block_until_ready()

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

    def against(peer, repeats):
        seconds = interleaved({name: contenders[name] for name in ("ours", peer)}, repeats)
        return seconds[peer] / seconds["ours"]

    xla = against("XLA", repeats)
    return {
        "XLA": xla,
        "settled": xla if xla > 1 / 1.05 else against("XLA", 5 * repeats),
        "device_put": against("device_put", repeats // 2 + 1),
        "first": first["ours"] / first["XLA"],
    }


def measure():
    rs.simulate_devices(MESH.size)
    pairs, results, rows, splits = moving_pairs(MESH, 3), {}, [], []
    for size, (side, repeats) in SIZES.items():
        whole = np.arange(side**3, dtype=np.float32).reshape((side,) * 3)
        found = results[size] = {}
        for source, target in pairs:
            found[source, target] = race(whole, source, target, repeats)
            print(size, source, target, found[source, target], file=sys.stderr)
        xla = {pair: result["settled"] for pair, result in found.items()}
        worst = min(xla, key=xla.get)
        rows.append(
            [
                size,
                f"**{mean(found, 'XLA')}**",
                f"{xla[worst]:.2f}x, `{worst[0]}` to `{worst[1]}`",
                sum(ratio < 1 / 1.1 for ratio in xla.values()),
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
    return "\n\n".join(
        [
            f"A float32 cube on a 2x4 mesh, with default options, over all {len(pairs)} pairs of "
            "layouts of `R`, `S0`, `S1` and `S2` that move data. XLA is `jax.jit(identity, "
            "out_shardings=...)`. Figures are geometric means of the peer's time over ours, "
            "Python's dispatch included. The first call plans and compiles. For the two columns "
            "on single pairs, one that came out over 5% slower is timed again, five times as "
            "often.",
            table([*header, "Against `device_put`", "Our first call over XLA's"], rows),
            "![Speed against XLA for each pair of layouts](images/speed.svg)",
            "On simulated devices, `device_put` builds the tensor once on the host and lets all "
            "replicas share one buffer, which real devices cannot do. The same runs, by target:",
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
