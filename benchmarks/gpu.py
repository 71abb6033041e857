"""Moves and training steps as XLA's GPU compiler builds them for H100s. Nothing is run."""

import functools
import random
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
import optax

import reshard as rs
from benchmarks import gpu_models, models
from benchmarks.timeline import timeline
from benchmarks.timing import moving_pairs, ms, peak_bytes, table
from examples import llama
from reshard.devices.meshes import storage_sharding

H100 = rs.Machine.named("h100")


def mesh_of(*shape):
    return rs.ProcessMesh(np.arange(np.prod(shape)).reshape(shape), ["dp", "tp"])


def _sharding(layout, ndim):
    return storage_sharding(rs.TensorSpec([layout.process_mesh.size] * ndim, "int8", layout))


def built(lowered):
    compiled = lowered.compile()
    return timeline(compiled, H100), peak_bytes(compiled)


def lowered_move(specs, target, options=None):
    """Return `rs.reshard` of some tensors as `jax.jit` lowers it."""
    wholes = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
    like = jax.eval_shape(
        lambda xs: [rs.DistTensor(x, s.dist_attr) for x, s in zip(xs, specs, strict=True)], wholes
    )

    def move(arrays):
        tensors = jax.tree.unflatten(jax.tree.structure(like), arrays)
        return jax.tree.leaves(rs.reshard(tensors, target, options=options))

    ends = [storage_sharding(rs.TensorSpec(s.shape, s.dtype, target)) for s in specs]
    return jax.jit(move, out_shardings=ends).lower([*map(_as_array, specs)])


def _as_array(spec):
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=storage_sharding(spec))


def moves():
    groups = [
        ("1 MiB inside a host", mesh_of(2, 4), (64, 64, 128), 1),
        ("128 MiB inside a host", mesh_of(4, 2), (256, 512, 512), 1),
        ("1 GiB on 2 hosts", mesh_of(2, 8), (512, 1024, 1024), 1),
        ("4 GiB on 8 hosts", mesh_of(8, 8), (1024, 1024, 2048), 1),
        ("64 tensors of 32 KiB inside a host", mesh_of(2, 4), (128, 128), 64),
    ]
    for name, mesh, shape, count in groups:
        rows = []
        for source, target in random.Random(0).sample(moving_pairs(mesh, len(shape)), 12):
            specs = [rs.TensorSpec(shape, "bfloat16", source)] * count
            identity = jax.jit(lambda xs: xs, out_shardings=[_sharding(target, len(shape))] * count)
            ours, our_peak = built(lowered_move(specs, target))
            xla, xla_peak = built(identity.lower([*map(_as_array, specs)]))
            planned = rs.plan_tree(specs, target).seconds
            rows.append((xla.seconds / ours.seconds, our_peak / xla_peak, planned / ours.seconds))
        speed, memory, model = zip(*rows, strict=True)
        yield [
            name,
            f"**{geometric_mean(speed):.2f}x** (least {min(speed):.2f})",
            f"{geometric_mean(memory):.2f}",
            f"{min(model):.2f} to {max(model):.2f}",
        ]


def mixed_precision_loss(params, tokens, config, hint=lambda x, _: x):
    """A scanned and rematted Llama whose float32 weights are cast to bfloat16 layer by layer.

    `hint` is told whether its argument is as wide as the model, or has heads or hidden units.
    """

    def normalized(x, scale):
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.epsilon)
        return (wide * scale).astype(jnp.bfloat16)

    def times(x, weight):
        return x @ weight.astype(jnp.bfloat16).T

    @jax.checkpoint
    def layer(x, w):
        h = normalized(x, w["attention_norm"])
        parts = (hint(times(h, w[name]), "inner") for name in "qkv")
        heads = (part.reshape(*x.shape[:2], -1, config.head_size) for part in parts)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
        x = hint(x + times(hint(mixed, "inner"), w["o"]), "outer")
        h = normalized(x, w["mlp_norm"])
        hidden = hint(jax.nn.silu(times(h, w["gate"])) * times(h, w["up"]), "inner")
        return hint(x + times(hidden, w["down"]), "outer"), None

    x = hint(params["embedding"].astype(jnp.bfloat16)[tokens[:, :-1]], "outer")
    x = normalized(jax.lax.scan(layer, x, params["layers"])[0], params["final_norm"])
    logits = hint(times(x, params["embedding"]), "inner").astype(jnp.float32)
    picked = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


def _peers(parallelism):
    """Yield the activations' layouts that an expert would try."""
    yield dict.fromkeys(["inner", "outer"], "S0,S0")
    for outer in ("S0,R", "S0,S1", "S0,S0") if parallelism == "tensor" else ():
        yield {"inner": "S0,S2", "outer": outer}


def steps():
    wide = llama.Config(
        layers=16, width=8192, hidden=28672, heads=64, kv_heads=8, vocabulary=128_256
    )
    cases = [
        ("Llama 8B, fully sharded on 64", models.LLAMA_8B, mesh_of(8, 8), "fully-sharded", 128),
        ("Llama 8B, fully sharded on 8", models.LLAMA_8B, mesh_of(1, 8), "fully-sharded", 16),
        ("Llama 8B, FSDP x tensor on 64", models.LLAMA_8B, mesh_of(8, 8), "tensor", 64),
        ("16 layers of Llama 70B, tensor on 8", wide, mesh_of(1, 8), "tensor", 8),
    ]
    for name, config, mesh, parallelism, batch in cases:
        rules = rs.Rules(mesh, models.llama_rules(parallelism))
        state = models.specs_of(models.state_shapes(models.llama_shapes(config)), rules)
        tokens = rs.TensorSpec((batch, 2049), "int32", rules.match("tokens"))
        loss = functools.partial(mixed_precision_loss, config=config)
        step = rs.spmd(models.training_step(loss), (state, "R"), donate_argnums=0)
        ours, our_peak = built(step.lower(state, tokens))
        peers = []
        for layouts in _peers(parallelism):
            pins = {k: _sharding(rs.TensorDistAttr(mesh, text), 3) for k, text in layouts.items()}
            pinned = functools.partial(loss, hint=functools.partial(_constrained, pins))
            ends = jax.tree.map(storage_sharding, state), None
            peer = jax.jit(models.training_step(pinned), out_shardings=ends, donate_argnums=0)
            peers.append(built(peer.lower(*jax.tree.map(_as_array, (state, tokens)))))
        jit, jit_peak = min(peers)
        yield [
            name,
            *(f"{ms(one.seconds)} ({ms(one.waiting)})" for one in (ours, jit)),
            f"**{jit.seconds / ours.seconds:.2f}x**",
            f"{our_peak / jit_peak:.2f}",
            f"{step.explain(state, tokens).seconds / ours.seconds:.2f}",
        ]


def _constrained(pins, x, kind):
    return jax.lax.with_sharding_constraint(x, pins[kind])


def training_step(loss, weights):
    """Return an adamw step under `spmd`, and its state, which lies as the weights do."""
    shapes = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), weights)
    blank = models.state_shapes(shapes)["optimizer"]
    state = {"params": weights, "optimizer": optax.tree.set(blank, mu=weights, nu=weights)}
    return rs.spmd(models.training_step(loss), (rs.like(0), "R"), donate_argnums=0), state


def memories():
    for name, loss, weights, batch in gpu_models.cases():
        step, state = training_step(loss, weights)
        ours = step.explain(state, batch).peak_bytes
        theirs = peak_bytes(step.lower(state, batch).compile())
        yield [
            name,
            "no" if loss in gpu_models.FITTED else "yes",
            *(f"{size / 2**30:.2f} GiB" for size in (ours, theirs)),
            f"{theirs / ours:.2f}",
        ]


def _shown(rows):
    return [print(*row, flush=True) or row for row in rows]


def measure():
    rs.simulate_devices(64, machine="h100")
    return "\n\n".join(
        [
            "**These programs were compiled, and not run.** XLA's GPU compiler built them for "
            "[simulated H100s](machines.md#compiling-for-gpus), in hosts of 8. Memory is its own "
            "count. Times are modelled: its schedule is played on one queue for kernels and one "
            "for collectives, at the rates of the `h100` preset. The planner uses the same rates, "
            "so the last column checks its picture of the program, and not those rates.",
            "Each row has 12 moves of bfloat16, drawn with a fixed seed. XLA is `jax.jit` with "
            "`out_shardings`. A speed-up is its time over ours, and memory is ours over its own.",
            table(["Moves", "Speed-up", "Memory", "`plan.seconds` over the time"], _shown(moves())),
            "One adamw step with sequences of 2,048 tokens, float32 weights and bfloat16 matmuls. "
            "Our model has no constraints. `jax.jit` gets the same layouts of the state, and "
            "constraints on all activations. Under tensor parallelism it gets the quickest of "
            "four sets of them: plain, two with sequence parallelism, and by the batch alone. In "
            "brackets is the time in which kernels wait for a collective.",
            table(
                ["Step", "`spmd`", "`jax.jit`", "Speed-up", "Memory", "`explain` over the time"],
                _shown(steps()),
            ),
            "`explain().peak_bytes` of adamw steps on 16 devices. A model is held out if no "
            "constant or rule of the estimate comes from it.",
            table(
                ["Model", "Held out", "`peak_bytes`", "XLA", "XLA over ours"], _shown(memories())
            ),
        ]
    )
