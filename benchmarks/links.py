"""Four hosts with slow links, against the links' limit, XLA, device_put and PyTorch DTensor."""

import itertools
import json
import math
import os
import random
import tempfile
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import reshard as rs
from benchmarks import network
from benchmarks.timing import collectives_in, interleaved, sharding_of, table, verify
from benchmarks.trees import GPT2_PLACEMENTS, TINY_SHAPE, TINY_TENSORS, gpt2_rules
from reshard.utils.units import format_bytes
from tests.cluster import run_workers

HOSTS, RATE, SHAPE, PAIRS, REPEATS = 4, 25_000_000, (96, 96, 96), 10, 3
GPT2_LAYERS, GPT2_WIDTH = 2, 768
PEERS = ("XLA", "`device_put`", "DTensor")
MOST_QUEUED = 16
"""Before 0.12, JAX on CPU deadlocks if many more programs with collectives are queued."""


def gpt2_shapes():
    """Return the shapes of the weights in the first layers of GPT-2, by name."""
    layer, width = {}, GPT2_WIDTH
    for name, shape in {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }.items():
        layer |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"h.{n}.{name}": shape for n in range(GPT2_LAYERS) for name, shape in layer.items()}


def gpt2_move(sources, targets):
    shapes = gpt2_shapes()
    return [(shape, sources.match(name), targets.match(name)) for name, shape in shapes.items()]


def cases(options):
    """Yield the group of each move, and the shape, the source and the target of its tensors."""
    each = jax.local_device_count()
    ids = np.arange(HOSTS * each)
    grid = rs.ProcessMesh(ids.reshape(2, -1))

    def line(hosts):
        return rs.ProcessMesh(ids.reshape(HOSTS, -1)[hosts].ravel())

    def on(hosts, text):
        return rs.TensorDistAttr(line(hosts), text)

    words = ["R", "S0", "S1", "S2"]
    targets = [rs.TensorDistAttr(grid, row) for row in itertools.product(words, repeat=2)]
    sources = [rs.TensorDistAttr(grid, row) for row in itertools.product([*words, "P"], repeat=2)]
    pairs = list(itertools.product(sources, targets))
    random.Random(1).shuffle(pairs)
    for group, is_partial in (("Layout to layout", False), ("From Partial", True)):
        alike = (pair for pair in pairs if pair[0].is_partial() == is_partial)
        far = (p for p in alike if rs.plan(SHAPE, "float32", *p, options=options).cross_host_bytes)
        yield from ((group, [(SHAPE, *pair)]) for pair in itertools.islice(far, PAIRS))
    for source, target in [
        (on([0, 1], "S1"), on([2, 3], "S0")),
        (on([0, 1], "S2"), on([2, 3], "R")),
        (on([3], "S0"), on([0, 1, 2], "R")),
        (on([0], "R"), on([1, 2, 3], "S1")),
        (on([0, 1, 2], "S0"), on([3], "R")),
    ]:
        yield "Between meshes", [(SHAPE, source, target)]
    yield "GPT-2, FSDP x TP to TP", gpt2_move(*gpt2_rules(grid))
    tensor_parallel = {pattern: tp for pattern, (_, tp) in GPT2_PLACEMENTS.items()}
    for old, new, placements in [([0, 1], [2, 3], tensor_parallel), ([0], [1, 2, 3], {"*": "R"})]:
        rules = rs.Rules(line(old), {"*": "S0"}), rs.Rules(line(new), placements)
        yield "GPT-2, between meshes", gpt2_move(*rules)
    tiny = TINY_SHAPE, rs.TensorDistAttr(grid, "S0,S1"), rs.TensorDistAttr(grid, "R,R")
    yield f"{TINY_TENSORS} tensors of 4 KiB", [tiny] * TINY_TENSORS


def checked(move, wholes, shardings):
    """Return `move` as a contender, once its arrays have been verified."""
    for array, whole, sharding in zip(move(), wholes, shardings, strict=True):
        verify(array, whole, sharding)
    return lambda: jax.block_until_ready(move())


def by_xla(tensors, wholes, shardings):
    """Return the contender and its collectives. The terms of a Partial are leading dims to sum."""
    storages = [tensor.storage for tensor in tensors]
    term_dims = tuple(range(len(tensors[0].dist_attr.partial_status)))
    summed = jax.jit(lambda xs: [x.sum(term_dims) for x in xs], out_shardings=shardings)
    return checked(lambda: summed(storages), wholes, shardings), collectives_in(summed, storages)


def by_device_put(tensors, wholes, shardings):
    """A Partial is an `unreduced` array, which JAX has only on a mesh with `Explicit` axes."""
    if not tensors[0].dist_attr.is_partial():
        arrays = [tensor.to_jax() for tensor in tensors]

        def put(first):
            some = slice(first, first + MOST_QUEUED)
            return jax.block_until_ready(jax.device_put(arrays[some], shardings[some]))

        firsts = range(0, len(arrays), MOST_QUEUED)
        return checked(lambda: [x for first in firsts for x in put(first)], wholes, shardings)
    (tensor,), (sharding,) = tensors, shardings
    names = sharding.mesh.axis_names
    mesh = jax.sharding.Mesh(
        sharding.mesh.devices, names, (jax.sharding.AxisType.Explicit,) * len(names)
    )
    terms = {name for name, p in zip(names, tensor.placements, strict=True) if p.is_partial()}
    cuts = sharding_of(tensor.dist_attr, tensor.ndim).spec
    array = tensor.reshard(jax.NamedSharding(mesh, jax.P(*cuts, unreduced=terms)))
    target = jax.NamedSharding(mesh, sharding.spec)
    return checked(lambda: [jax.device_put(array, target)], wholes, shardings)


def by_dtensor(tensors, wholes, targets, grid):
    import torch
    from torch.distributed import tensor as dtensor

    def translated(layout):
        unsharded = {True: dtensor.Partial(), False: dtensor.Replicate()}
        return [
            dtensor.Shard(p.dim) if p.is_shard() else unsharded[p.is_partial()]
            for p in layout.placements
        ]

    rank, theirs = jax.process_index(), []
    for tensor, target in zip(tensors, targets, strict=True):
        block = torch.from_numpy(np.array(tensor.local(rank)))
        source = dtensor.DTensor.from_local(block, grid, translated(tensor.dist_attr))
        theirs.append((source, translated(target)))

    def run():
        return [source.redistribute(grid, target).to_local() for source, target in theirs]

    for block, whole, target in zip(run(), wholes, targets, strict=True):
        indices = sharding_of(target, whole.ndim).devices_indices_map(whole.shape)
        np.testing.assert_array_equal(block.numpy(), whole[indices[jax.devices()[rank]]])
    return run


def work(folder):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = network.DEVICE
    torch.set_num_threads(1)
    rank, each = jax.process_index(), jax.local_device_count()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=HOSTS)
    grid = dist.init_device_mesh("cpu", (2, 2))
    options = rs.Options(topology=rs.Topology(host_bandwidth=RATE / each))

    def race(group, moves):
        shapes, sources, targets = map(list, zip(*moves, strict=True))
        rng, figures = np.random.default_rng(0), {}
        wholes = [rng.integers(999, size=shape).astype("f4") for shape in shapes]
        tensors = list(map(rs.DistTensor, wholes, sources))
        shardings = list(map(sharding_of, targets, map(len, shapes)))
        contenders = {
            "ours": lambda: jax.block_until_ready(rs.reshard(tensors, targets, options=options))
        }
        for moved, whole, sharding in zip(contenders["ours"](), wholes, shardings, strict=True):
            verify(moved.to_jax(), whole, sharding)
        if sources[0].process_mesh == targets[0].process_mesh:
            contenders["XLA"], collectives = by_xla(tensors, wholes, shardings)
            figures |= {kind: collectives[kind] for kind in ("all-gather", "reduce-scatter")}
            contenders["`device_put`"] = by_device_put(tensors, wholes, shardings)
            if each == 1:  # DTensor has one device to a process.
                contenders["DTensor"] = by_dtensor(tensors, wholes, targets, grid)
        dist.barrier()
        before = network.carried()
        dist.barrier()
        contenders["ours"]()
        dist.barrier()
        carried = int(np.subtract(network.carried(), before).max())
        plan = rs.plan_tree(tensors, targets, options=options)
        figures |= {"bytes": carried, "modelled": plan.seconds, "limit": plan.limit_seconds}
        return group, figures | interleaved(contenders, REPEATS, before=dist.barrier)

    results = [race(*case) for case in cases(options)]
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def slowest_host(each):
    """Return each move's group, and the largest of each of its figures over the hosts."""
    with tempfile.TemporaryDirectory() as folder, network.hosts(HOSTS, RATE) as hosts:
        run_workers(work, HOSTS, each, [folder], seconds=900, hosts=hosts)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return [
        (views[0][0], {key: max(figures[key] for _, figures in views) for key in views[0][1]})
        for views in zip(*ranks, strict=True)
    ]


def summary(ratios, worst, suffix=""):
    mean = f"{geometric_mean(ratios):.2f}{suffix}"
    return f"{mean} ({worst(ratios):.2f})" if len(ratios) > 1 else mean


def row(moves):
    shares = summary([m["limit"] / m["ours"] for m in moves], min)
    loads = summary([m["bytes"] / RATE / m["limit"] for m in moves], max)
    peers = [
        summary([m[peer] / m["ours"] for m in moves], min, "x") if peer in moves[0] else "cannot"
        for peer in PEERS
    ]
    return [f"**{shares}**", loads, *peers]


def measure():
    if not network.is_possible():
        raise SystemExit(
            "The links benchmark makes network namespaces: run it as root, with iproute2."
        )
    groups = {
        (group, each): [figures for _, figures in found]
        for each in (1, 2)
        for group, found in itertools.groupby(slowest_host(each), lambda result: result[0])
    }
    moves = [move for found in groups.values() for move in found]
    close = sum(abs(move["modelled"] / move["ours"] - 1) <= 0.25 for move in moves)
    from_partial = groups["From Partial", 1] + groups["From Partial", 2]
    scatters = sum(move["reduce-scatter"] > 0 for move in from_partial)
    (tiny,) = groups[f"{TINY_TENSORS} tensors of 4 KiB", 1]
    shapes = gpt2_shapes().values()
    header = ["Moves", "Devices a host", "Share of the limit", "Bytes over the least"]
    return "\n\n".join(
        [
            f"Each of {HOSTS} hosts is a process in a network namespace of its own, whose link "
            f"carries {RATE * 8 / 1e6:.0f} Mbit/s each way. They talk over gloo, JAX's transport "
            "between CPU hosts. This needs Linux, root and iproute2.",
            f"- The first three rows move one tensor of {format_bytes(4 * math.prod(SHAPE))}. The "
            f"first two have {PAIRS} pairs of layouts each, drawn with a fixed seed from those "
            "that need the links. A Partial tensor is a sum whose terms are still on separate "
            "devices. Between meshes, the tensor goes to other hosts, in 5 ways.\n"
            f"- GPT-2 is {GPT2_LAYERS} of its 12 layers in their real shapes, without the "
            f"embeddings: {len(shapes)} tensors and "
            f"{format_bytes(4 * sum(map(math.prod, shapes)))} of made-up float32 values. On one "
            "mesh it goes from fully sharded and tensor-parallel (FSDP x TP) to TP alone. Between "
            "meshes it goes from two hosts to TP on two others, and from one host to a copy on "
            "each of three. The small tensors go from `S0,S1` to `R,R`.\n"
            "- The limit is `Plan.limit_seconds`, the time that the busiest link needs for the "
            "bytes that must cross it. Its share is that time over ours, so 1 is the best. From "
            "Partial, it may be that no plan can reach it.\n"
            "- Bytes are read from the busiest link's counters, with all headers.\n"
            "- A ratio against a peer is its time over ours, so above 1 we are faster. XLA is one "
            "`jax.jit` with `out_shardings`, and DTensor is PyTorch's. Figures are geometric "
            "means, with the worst move in brackets.",
            table(
                [*header, *(f"Against {peer}" for peer in PEERS)],
                [[*key, *row(found)] for key, found in groups.items()],
            ),
            "**What the peers cannot do.** `jax.jit` and DTensor's `redistribute` stay on one "
            "mesh, and DTensor has one device to a process. On one mesh of several hosts, "
            "`jax.device_put` runs an XLA program for each tensor. We wait for it after every "
            f"{MOST_QUEUED}, since JAX can deadlock otherwise, and give it a Partial as an "
            "`unreduced` array. To other hosts it can only copy a tensor whose cuts and number of "
            "devices stay the same, which none of these moves does. "
            "[Pushing weights](#pushing-weights) compares such a move with plain JAX that is "
            "written by hand.",
            "**Two gains come from something that XLA lacks on CPU**, so expect less of them on "
            "accelerators. Where the target of a Partial is cut, XLA sums the whole on every "
            "device and then slices it, which sends up to twice the bytes of a reduce-scatter: "
            f"{scatters} of its {len(from_partial)} programs from Partial use one. And it does "
            f"not combine gathers: its program for the {TINY_TENSORS} small tensors has "
            f"{tiny['all-gather']} of them. Its GPU compiler has passes for both, not run here.",
            f"The time that a plan predicts, `Plan.seconds`, is within 25% of the measured time "
            f"for {close} of these {len(moves)} moves.",
        ]
    )
