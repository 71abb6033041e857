"""Run benchmarks, each in a fresh process, and rewrite their sections of docs/benchmarks.md."""

import argparse
import importlib
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SECTIONS = {
    "links": "Between hosts",
    "push": "Pushing weights",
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
    "calibrate": "CPU devices",
}


def hardware():
    chip = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {chip[1] if chip else platform.machine()}, "
        f"{memory:.0f} GiB of memory, {platform.system()}, Python {platform.python_version()}, "
        f"JAX {version('jax')}, PyTorch {version('torch')}."
    )


def rewrite(title, body):
    section = re.compile(rf"(?<=^## {title}\n).*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)
    PAGE.write_text(section.sub(lambda _: f"\n{body}\n\n", PAGE.read_text()).rstrip() + "\n")
    print(f"## {title}\n\n{body}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SECTIONS)}; default: all")
    names = parser.parse_args().names or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no benchmark named {', '.join(unknown)}")
    # XLA logs a warning for every tensor that it replicates.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measure = importlib.import_module(f"benchmarks.{name}").measure
            rewrite(SECTIONS[name], f"{pool.submit(measure).result()}\n\nMeasured on {hardware()}")
