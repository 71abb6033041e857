"""Training steps under `rs.spmd`, against `jax.jit` with the same shardings and constraints."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import reshard as rs
from benchmarks import models
from benchmarks.timing import MESH, ms, peak_bytes, sharding_of, table
from examples import experts, llama
from examples import train_gpt2 as gpt2

GPT2 = {"vocabulary": 4096, "width": 256, "layers": 2, "batch": 8, "length": 129}
LLAMA = llama.Config(layers=4, width=256, hidden=704, heads=8, kv_heads=4, vocabulary=2048)
EXPERTS = experts.SMALL._replace(batch=8)
HEADS, PAIRS = 8, 15


class Case(NamedTuple):
    """Our step has no constraints. The peer's holds the activations to the layout of the batch."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]
    on_one_device: Callable[..., Any]
    state: Any
    tokens: Any
    rules: dict[str, str]
    mesh: rs.ProcessMesh = MESH

    def placed(self, rules):
        state = rs.reshard(self.state | {"tokens": self.tokens}, rs.Rules(self.mesh, rules))
        return state, state.pop("tokens")

    def under_spmd(self, options=None):
        step = rs.spmd(self.ours, (rs.like(0), "R"), options=options, donate_argnums=0)
        return step, *self.placed(self.rules)

    def under_jit(self):
        """JAX has no sharding for a fused cut, and keeps the plain one."""
        placed = self.placed({k: v.replace("(split=3)", "") for k, v in self.rules.items()})
        state, tokens = jax.tree.map(rs.DistTensor.to_jax, placed, is_leaf=_is_tensor)
        shardings = jax.tree.map(lambda x: x.sharding, state)
        return jax.jit(self.peer, out_shardings=(shardings, None), donate_argnums=0), state, tokens


def _is_tensor(x):
    return isinstance(x, rs.DistTensor)


def _steps(loss, rules, mesh=MESH):
    by_batch = sharding_of(rs.Rules(mesh, rules).match("tokens"), 3)
    hint = functools.partial(jax.lax.with_sharding_constraint, shardings=by_batch)
    return map(models.training_step, (loss, functools.partial(loss, hint=hint), loss))


def gpt2_case(parallelism, **changes):
    params, tokens = gpt2.made_up(**GPT2 | changes)
    loss, rules = functools.partial(gpt2.loss_of, heads=HEADS), gpt2.RULES[parallelism]
    return Case(*_steps(loss, rules), gpt2.initial_state(params), tokens, rules)


def llama_case(parallelism, mesh=MESH):
    tokens = np.random.default_rng(0).integers(LLAMA.vocabulary, size=(8, 129), dtype=np.int32)
    loss, rules = functools.partial(llama.loss, config=LLAMA), models.llama_rules(parallelism)
    state = models.random_state(models.llama_shapes(LLAMA))
    return Case(*_steps(loss, rules, mesh), state, tokens, rules, mesh)


def experts_case():
    """The peer dispatches by the same per-device code, under `jax.shard_map`."""
    mesh, (params, tokens) = rs.ProcessMesh(range(8), [experts.AXIS]), experts.made_up(EXPERTS)
    cut = sharding_of(rs.TensorDistAttr(mesh, "S0"), 1)
    per_device = functools.partial(experts.through_experts, config=EXPERTS, axis=experts.AXIS)
    mapped = jax.shard_map(per_device, mesh=cut.mesh, in_specs=cut.spec, out_specs=cut.spec)
    steps = (
        models.training_step(functools.partial(experts.loss, config=EXPERTS, dispatch=dispatch))
        for dispatch in (experts.in_parallel(EXPERTS), mapped, experts.on_one_device(EXPERTS))
    )
    rules = {"tokens": "S0", "*.up": "S1", "*.down": "S1", "*": "R"}
    return Case(*steps, gpt2.initial_state(params), tokens, rules, mesh)


class Trainer:
    """A step with its state, which every call replaces."""

    def __init__(self, step, state, tokens):
        self.step, self.state, self.tokens = step, state, tokens
        self.seconds, self.losses = [], []

    def advance(self):
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.step(self.state, self.tokens))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))

    def peak_bytes(self):
        return peak_bytes(self.step.lower(self.state, self.tokens).compile())


def _row(model, parallelism, case):
    ours, peer = Trainer(*case.under_spmd()), Trainer(*case.under_jit())
    for turn in range(2 + PAIRS):
        for trainer in (ours, peer) if turn % 2 else (peer, ours):
            trainer.advance()
    np.testing.assert_allclose(ours.losses, peer.losses, rtol=1e-3)
    ratios = [a / b for a, b in zip(ours.seconds[2:], peer.seconds[2:], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    times = [ms(statistics.median(trainer.seconds[2:])) for trainer in (ours, peer)]
    memory = f"{ours.peak_bytes() / peer.peak_bytes():.2f}"
    row = [model, parallelism, *times, f"**{middle:.2f}** ({low:.2f} to {high:.2f})", memory]
    print(*row, flush=True)
    return row


def measure():
    rs.simulate_devices(MESH.size)
    rows = [_row("GPT-2", name, gpt2_case(name)) for name in gpt2.RULES]
    rows += [
        _row("Llama", "fully-sharded", llama_case("fully-sharded")),
        _row("Llama", "FSDP x tensor", llama_case("tensor")),
        _row("Experts", "expert", experts_case()),
    ]
    method = (
        "One adamw step on 8 simulated devices, with 8 sequences of 128 tokens and a width of 256. "
        f"GPT-2 has {GPT2['layers']} layers. Llama has {LLAMA.layers}, which are scanned and "
        f"rematted. The mixture has {EXPERTS.layers} layers of {EXPERTS.experts} experts. Our "
        "models have no constraints. `jax.jit` gets the same shardings, a constraint on the "
        "activations around every block, and `shard_map` for the experts. Times are medians of "
        f"{PAIRS} interleaved steps whose losses agree, with the quartiles of their ratio. Memory "
        "is XLA's count for each compiled program. Below 1, `spmd` is ahead."
    )
    header = ["Model", "Parallelism", "`spmd`", "`jax.jit`", "Time ratio", "Memory ratio"]
    return f"{method}\n\n{table(header, rows)}"
