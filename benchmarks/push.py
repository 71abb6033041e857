"""`rs.Transfer` from a trainer to a server: its speed between hosts, its memory, its preparation.

Each part runs by itself too, as in `python -m benchmarks.push memory`.
"""

import argparse
import ctypes
import functools
import gc
import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices

import reshard as rs
from benchmarks import network
from benchmarks.plain_push import PlainPush, cut_on
from benchmarks.timing import interleaved, resident_bytes, table, timed
from examples import llama
from reshard.utils.units import format_bytes
from tests.cluster import run_workers

TRAINERS, SERVERS, RATE, REPEATS = [0, 1], [2, 3], 25_000_000, 3
MID_SIZE = llama.Config(layers=6, width=512, hidden=1024, heads=8, kv_heads=2, vocabulary=4096)
LLAMA_70B = llama.Config(80, width=8192, hidden=28672, heads=64, kv_heads=8, vocabulary=128256)
PUSHES = 200
EXPERT_LAYERS, EXPERTS, EXPERT_SHAPE = 50, 400, (2048, 7168)


def verify_blocks(served, wholes, rules):
    """Raise unless each local device holds the bits that `rules` give it, and maybe padding."""
    leaves = jax.tree.leaves(served, is_leaf=lambda x: isinstance(x, rs.DistTensor))
    for (path, whole), leaf in zip(jax.tree.leaves_with_path(wholes), leaves, strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        spec = rs.TensorSpec(whole.shape, whole.dtype, rules.match(name))
        (placement,) = spec.dist_attr.placements
        for shard in getattr(leaf, "storage", leaf).addressable_shards:
            process, expected = jax.devices().index(shard.device), np.asarray(whole)
            for dim, runs in enumerate(spec.ranges(process)):
                expected = expected.take([index for run in runs for index in run], dim)
            if isinstance(leaf, rs.DistTensor):
                block = np.asarray(leaf.local(process))
            else:
                block = without_padding(np.asarray(shard.data), placement, expected.shape)
            if block.shape != expected.shape or block.tobytes() != expected.tobytes():
                raise AssertionError(f"Process {process} holds the wrong block of {name}.")


def without_padding(block, placement, shape):
    if not placement.is_shard():
        return block
    dim, sections = placement.dim, placement.split_factor
    kept = np.arange(shape[dim] // sections)
    return np.concatenate([part.take(kept, dim) for part in np.split(block, sections, dim)], dim)


def work(model, folder):
    config, originals = llama.released(model)
    devices = np.array(jax.devices())
    trainers = jax.sharding.Mesh(devices[TRAINERS], ["x"])
    layouts = llama.training_rules(rs.ProcessMesh.from_jax(trainers))
    params = {}
    for name, x in originals.items():
        sharding = jax.NamedSharding(
            trainers, cut_on(layouts.match(name).placements[0].dim % x.ndim)
        )
        params[name] = jax.make_array_from_callback(x.shape, sharding, x.__getitem__, x.dtype)

    rules = llama.serving_rules(rs.ProcessMesh(SERVERS, ["tp"]), config)
    to_serving = functools.partial(llama.to_serving, config=config)
    options = rs.Options(topology=rs.Topology(host_bandwidth=RATE))
    push = rs.Transfer(params, rules, transform=to_serving, options=options)
    served, plain = push(params), PlainPush(params, config, devices[SERVERS])
    contenders = {
        "`rs.Transfer`, with `out=`": lambda: push(params, out=served),
        "Plain JAX: a `ppermute` for each piece, written by hand": plain.by_direct_sends(),
        "Plain JAX: `jit` reshards on the trainers, which then send": plain.by_jit_then_send(),
        "Plain JAX: gather each tensor and send it": plain.by_gathering(),
    }

    def barrier():
        sync_global_devices("push")

    is_server, carried = jax.process_index() in SERVERS, {}
    wholes = to_serving(originals) if is_server else None
    for name, contender in contenders.items():
        barrier()
        before = network.carried()
        result = contender()
        barrier()
        carried[name] = int(np.subtract(network.carried(), before).max())
        if is_server:
            verify_blocks(result, wholes, rules)
    # The slow ways are bound by the links, and their times hardly vary.
    ways = list(contenders.items())
    seconds = interleaved(dict(ways[:2]), REPEATS, before=barrier)
    seconds |= interleaved(dict(ways[2:]), 1, before=barrier)
    barrier()
    figures = {
        "least": sum(2 * x.size for x in originals.values()) / len(SERVERS),
        "ways": {name: (seconds[name], carried[name]) for name in contenders},
    }
    Path(folder, f"{jax.process_index()}.json").write_text(json.dumps(figures))


def between_hosts():
    if not network.is_possible():
        raise SystemExit("This benchmark makes network namespaces: run it as root, with iproute2.")
    model, count = str(llama.download()), len(TRAINERS + SERVERS)
    with tempfile.TemporaryDirectory() as folder, network.hosts(count, RATE) as hosts:
        run_workers(work, count, arguments=[model, folder], seconds=900, hosts=hosts)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    least, rows = ranks[0]["least"], []
    for name in ranks[0]["ways"]:
        seconds, carried = np.max([rank["ways"][name] for rank in ranks], axis=0)
        share = least / RATE / seconds
        rows.append([name, f"{seconds:.2f} s", f"**{share:.2f}**", f"{carried / least:.2f}"])
    return "\n\n".join(
        [
            "The weights of SmolLM2-135M-Instruct go from "
            f"{len(TRAINERS)} trainer hosts to {len(SERVERS)} server hosts, and take the server's "
            "form on the way, as in `examples/push_weights.py`. The hosts are network namespaces "
            f"whose links carry {RATE * 8 / 1e6:.0f} Mbit/s each way, over gloo. Each server must "
            f"receive {format_bytes(int(least))}, its share of the bfloat16 weights, so no push "
            f"can take less than {least / RATE:.2f} s. That is the limit.",
            "Every way casts before it sends, sends the tied output head only once, and repeats "
            "the key and value heads on the server. Each has pushed once before it is timed, and "
            f"every block is verified. The first two times are medians of {REPEATS}. The slow "
            "ways are timed once, since the links decide their time. Bytes are read from the "
            "busiest link's counters, with all headers.",
            table(["Way", "Warm push", "Share of the limit", "Bytes over the least"], rows),
        ]
    )


def peak_rise(function):
    """Return how far the resident memory of this process rises during a call."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    before = resident_bytes()
    function()
    return resident_bytes("VmHWM") - before


def memory():
    # With M_MMAP_THRESHOLD fixed, glibc returns each freed buffer at once and caches none.
    ctypes.CDLL(None).mallopt(-3, 128 << 10)
    rs.simulate_devices(8)
    originals, trainer = llama.made_up(MID_SIZE), rs.ProcessMesh(range(4), ["fsdp"])
    params = rs.reshard(originals, llama.training_rules(trainer))
    to_serving = functools.partial(llama.to_serving, config=MID_SIZE)
    wholes, rows = to_serving(originals), []

    def warm_push(servers, limit):
        rules = llama.serving_rules(rs.ProcessMesh(servers, ["tp"]), MID_SIZE)
        options = rs.Options(max_scratch_bytes=limit)
        push = rs.Transfer(params, rules, transform=to_serving, options=options)
        again = functools.partial(push, params, out=push(params))
        verify_blocks(again(), wholes, rules)
        return again, push.plan.scratch_bytes

    for place, servers in [("The trainer's", range(4)), ("4 others", range(4, 8))]:
        for limit in (None, 2 << 20):
            again, stated = warm_push(servers, limit)
            devices = len({*trainer.process_ids, *servers})
            used = max(peak_rise(again) for _ in range(5)) // devices
            sizes = format_bytes(limit) if limit else "None", *map(format_bytes, (stated, used))
            rows.append([place, *sizes, f"**{used / stated:.2f}**"])

    (again, _), residents = warm_push(range(4, 8), None), {}
    for done in range(1, PUSHES + 1):
        again()
        if done == 1 or done % (PUSHES // 4) == 0:
            residents[done] = f"{resident_bytes() / 2**20:,.1f} MiB"
    size = format_bytes(sum(x.nbytes for x in originals.values()))
    header = ["Server's devices", "`max_scratch_bytes`", "`plan.scratch_bytes`", "Used", "Ratio"]
    return "\n\n".join(
        [
            "Scratch is the memory that a push needs beyond its sources and results. Here a model "
            f"of {size} in float32 is pushed from 4 simulated devices, with `out=`. Used is the "
            "highest rise of the process's memory in 5 pushes after the first, with the "
            "allocator's caching turned off. Simulated devices share one memory, so that is "
            "divided by the number of devices, whereas the plan states the busiest one's scratch. "
            "The reading includes Python's own allocations, and varies by about 0.3 MiB.",
            table(header, rows),
            "The memory of the process, as the same push is repeated:",
            table(["Pushes", *residents], [["Resident memory", *residents.values()]]),
        ]
    )


def dense_model(trainer, server):
    placements = {"o": "S1,S2", "down": "S1,S2", "embedding": "S1,S0", "*norm": "S-1,R"}
    layouts = rs.Rules(trainer, placements | {"*": "S2,S1"})
    sources = {
        name: rs.TensorSpec(shape, "float32", layouts.match(name))
        for name, shape in llama.training_shapes(LLAMA_70B).items()
    }
    to_serving = functools.partial(llama.to_serving, config=LLAMA_70B)
    return sources, llama.serving_rules(server, LLAMA_70B), to_serving


def separate_experts(trainer):
    wide = rs.TensorSpec(EXPERT_SHAPE, "float32", rs.TensorDistAttr(trainer, "S1,S0"))
    tall = rs.TensorSpec(EXPERT_SHAPE[::-1], "float32", rs.TensorDistAttr(trainer, "S0,S1"))
    expert = {"gate": wide, "up": wide, "down": tall}
    return [[dict(expert) for _ in range(EXPERTS)] for _ in range(EXPERT_LAYERS)]


def cast(tree):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), tree)


def fused_experts(layers):
    def fused(experts):
        gate, up, down = (jnp.stack([e[key] for e in experts]) for key in ("gate", "up", "down"))
        return {"gate_up": jnp.concatenate([gate, up], axis=1), "down": down}

    return [fused(experts) for experts in cast(layers)]


def preparation_times(sources, targets, transform):
    options = rs.Options(machine=rs.Machine.named("h100"))
    gc.collect()
    prepare, push = timed(
        lambda: rs.Transfer(sources, targets, transform=transform, options=options)
    )
    summarize, plan = timed(lambda: push.plan)
    shapes = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), sources)
    jax.clear_caches()
    trace, _ = timed(lambda: jax.make_jaxpr(transform)(shapes))
    counts = f"{len(jax.tree.leaves(sources)):,}", f"{len(plan.tensors):,}"
    return [*counts, f"**{prepare:.1f} s**", f"{trace:.1f} s", f"{summarize:.1f} s"]


def preparation():
    trainer = rs.ProcessMesh(np.arange(512).reshape(64, 8), ["fsdp", "tp"])
    server = rs.ProcessMesh(range(512, 576), ["tp"])
    experts = separate_experts(trainer)
    stacked = rs.Rules(server, {"*.gate_up": "S1(split=2)", "*.down": "S2"})
    separate = rs.Rules(server, {"*.down": "S1", "*": "S0"})
    cases = {
        "Llama-style 70B, to the server's form": dense_model(trainer, server),
        "Experts, cast, stacked and fused": (experts, stacked, fused_experts),
        "Experts, only cast": (experts, separate, cast),
    }
    rows = [[name, *preparation_times(*case)] for name, case in cases.items()]
    header = ["Model", "Sources", "Moves", "`rs.Transfer(...)`", "Of it, tracing", "Then `.plan`"]
    return "\n\n".join(
        [
            "Preparing a push needs only shapes and layouts, and no devices. Here float32 weights "
            "that are fully sharded and tensor-parallel on 64x8 devices go to bfloat16, "
            "tensor-parallel on 64 others, on the `h100` preset. Tracing is JAX's share of the "
            "time: that of `jax.make_jaxpr` on the transform, measured apart.",
            table(header, rows),
        ]
    )


PARTS = {part.__name__: part for part in (between_hosts, memory, preparation)}


def measure():
    # Memory is measured last, because it changes the allocator for the rest of the process.
    rs.simulate_devices(8)
    return "\n\n".join([between_hosts(), preparation(), memory()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=PARTS)
    print(PARTS[parser.parse_args().part]())
