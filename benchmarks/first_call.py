"""The first call of a deep training step, which traces, chooses layouts and compiles."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import reshard as rs
from benchmarks.timing import MESH, table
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
        seconds = []
        for contender in "under_spmd", "under_jit":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds.append(pool.submit(first_call, parallelism, contender).result())
        ours, peer = seconds
        rows.append([parallelism, f"{ours:.0f} s", f"{peer:.0f} s", f"**{ours / peer:.2f}**"])
    method = (
        f"GPT-2's adamw step with {LAYERS} unrolled layers on 2x4, from the call to its result. "
        "Each is timed once, in a fresh process."
    )
    return f"{method}\n\n{table(['Parallelism', '`spmd`', '`jax.jit`', 'Ratio'], rows)}"
