"""Run benchmarks, each in a fresh process, and rewrite their sections of docs/benchmarks.md."""

import argparse
import importlib
import os
import platform
import re
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SECTIONS = {
    "gpu": "Compiled for H100s",
    "gpu_auto": "Recomputation on H100s",
    "gpu_pipeline": "A pipeline for H100s",
    "links": "Between hosts",
    "push": "Pushing weights",
    "jobs": "Pushing into another job",
    "moves": "One tensor",
    "processes": "Several processes",
    "trees": "Trees",
    "arrays": "JAX arrays",
    "reductions": "Reductions",
    "planning": "Planning and scale",
    "memory": "Memory",
    "checkpoints": "Checkpoints",
    "train_step": "A training step",
    "first_call": "The first call of a training step",
    "step_memory": "The memory of a program",
    "auto": "Choosing layouts",
    "pipeline": "Pipelines",
    "calibrate": "CPU devices",
}
FOR_GPUS = ("gpu", "gpu_auto", "gpu_pipeline")
"""These have an extra of their own."""


def hardware(section):
    has_torch = section not in (*FOR_GPUS, "jobs")
    packages = {"JAX": "jax"} | ({"PyTorch": "torch"} if has_torch else {})
    chip = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {chip[1] if chip else platform.machine()}, "
        f"{memory:.0f} GiB of memory, {platform.system()}, Python {platform.python_version()}, "
        + ", ".join(f"{name} {version(package)}" for name, package in packages.items())
        + "."
    )


def rewrite(title, body):
    section = re.compile(rf"(?<=^## {title}\n).*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)
    PAGE.write_text(section.sub(lambda _: f"\n{body}\n\n", PAGE.read_text()).rstrip() + "\n")
    print(f"## {title}\n\n{body}\n", flush=True)


def run(name):
    """Return a section's seconds, and whether it failed. If it did, its old text stays."""
    from benchmarks.timing import in_a_fresh_process  # JAX reads its log level on import.

    start, has_failed = time.perf_counter(), False
    try:
        body = in_a_fresh_process(importlib.import_module(f"benchmarks.{name}").measure)
        rewrite(SECTIONS[name], f"{body}\n\nMeasured on {hardware(name)}")
    except (Exception, SystemExit):
        traceback.print_exc()
        has_failed = True
    seconds = time.perf_counter() - start
    print(f"{name} {'failed after' if has_failed else 'took'} {seconds:.0f} s.\n", flush=True)
    return seconds, has_failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"some of {', '.join(SECTIONS)}; default: all but those for GPUs"
    )
    names = parser.parse_args().names or [name for name in SECTIONS if name not in FOR_GPUS]
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no benchmark named {', '.join(unknown)}")
    # XLA logs a warning for every tensor that it replicates.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    outcomes = {name: run(name) for name in names}
    for name, (seconds, has_failed) in outcomes.items():
        print(f"{name:<12} {seconds:5.0f} s{'  FAILED' if has_failed else ''}")
    sys.exit(any(has_failed for _, has_failed in outcomes.values()))
