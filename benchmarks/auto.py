"""`rs.auto_parallel` against layouts that are written by hand: modelled, compiled and run."""

import argparse
import functools
import json
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental import multihost_utils

import reshard as rs
from benchmarks import models, network
from benchmarks.timing import MESH, in_a_fresh_process, interleaved, ms, peak_bytes, table
from benchmarks.train_step import Trainer, experts_case, gpt2_case, llama_case
from examples import llama
from examples import train_gpt2 as gpt2
from tests.cluster import run_workers

LINKS = {"latency": 1e-5, "bandwidth": 2e11, "host_latency": 3e-5, "host_bandwidth": 2.5e10}
CLUSTER = rs.Machine.named(
    "a100",
    topology=rs.Topology(devices_per_host=8, **LINKS),
    flops=4e14,
    memory_bandwidth=2e12,
    memory_bytes=1 << 40,
)
LLAMA_70B = llama.Config(80, width=8192, hidden=28672, heads=64, kv_heads=8, vocabulary=128_256)
HOSTS, RATE = 4, 25_000_000


def _mesh(shape):
    return rs.ProcessMesh(np.arange(np.prod(shape)).reshape(shape))


def _chosen(f, args, mesh, budget=None, machine=CLUSTER):
    settings = {"out_attrs": (rs.like(0), None), "options": rs.Options(machine=machine)}
    return rs.auto_parallel(f, args, mesh, memory_bytes=budget, donate_argnums=0, **settings)


def _large_gpt2(shape, layers=12):
    """Return the example's step and its arguments at a width of 4096, as shapes."""
    small = gpt2.made_up(vocabulary=7, width=4, layers=layers, length=6)[0]
    lengths = {7: 50257, 10: 1024, 4: 4096, 12: 3 * 4096, 16: 4 * 4096}
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct([*map(lengths.get, x.shape)], "f4"), small)
    tokens = jax.ShapeDtypeStruct((16 if np.prod(shape) == 8 else 64, 1025), "int32")
    return functools.partial(gpt2.train_step, heads=32), (models.state_shapes(params), tokens)


def _figures(report):
    return f"{report.seconds * 1e3:.0f} ({report.peak_bytes / 2**30:.1f})"


def _by_hand(shape, rules):
    """A third axis, the first, does as the data axis does."""
    f, (state, tokens) = _large_gpt2(shape)
    more = len(shape) - 2
    rules = rs.Rules(
        _mesh(shape), {k: x.split(",")[:1] * more + x.split(",") for k, x in rules.items()}
    )
    state = models.specs_of(state | {"tokens": tokens}, rules)
    tokens, options = state.pop("tokens"), rs.Options(machine=CLUSTER)
    return rs.spmd(f, (state, "R"), options=options, donate_argnums=0).explain(state, tokens)


def modelled():
    rows = []
    for shape in (2, 4), (8, 8), (4, 4, 4):
        by_hand = [_by_hand(shape, rules) for rules in gpt2.RULES.values()]
        least = min(report.peak_bytes for report in by_hand)
        free, tight = (
            _chosen(*_large_gpt2(shape), _mesh(shape), b).explain() for b in (None, least)
        )
        gain = 1 - free.seconds / min(report.seconds for report in by_hand)
        rows.append(
            ["x".join(map(str, shape)), *map(_figures, (*by_hand, tight, free)), f"**{gain:.0%}**"]
            + [f"{free.compute_seconds * 1e3:.0f}", f"{free.choice.gap:.1%}"]
        )
        print(*rows[-1], flush=True)
    small = _chosen(*_large_gpt2((8, 8)), _mesh((8, 8)), 12 << 30).explain()
    tied = _chosen(*_large_gpt2((8, 8), 4), _mesh((8, 8))).explain()
    with mock.patch("reshard.partitioner.solver.symmetry._numbered", lambda keys: range(len(keys))):
        untied = _chosen(*_large_gpt2((8, 8), 4), _mesh((8, 8))).explain()
    header = ["Mesh", *gpt2.RULES, "Chosen within the least of those peaks", "Chosen", "Time saved"]
    header += ["Of the chosen time, computing", "Gap to the solver's bound"]
    return (
        "The example's GPT-2 and its adamw step, with 12 layers, a width of 4096 and 1,024 tokens, "
        "in batches of 16 on 2x4 and else of 64. A device does 400 TFLOP/s and reads 2 TB/s. Links "
        "take 10 µs and 200 GB/s inside hosts of 8, and 30 µs and 25 GB/s between them. Figures "
        "are modelled milliseconds (peak GiB). The example's three `Rules` run under `spmd`, which "
        f"chooses all their other layouts.\n\n{table(header, rows)}\n\n"
        f"Within 12 GiB on 8x8, it finds {_figures(small)}. With 4 layers, tying them changes the "
        f"time by {abs(tied.seconds / untied.seconds - 1):.1%}."
    )


def _cost_of_choosing(shape, layers, gib):
    if layers:
        f, args = _large_gpt2(shape, layers)
    else:
        tokens = jax.ShapeDtypeStruct((512, 4097), "int32")
        f, args = (
            models.llama_step(LLAMA_70B),
            (models.state_shapes(models.llama_shapes(LLAMA_70B)), tokens),
        )
    start = time.process_time()
    _chosen(f, args, _mesh(shape) if layers else shape, gib and gib << 30)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"**{seconds:.0f} s**", f"{peak / 2**20:.2f} GiB"


def choosing():
    cases = {
        "That GPT-2 with 48 layers, on 8x8": ((8, 8), 48, None),
        "The same within 48 GiB": ((8, 8), 48, 48),
        "The same on 4x4x4, with no budget": ((4, 4, 4), 48, None),
        "Llama 70B, scanned, on 512 devices of 80 GiB": (512, None, 80),
    }
    rows = []
    for name, case in cases.items():
        rows.append([name, *in_a_fresh_process(_cost_of_choosing, *case)])
        print(*rows[-1], flush=True)
    header = ["Model", "`auto_parallel`", "Memory of the process"]
    method = "What choosing costs, in CPU seconds with tracing, each in a fresh process:"
    return f"{method}\n\n{table(header, rows)}"


def _least_memory(case, machine):
    try:
        _chosen(case.ours, (case.state, case.tokens), case.mesh, 1, machine)
    except ValueError as error:
        return int(str(error).partition("memory_bytes=")[2].partition(")")[0])


def _assert_close(expected, tensor):
    np.testing.assert_allclose(tensor.numpy(), expected, atol=2e-5)


def budgets():
    rs.simulate_devices(MESH.size)
    cases = {
        "GPT-2": gpt2_case("data", layers=4, vocabulary=512),
        "Llama": llama_case("data"),
        "Experts": experts_case(),
    }
    rows, machine = [], rs.Machine()
    for name, case in cases.items():
        args = case.state, case.tokens
        expected, loss = jax.jit(case.on_one_device)(*args)
        free = _chosen(case.ours, args, case.mesh, None, machine)
        most, least = free.explain().peak_bytes, _least_memory(case, machine)
        for budget in most, (most + least) // 2, least:
            step = _chosen(case.ours, args, case.mesh, budget, machine) if budget < most else free
            placed = rs.reshard(args, step.in_attrs)
            theirs, seconds = (
                peak_bytes(step.lower(*placed).compile()),
                step.explain(*placed).seconds,
            )
            state, found = step(*placed)
            np.testing.assert_allclose(float(found), loss, rtol=1e-4)
            jax.tree.map(_assert_close, expected["params"], state["params"])
            rows.append(
                [name, f"{budget / 2**20:.1f} MiB", ms(seconds), f"**{theirs / budget:.2f}**"]
            )
            print(*rows[-1], flush=True)
    return (
        "The models of [a training step](#a-training-step) on 8 simulated devices. GPT-2 has 4 "
        "layers here and a vocabulary of 512, so that its weights count. The three budgets are the "
        "peak of the fastest plan, the least that fits, and halfway between. "
        "In each, the loss and the new weights are those of one device.\n\n"
        + table(["Model", "Budget", "Modelled time", "XLA's peak over the budget"], rows)
    )


def work(folder):
    mesh = _mesh((2, 2))
    # Four hosts share two cores.
    machine = rs.Machine(topology=rs.Topology(host_bandwidth=RATE), flops=2e10)
    trainers, seconds = {}, {}
    for name in gpt2.RULES:
        case = llama_case(name, mesh)
        trainers[f"{name}, `spmd`"] = ours = Trainer(*case.under_spmd(rs.Options(machine=machine)))
        seconds[f"{name}, `spmd`"] = ours.step.explain(ours.state, ours.tokens).seconds
        trainers[f"{name}, `jax.jit`"] = Trainer(*case.under_jit())
    step = _chosen(case.ours, (case.state, case.tokens), mesh, None, machine)
    trainers["Chosen"] = Trainer(step, *rs.reshard((case.state, case.tokens), step.in_attrs))
    seconds["Chosen"] = step.explain().seconds
    advances = {name: trainer.advance for name, trainer in trainers.items()}
    interleaved(advances, 1)
    measured = interleaved(advances, 5, lambda: multihost_utils.sync_global_devices("step"))
    for trainer in trainers.values():
        np.testing.assert_allclose(trainer.losses, ours.losses, rtol=1e-3)
    Path(folder, f"{jax.process_index()}.json").write_text(json.dumps([measured, seconds]))


def between_hosts():
    with tempfile.TemporaryDirectory() as folder, network.hosts(HOSTS, RATE) as hosts:
        run_workers(work, HOSTS, 1, [folder], seconds=1800, hosts=hosts)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    measured = {name: max(times[name] for times, _ in ranks) for name in ranks[0][0]}
    seconds = ranks[0][1]
    rows = [
        [
            name,
            ms(seconds[name]) if name in seconds else "",
            ms(took),
            f"{took / measured['Chosen']:.2f}",
        ]
        for name, took in sorted(measured.items(), key=lambda item: item[1])
    ]
    alike = sorted(seconds, key=seconds.get) == sorted(seconds, key=measured.get)
    return (
        f"That Llama's step on a 2x2 mesh of {HOSTS} real hosts: network namespaces whose "
        "links carry 200 Mbit/s each way. The hand-written layouts run under `spmd`, and under "
        "`jax.jit` with constraints.\n\n"
        + table(["Layouts", "Modelled", "Measured", "Over the chosen"], rows)
        + f"\n\nThe model {'ranks' if alike else 'does not rank'} the plans as measured."
    )


PARTS = {part.__name__: part for part in (modelled, choosing, budgets, between_hosts)}


def measure():
    return "\n\n".join(part() for part in PARTS.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    print(PARTS[parser.parse_args().part]())
