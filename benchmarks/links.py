"""Four hosts with slow links, against the links' limit, XLA and PyTorch DTensor."""

import itertools
import json
import os
import random
import tempfile
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import reshard as rs
from benchmarks import network
from benchmarks.timing import interleaved, sharding_of, table, verify
from tests.cluster import run_workers

HOSTS, RATE, SHAPE, PAIRS, REPEATS = 4, 25_000_000, (96, 96, 96), 10, 3
LAYERS = [(256, 768), (256, 256), (256, 1024), (1024, 256), (8, 256)] * 3


def cases(options):
    """Yield the group, the shapes, the source and the target of each move."""
    each = jax.local_device_count()
    ids = np.arange(HOSTS * each)
    grid = rs.ProcessMesh(ids.reshape(2, -1))

    def on(hosts, text):
        return rs.TensorDistAttr(rs.ProcessMesh(ids.reshape(HOSTS, -1)[hosts].ravel()), text)

    words = ["R", "S0", "S1", "S2"]
    targets = [rs.TensorDistAttr(grid, row) for row in itertools.product(words, repeat=2)]
    sources = [rs.TensorDistAttr(grid, row) for row in itertools.product([*words, "P"], repeat=2)]
    pairs = list(itertools.product(sources, targets))
    random.Random(1).shuffle(pairs)
    for group, is_partial in (("Pure", False), ("From Partial", True)):
        alike = (pair for pair in pairs if pair[0].is_partial() == is_partial)
        far = (p for p in alike if rs.plan(SHAPE, "float32", *p, options=options).cross_host_bytes)
        yield from ((group, [SHAPE], *pair) for pair in itertools.islice(far, PAIRS))
    for source, target in [
        (on([0, 1], "S1"), on([2, 3], "S0")),
        (on([0, 1], "S2"), on([2, 3], "R")),
        (on([3], "S0"), on([0, 1, 2], "R")),
        (on([0], "R"), on([1, 2, 3], "S1")),
        (on([0, 1, 2], "S0"), on([3], "R")),
    ]:
        yield "Between meshes", [SHAPE], source, target
    yield "Trees", LAYERS, on([0, 1], "S0"), on([2, 3], "S1")
    yield "Trees", LAYERS, on([0], "S0"), on([1, 2, 3], "R")
    yield "Trees", LAYERS, rs.TensorDistAttr(grid, "S0,S1"), rs.TensorDistAttr(grid, "R,S1")


def by_xla(tensors, wholes, target):
    """XLA gets our storage, in which the terms of a Partial are leading dims to sum over."""
    storages, sharding = jax.tree.leaves(tensors), sharding_of(target, wholes[0].ndim)
    term_dims = tuple(range(len(tensors[0].dist_attr.partial_status)))
    summed = jax.jit(lambda xs: [x.sum(term_dims) for x in xs], out_shardings=sharding)
    for array, whole in zip(summed(storages), wholes, strict=True):
        verify(array, whole, sharding)
    return lambda: jax.block_until_ready(summed(storages))


def by_dtensor(tensors, wholes, target, grid):
    import torch
    from torch.distributed import tensor as dtensor

    def translated(layout):
        unsharded = {True: dtensor.Partial(), False: dtensor.Replicate()}
        return [
            dtensor.Shard(p.dim) if p.is_shard() else unsharded[p.is_partial()]
            for p in layout.placements
        ]

    rank, old, new = jax.process_index(), translated(tensors[0].dist_attr), translated(target)
    blocks = [torch.from_numpy(np.array(tensor.local(rank))) for tensor in tensors]
    theirs = [dtensor.DTensor.from_local(block, grid, old) for block in blocks]

    def run():
        return [tensor.redistribute(grid, new).to_local() for tensor in theirs]

    for block, whole in zip(run(), wholes, strict=True):
        index = sharding_of(target, whole.ndim).devices_indices_map(whole.shape)[
            jax.devices()[rank]
        ]
        np.testing.assert_array_equal(block.numpy(), whole[index])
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

    def race(group, shapes, source, target):
        wholes = [np.random.default_rng(0).integers(999, size=s).astype("f4") for s in shapes]
        tensors = [rs.DistTensor(whole, source) for whole in wholes]
        contenders = {
            "ours": lambda: jax.block_until_ready(rs.reshard(tensors, target, options=options))
        }
        for moved, whole in zip(contenders["ours"](), wholes, strict=True):
            verify(moved.to_jax(), whole, sharding_of(target, whole.ndim))
        if source.process_mesh == target.process_mesh:
            contenders["XLA"] = by_xla(tensors, wholes, target)
            if each == 1:  # DTensor has one device to a process.
                contenders["DTensor"] = by_dtensor(tensors, wholes, target, grid)
        dist.barrier()
        before = network.carried()
        dist.barrier()
        contenders["ours"]()
        dist.barrier()
        carried = int(np.subtract(network.carried(), before).max())
        plan = rs.plan_tree(tensors, target, options=options)
        figures = {"bytes": carried, "modelled": plan.seconds, "limit": plan.limit_seconds}
        return group, figures | interleaved(contenders, REPEATS, before=dist.barrier)

    results = [race(*case) for case in cases(options)]
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def slowest_host(each):
    """Return each move's group, and the largest of each of its figures over the hosts."""
    with tempfile.TemporaryDirectory() as folder, network.hosts(HOSTS, RATE) as hosts:
        run_workers(work, HOSTS, each, [folder], seconds=1800, hosts=hosts)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return [
        (views[0][0], {key: max(figures[key] for _, figures in views) for key in views[0][1]})
        for views in zip(*ranks, strict=True)
    ]


def summary(ratios, worst, suffix=""):
    return f"{geometric_mean(ratios):.2f}{suffix} ({worst(ratios):.2f})" if ratios else ""


def measure():
    if not network.is_possible():
        raise SystemExit(
            "The links benchmark makes network namespaces: run it as root, with iproute2."
        )
    rows, errors = [], []
    for each in (1, 2):
        for group, found in itertools.groupby(slowest_host(each), lambda result: result[0]):
            moves = [figures for _, figures in found]
            errors += [abs(m["modelled"] / m["ours"] - 1) for m in moves]
            shares = summary([m["limit"] / m["ours"] for m in moves], min)
            loads = summary([m["bytes"] / RATE / m["limit"] for m in moves], max)
            peers = [
                summary([m[p] / m["ours"] for m in moves if p in m], min, "x")
                for p in ("XLA", "DTensor")
            ]
            rows.append([group, each, f"**{shares}**", loads, *peers])
    close = sum(error <= 0.25 for error in errors)
    header = ["Moves", "Devices a host", "Share of the limit", "Bytes over the least"]
    return "\n\n".join(
        [
            f"{HOSTS} hosts are network namespaces whose links carry 200 Mbit/s each way, "
            "over gloo. This needs Linux, root and iproute2. A tensor has 3.4 MiB and a tree "
            "9 MiB. The limit is `Plan.limit_seconds`, which from Partial no plan may be able to "
            "reach. Bytes are read from the busiest link's counters, with all headers. Figures are "
            "geometric means, with the worst move in brackets. Neither peer moves between meshes.",
            table([*header, "Against XLA", "Against DTensor"], rows),
            f"`Plan.seconds` is within 25% of the measured time for {close} "
            f"of these {len(errors)} moves.",
        ]
    )
