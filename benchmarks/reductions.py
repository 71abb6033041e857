"""What an average costs over a sum, and the all-reduces side by side."""

import functools

import numpy as np

import reshard as rs
from benchmarks.timing import interleaved, ms, table
from reshard.units import format_bytes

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
            {kind: reduction(64 << 20, kind, target) for kind in ("sum", "avg")}, 31
        )
        averages.append([name, *map(ms, times.values()), f"**{times['avg'] / times['sum']:.2f}**"])
    for size in (1 << power for power in range(10, 27, 4)):
        contenders = {name: reduction(size, "sum", "R", name) for name in ALGORITHMS}
        times = interleaved(contenders, 11 if size > 1 << 22 else 101)
        best = min(times[name] for name in ALGORITHMS[:-1])
        rows.append(
            [format_bytes(size), *map(ms, times.values()), f"**{times['auto'] / best:.2f}**"]
        )
    return "\n\n".join(
        [
            "Float32 terms on a line of 8 devices. First the cost of an average, at 64 MiB a term:",
            table(["Move", "sum", "avg", "avg over sum"], averages),
            "Then a sum to `R` under each value of `Options.all_reduce`:",
            table(["Term", *ALGORITHMS, "auto over the best"], rows),
        ]
    )
