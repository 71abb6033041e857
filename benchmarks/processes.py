"""Four processes over gloo on loopback, against XLA and PyTorch DTensor in the same workers."""

import contextlib
import json
import os
import random
import tempfile
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import reshard as rs
from benchmarks.timing import interleaved, moving_pairs, sharding_of, table, verify
from tests.cluster import run_workers

MESH = rs.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])
SHAPE, PAIRS, REPEATS = (128, 128, 256), 30, 5


def work(folder):
    import torch
    import torch.distributed as dist
    from torch.distributed import tensor as dtensor
    from torch.distributed.tensor import _redistribute

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    rank = jax.process_index()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=MESH.size)
    grid = dist.init_device_mesh("cpu", MESH.shape)
    whole = np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)

    def race(source, target):
        old, new = (
            [dtensor.Shard(p.dim) if p.is_shard() else dtensor.Replicate() for p in end.placements]
            for end in (source, target)
        )
        tensor, sharding = rs.DistTensor(whole, source), sharding_of(target, len(SHAPE))
        array, identity = tensor.to_jax(), jax.jit(lambda x: x, out_shardings=sharding)
        theirs = dtensor.distribute_tensor(torch.from_numpy(whole), grid, old, src_data_rank=None)

        def redistribute(planner):
            with planner():
                return theirs.redistribute(grid, new).to_local()

        contenders = {
            "ours": lambda: tensor.reshard(target).to_jax().block_until_ready(),
            "XLA": lambda: identity(array).block_until_ready(),
            "DTensor": lambda: redistribute(contextlib.nullcontext),
            "DTensor, min-cost planner": lambda: redistribute(
                _redistribute.use_min_cost_redistribution_plan
            ),
        }
        mine = whole[sharding.devices_indices_map(SHAPE)[jax.devices()[rank]]]
        for contender in contenders.values():
            if isinstance(result := contender(), jax.Array):
                verify(result, whole, sharding)
            else:
                np.testing.assert_array_equal(result.numpy(), mine)
        return interleaved(contenders, REPEATS, before=dist.barrier)

    pairs = random.Random(0).sample(moving_pairs(MESH, len(SHAPE)), PAIRS)
    results = {f"`{source}` to `{target}`": race(source, target) for source, target in pairs}
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def measure():
    with tempfile.TemporaryDirectory() as folder:
        run_workers(work, MESH.size, arguments=[folder], seconds=900)
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    rows = []
    for peer in list(next(iter(ranks[0].values())))[1:]:
        ratios = {
            pair: max(r[pair][peer] for r in ranks) / max(r[pair]["ours"] for r in ranks)
            for pair in ranks[0]
        }
        worst = min(ratios, key=ratios.get)
        mean = geometric_mean(ratios.values())
        rows.append([peer, f"**{mean:.2f}x**", f"{ratios[worst]:.2f}x, {worst}"])
    return "\n\n".join(
        [
            "A float32 tensor of 16 MiB moves on a 2x2 mesh of 4 processes on one machine, which "
            f"talk over gloo on loopback. {PAIRS} pairs of layouts are drawn with a fixed seed. "
            "All processes start a call together, and the slowest counts. A ratio is the peer's "
            "time over ours, so above 1 we are faster, and the table gives geometric means. "
            "Between processes, `jax.device_put` runs XLA's program, so it has no row of its own. "
            "Each of our calls first checks that all hosts make the same call, which "
            "decides the quickest moves.",
            table(["Peer", "Ratio", "Worst pair"], rows),
        ]
    )
