"""How long planning takes, and what plans predict past the devices at hand."""

import gc
import itertools
import random
import re
import statistics

import attrs
import jax
import numpy as np

import reshard as rs
from benchmarks.timing import ms, table, timed
from reshard.devices.meshes import partition_spec
from reshard.planner.waves import Wave
from reshard.runtime.per_device import run_wave
from reshard.utils.units import format_bytes, format_seconds

GPUS = rs.Machine.named("h100")


def mesh_of(rows, columns=8, first=0):
    return rs.ProcessMesh(first + np.arange(rows * columns).reshape(rows, -1), ["dp", "tp"])


def planning_times():
    words = list(itertools.product(["R", "S0", "S1", "P"], repeat=2))
    pairs = random.Random(0).sample(list(itertools.permutations(words, 2)), 60)
    for mesh in (mesh_of(2, 4), mesh_of(64), mesh_of(512)):
        seconds = []
        for number, (source, target) in enumerate(pairs):
            # No two plans have the same lengths, so none finds its geometry in a cache.
            shape, layout = (4096 * (number + 2),) * 2, rs.TensorDistAttr(mesh, source)
            gc.collect()
            seconds.append(timed(lambda: rs.plan(shape, "float32", layout, target))[0])  # noqa: B023
        yield [mesh.size, ms(statistics.median(seconds)), ms(max(seconds))]


def collectives(mesh, source, target, platform):
    links = rs.Topology(latency=GPUS.topology.latency, bandwidth=GPUS.topology.bandwidth)
    options, layout = rs.Options(machine=GPUS, topology=links), rs.TensorDistAttr(mesh, source)
    text = lowered(rs.plan((8192, 8192), "float32", layout, target, options=options), platform)
    return len(re.findall(r"stablehlo\.(all_|reduce_scatter|collective_)", text))


def lowered(plan, platform):
    """Return the StableHLO of a float32 move on one mesh, which needs no devices."""
    mesh = plan.source.process_mesh
    kinds = (jax.sharding.AxisType.Auto,) * mesh.ndim
    abstract = jax.sharding.AbstractMesh(mesh.shape, mesh.dim_names, kinds)
    before, after = partition_spec(plan.source), partition_spec(plan.target)

    def move(shard):
        (block,) = run_wave(Wave((plan.route,)), [shard.reshape(plan.source.block_shape)])
        return block

    program = jax.shard_map(move, mesh=abstract, in_specs=before, out_specs=after, check_vma=False)
    sharding = jax.sharding.NamedSharding(abstract, before)
    storage = jax.ShapeDtypeStruct(
        plan.source.geometry.storage_shape, np.float32, sharding=sharding
    )
    return jax.jit(program).trace(storage).lower(lowering_platforms=(platform,)).as_text()


def lowerings():
    for source, target in [
        ("S0,R", "R,S1"),
        ("S0,S1", "S1,S0"),
        ("S0,S0", "S1,S1"),
        ("P,S0", "S1,R"),
    ]:
        counts = (
            " / ".join(str(collectives(mesh_of(rows), source, target, p)) for p in ("tpu", "cuda"))
            for rows in (4, 16, 64)
        )
        yield [f"`{source}` to `{target}`", *counts]


def compile_times():
    """Yield the time to plan and compile on 256 devices, for even rows and for uneven ones."""
    mesh = mesh_of(32)

    def seconds(rows, source, target):
        tensor = rs.DistTensor(np.zeros((rows, 1024), np.float32), rs.TensorDistAttr(mesh, source))
        return timed(lambda: jax.jit(lambda t: t.reshard(target)).lower(tensor).compile())[0]

    for move in [
        ("S0,S1", "S1,S0"),
        ("S0,S1", "S0,S0"),
        ("S0,S0", "S0,R"),
        ("S0,S0", "S0(order=1),S0"),
    ]:
        even, uneven = (
            statistics.median(seconds(rows + 256 * n, *move) for n in range(3))
            for rows in (51200, 50257)
        )
        yield ["`{}` to `{}`".format(*move), ms(even), ms(uneven), f"{uneven / even:.1f}"]


def llama_70b(mesh):
    """Return bfloat16 specs in FSDP x TP, with 80 layers 8192 wide, and 8 KV heads of 128."""
    columns = {"q": 8192, "k": 1024, "v": 1024, "gate": 28672, "up": 28672}
    layer = {name: ((length, 8192), "S1,S0") for name, length in columns.items()}
    layer |= {"o": ((8192, 8192), "S0,S1"), "down": ((8192, 28672), "S0,S1")}
    layer |= dict.fromkeys(("attention_norm", "mlp_norm"), ((8192,), "S0,R"))
    tensors = {f"{n}.{name}": tensor for n in range(80) for name, tensor in layer.items()}
    tensors |= dict.fromkeys(("embedding", "head"), ((128256, 8192), "S1,S0"))
    tensors["final_norm"] = layer["mlp_norm"]
    return {
        name: rs.TensorSpec(shape, "bfloat16", rs.TensorDistAttr(mesh, text))
        for name, (shape, text) in tensors.items()
    }


def large_model():
    training, serving = mesh_of(64), rs.ProcessMesh(range(512, 576), ["tp"])
    tree, quickest = llama_70b(training), rs.Options(machine=GPUS)
    leanest = rs.Options(
        machine=GPUS, topology=attrs.evolve(GPUS.topology, latency=0, host_latency=0)
    )
    rules = rs.Rules(serving, {"*norm": "R", "*.o": "S1", "*.down": "S1", "*": "S0"})
    for name, targets, options in [
        ("Planned for time", rules, quickest),
        ("Planned for bytes (latency 0)", rules, leanest),
        ("Whole tensors gathered on each receiver", rs.TensorDistAttr(serving, "R"), quickest),
    ]:
        plan = rs.plan_tree(tree, targets, options=options)
        sizes = plan.received_bytes, plan.lower_bound_bytes, plan.cross_host_bytes
        seconds = format_seconds(plan.seconds) if options is quickest else ""
        yield [name, *map(format_bytes, sizes), seconds]


def measure():
    rs.simulate_devices(256)
    header = ["Way", "Busiest device receives", "Lower bound", "Between hosts", "Modelled time"]
    return "\n\n".join(
        [
            "The time of `rs.plan` for a matrix, over 60 pairs of layouts that are drawn with a "
            "fixed seed, Partial included. Every shape is new, so no cache helps.",
            table(["Devices", "Median", "Slowest"], planning_times()),
            "The number of collectives that move an 8192x8192 matrix, for `tpu` / `cuda`, on a "
            "mesh with 8 devices in its second axis. They are counted in the program that JAX "
            "would hand to the compiler. These programs were not compiled or run.",
            table(["Move", "32 devices", "128 devices", "512 devices"], lowerings()),
            "The time to plan and compile a move of about 50,000 rows of 1,024 on 32x8 simulated "
            "devices. Rows are even if every device gets equally many.",
            table(["Move", "Even rows", "Uneven rows", "Ratio"], compile_times()),
            "**A model, not a measurement:** a Llama-style model of 70.6B bfloat16 parameters goes "
            "from fully sharded and tensor-parallel (FSDP x TP) on 64x8 devices to TP alone on 64 "
            "others. The machine is the `h100` preset. The lower bound is the least that the "
            "busiest device could receive.",
            table(header, large_model()),
        ]
    )
