"""The first call of a deep training step, which traces, chooses layouts and compiles."""

import reshard as rs
from benchmarks.timing import MESH, in_a_fresh_process, table
from benchmarks.train_step import Trainer, gpt2_case

LAYERS = 32


def first_call(parallelism, contender):
    rs.simulate_devices(MESH.size)
    case = gpt2_case(parallelism, layers=LAYERS, width=64, vocabulary=512, length=33)
    trainer = Trainer(*getattr(case, contender)())
    trainer.advance()
    return trainer.seconds[0]


def measure():
    rows = []
    for parallelism in "tensor", "fully-sharded":
        ours, peer = (
            in_a_fresh_process(first_call, parallelism, c) for c in ("under_spmd", "under_jit")
        )
        rows.append([parallelism, f"{ours:.0f} s", f"{peer:.0f} s", f"**{ours / peer:.2f}**"])
    method = (
        f"GPT-2's adamw step with {LAYERS} unrolled layers on 2x4, from the call to its result. "
        "Each is timed once, in a fresh process."
    )
    return f"{method}\n\n{table(['Parallelism', '`spmd`', '`jax.jit`', 'Ratio'], rows)}"
