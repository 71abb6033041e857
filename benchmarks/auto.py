"""`rs.auto_parallel` against layouts that are written by hand: modelled, compiled and run."""

import argparse
import functools
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

import reshard as rs
from benchmarks import flax_llama, models, network
from benchmarks.timing import (
    MESH,
    in_a_fresh_process,
    interleaved,
    ms,
    peak_bytes,
    resident_bytes,
    table,
)
from benchmarks.train_step import LLAMA, Trainer, llama_case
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
H100 = rs.Machine.named("h100")
HOSTS, RATE = 4, 25_000_000


def _mesh(shape):
    return rs.ProcessMesh(np.arange(np.prod(shape)).reshape(shape))


def _chosen(f, args, mesh, budget=None, machine=CLUSTER):
    settings = {"out_attrs": (rs.like(0), None), "options": rs.Options(machine=machine)}
    return rs.auto_parallel(f, args, mesh, memory_bytes=budget, donate_argnums=0, **settings)


def _large_gpt2(shape):
    """Return the example's step and its arguments at a width of 4096, as shapes."""
    small = gpt2.made_up(vocabulary=7, width=4, layers=12, length=6)[0]
    lengths = {7: 50257, 10: 1024, 4: 4096, 12: 3 * 4096, 16: 4 * 4096}
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct([*map(lengths.get, x.shape)], "f4"), small)
    tokens = jax.ShapeDtypeStruct((16 if np.prod(shape) == 8 else 64, 1025), "int32")
    return functools.partial(gpt2.train_step, heads=32), (models.state_shapes(params), tokens)


def _figures(report):
    return f"{report.seconds * 1e3:.0f} ({report.peak_bytes / 2**30:.1f})"


def _by_hand(shape, rules):
    f, (state, tokens) = _large_gpt2(shape)
    rules = rs.Rules(_mesh(shape), rules)
    state = models.specs_of(state | {"tokens": tokens}, rules)
    tokens, options = state.pop("tokens"), rs.Options(machine=CLUSTER)
    return rs.spmd(f, (state, "R"), options=options, donate_argnums=0).explain(state, tokens)


def modelled():
    rows = []
    for shape in (2, 4), (8, 8):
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
    header = ["Mesh", *gpt2.RULES, "Chosen within the least of those peaks", "Chosen", "Time saved"]
    header += ["Of the chosen time, computing", "Gap to the solver's bound"]
    return (
        "The example's GPT-2 and its adamw step, with 12 layers, a width of 4096 and 1,024 tokens, "
        "in batches of 16 on 2x4 and else of 64. A device does 400 TFLOP/s and reads 2 TB/s. Links "
        "take 10 µs and 200 GB/s inside hosts of 8, and 30 µs and 25 GB/s between them. Figures "
        "are modelled milliseconds (peak GiB). The example's three `Rules` run under `spmd`, which "
        f"chooses all their other layouts.\n\n{table(header, rows)}"
    )


def _llama(config, scan, is_flax=False, tokens=(128, 2049)):
    """Return a step without remat, and its arguments."""
    if is_flax:
        loss, params = flax_llama.loss_and_shapes(config, scan)
    else:
        loss = functools.partial(llama.loss, config=config, scan=scan, remat=False)
        params = models.llama_shapes(config, scan)
    tokens = jax.ShapeDtypeStruct(tokens, "int32")
    return models.training_step(loss), (models.state_shapes(params), tokens)


def _cost_of_choosing(model, devices, gib):
    f, args = _llama(*model)
    start = time.process_time()
    _chosen(f, args, devices, gib << 30, H100)
    seconds, peak = time.process_time() - start, resident_bytes("VmHWM")
    return f"**{seconds:.0f} s**", f"{peak / 2**30:.2f} GiB"


def choosing():
    cases = {
        "Llama 8B, scanned": ((models.LLAMA_8B, True), 64, 28),
        "Llama 8B, unrolled": ((models.LLAMA_8B, False), 64, 28),
        "Llama 8B in Flax, scanned": ((models.LLAMA_8B, True, True), 64, 28),
        "Llama 8B in Flax, unrolled": ((models.LLAMA_8B, False, True), 64, 28),
        "Llama 70B, scanned": ((LLAMA_70B, True, False, (512, 4097)), 512, 72),
    }
    rows = []
    for name, (model, devices, gib) in cases.items():
        cost = in_a_fresh_process(_cost_of_choosing, model, devices, gib)
        rows.append([name, devices, f"{gib} GiB", *cost])
        print(*rows[-1], flush=True)
    header = ["Model", "H100s", "Budget", "`auto_parallel`", "Memory of the process"]
    return (
        "What planning costs, in CPU seconds with tracing, each in a fresh process. No model has "
        "remat, and none fits its budget without. The mesh is chosen too. There are no devices, "
        "so nothing is compiled. The batch is 128 sequences of 2,048 tokens, and for Llama 70B 512 "
        f"of 4,096.\n\n{table(header, rows)}"
    )


def _assert_close(expected, tensor):
    np.testing.assert_allclose(tensor.numpy(), expected, atol=2e-5)


def _in_parts(loss):
    """Return `models.training_step(loss)`, with leave to cut the batch into microbatches."""

    def step(state, tokens):
        value, grads = rs.microbatched(jax.value_and_grad(loss))(state["params"], tokens)
        updates, optimizer = models.OPTIMIZER.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer}, value

    return step


def budgets():
    rs.simulate_devices(MESH.size)
    loss = functools.partial(llama.loss, config=LLAMA, remat=False)
    tokens = np.random.default_rng(0).integers(LLAMA.vocabulary, size=(32, 129), dtype=np.int32)
    args = models.random_state(models.llama_shapes(LLAMA)), tokens
    plain, machine = models.training_step(loss), rs.Machine()
    expected, expected_loss = jax.jit(plain)(*args)
    free = _chosen(plain, args, MESH, None, machine)
    most, rows = peak_bytes(free.lower().compile()), []
    for f, share in (plain, None), (plain, 0.7), (plain, 0.45), (_in_parts(loss), 0.3):
        step = _chosen(f, args, MESH, int(share * most), machine) if share else free
        report, held = step.explain(), peak_bytes(step.lower().compile())
        assert held <= report.memory_bytes
        state, found = step(*rs.reshard(args, step.in_attrs))
        np.testing.assert_allclose(float(found), expected_loss, rtol=1e-4)
        jax.tree.map(_assert_close, expected["params"], state["params"])
        matmuls = sum(one.repeats for one in report.recomputed if one.op == "dot_general")
        others = sum(one.repeats for one in report.recomputed) - matmuls
        rows.append(
            [f"{share * most / 2**20:.1f} MiB" if share else "None", f"**{held / 2**20:.1f} MiB**"]
            + [report.choice.microbatches, matmuls, others, ms(report.seconds)]
        )
        print(*rows[-1], flush=True)
    header = ["Budget", "XLA's peak", "Microbatches", "Matmuls recomputed", "Other ops recomputed"]
    return (
        "The Llama of [a training step](#a-training-step) on 8 simulated devices, without its "
        "remat and with 32 sequences. Only in the last row does the step use `rs.microbatched`. In "
        "each row, the loss and the new weights are those of one device.\n\n"
        + table([*header, "Modelled time"], rows)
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
        f"That Llama's step, with its remat and 8 sequences, on a 2x2 mesh of {HOSTS} real hosts: "
        "network namespaces whose links carry 200 Mbit/s each way. The hand-written layouts run "
        "under `spmd`, and under `jax.jit` with constraints.\n\n"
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
