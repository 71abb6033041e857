"""What an average costs over a sum, and the all-reduces side by side."""

import functools

import numpy as np

import reshard as rs
from benchmarks.timing import interleaved, ms, table
from reshard.utils.units import format_bytes

LINE = rs.ProcessMesh(range(8), ["dp"])
ALGORITHMS = ("native", "circulant", "pipelined", "auto")


def reduction(size, name, target, algorithm="auto"):
    """Return a checked call that reduces `size` bytes a device."""
    base = np.arange(size // 4, dtype=np.float32) % 1024
    terms = {process: base + process for process in LINE.process_ids}
    tensor = rs.DistTensor.from_local(terms, rs.TensorDistAttr(LINE, f"P({name})"))
    move = functools.partial(tensor.reshard, target, options=rs.Options(all_reduce=algorithm))
    np.testing.assert_array_equal(move().numpy(), (base + 3.5) * (8 if name == "sum" else 1))
    return lambda: move().block_until_ready()


def measure():
    rs.simulate_devices(LINE.size)
    averages, rows = [], []
    for target, name in [("R", "all-reduce"), ("S0", "reduce-scatter")]:
        times = interleaved(
            {kind: reduction(64 << 20, kind, target) for kind in ("sum", "avg")}, 15
        )
        averages.append([name, *map(ms, times.values()), f"**{times['avg'] / times['sum']:.2f}**"])
    for size in (1 << power for power in range(10, 27, 4)):
        contenders = {name: reduction(size, "sum", "R", name) for name in ALGORITHMS}
        times = interleaved(contenders, 7 if size > 1 << 22 else 101)
        best = min(times[name] for name in ALGORITHMS[:-1])
        rows.append(
            [format_bytes(size), *map(ms, times.values()), f"**{times['auto'] / best:.2f}**"]
        )
    return "\n\n".join(
        [
            "Each of 8 simulated devices holds one float32 term of a Partial tensor. An all-reduce "
            "gives every device the whole result, and a reduce-scatter gives each an eighth. First "
            "comes what an average costs over a sum, at 64 MiB a term:",
            table(["Move", "sum", "avg", "avg over sum"], averages),
            "Then the all-reduce of a sum, by each algorithm that `Options.all_reduce` can name. "
            "`auto` picks one of the other three, so a ratio below 1 is noise.",
            table(["Term", *ALGORITHMS, "auto over the best"], rows),
        ]
    )
