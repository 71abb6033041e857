"""Llama 70B for 512 H100s: the time to plan it, and its stages under XLA's GPU compiler."""

import functools
import time
from unittest import mock

import jax

import reshard as rs
from benchmarks import models
from benchmarks.auto import LLAMA_70B
from benchmarks.gpu import mixed_precision_loss
from benchmarks.timing import in_a_fresh_process, ms, peak_bytes, table
from reshard.transforms.auto_parallel.budget import Budget

DEVICES, STAGES, SEQUENCES = 512, 8, 2048


def _gib(size):
    return f"{size / 2**30:.1f} GiB"


def compiled_peaks(report, lowered):
    """Yield XLA's peak of each stage. Programs that differ only in their devices compile once."""
    known = {}
    for stage, programs in zip(report.stages, lowered, strict=True):
        peaks = []
        for name, program in programs.items():
            if (text := program.as_text()) not in known:
                known[text] = peak_bytes(program.compile())
            peaks.append(known[text] + stage.held_beside[name])
        yield max(peaks)


def planned(stages, config=LLAMA_70B, devices=DEVICES, sequences=SEQUENCES):
    """Return a row on the plan, and if the stages were asked for, a row on each."""
    rs.simulate_devices(devices, machine="h100")
    f = models.training_step(
        functools.partial(mixed_precision_loss, config=config), rs.microbatched
    )
    tokens = jax.ShapeDtypeStruct((sequences, 2049), "int32")
    args = models.state_shapes(models.llama_shapes(config)), tokens
    settings = {"out_attrs": (rs.like(0), None), "donate_argnums": 0, "stages": stages}
    start = time.process_time()
    # With the check, a stage that XLA finds too large would be planned again, and never be seen.
    with mock.patch.object(Budget, "needs_check", return_value=False):
        step = rs.auto_parallel(f, args, devices, time_limit=3600, **settings)
        report = step.explain()
        seconds, is_pipeline = time.process_time() - start, len(step.stages) > 1
        row = [
            f"`stages={stages}`",
            f"**{seconds:.0f} s**",
            f"{len(step.stages)} of {'x'.join(map(str, step.stages[0].shape))}",
            f"{report.microbatches}, {report.schedule}" if is_pipeline else "",
            ms(report.seconds),
            _gib(report.peak_bytes),
        ]
        print(*row, flush=True)
        if not stages:
            return row, []
        peaks = zip(report.stages, compiled_peaks(report, step.lower()), strict=True)
        return row, [
            [
                n,
                f"{s.idle_share:.0%}",
                _gib(s.peak_bytes),
                _gib(xla),
                f"**{xla / s.peak_bytes:.2f}**",
            ]
            for n, (s, xla) in enumerate(peaks)
        ]


def measure():
    asked, stages = in_a_fresh_process(planned, STAGES)
    print(*stages, sep="\n", flush=True)
    free, _ = in_a_fresh_process(planned, None)
    header = ["Call", "Planning", "Stages", "Microbatches", "Modelled step", "Peak"]
    return "\n\n".join(
        [
            "**These programs were compiled, and not run.** `auto_parallel` plans an adamw step of "
            f"a scanned Llama 70B for {DEVICES} H100s, with `rs.microbatched` and no count. The "
            f"batch has {SEQUENCES:,} sequences of 2,048 tokens. Weights are float32, and matmuls "
            "bfloat16. Planning is in CPU seconds in a fresh process, with tracing, without a time "
            "limit, and without the compiler's check of the memory.",
            table(header, [asked, free]),
            f"XLA's GPU compiler then builds each task of the {STAGES} stages. Its peak for a "
            "stage is its own count for a task, plus our count of what is held beside that task.",
            table(["Stage", "Modelled idle share", "`peak_bytes`", "XLA", "XLA over ours"], stages),
        ]
    )
