"""One GPT-2 training step under `rs.spmd` against `jax.jit` with the same shardings."""

import collections
import functools
import math
import re
import statistics
import time

import jax
import numpy as np

import reshard as rs
from examples import train_gpt2 as gpt2

MODEL = {"vocabulary": 4096, "width": 256, "layers": 2, "batch": 8, "length": 129}
HEADS, PAIRS = 8, 15

_COLLECTIVE = re.compile(
    r"= (.+?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\((.*)"
)


def received_bytes(hlo):
    """Return what the busiest device receives in a compiled program without loops."""
    shared, permuted = 0, collections.Counter()
    for result, kind, rest in _COLLECTIVE.findall(hlo):
        size = sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, dims.split(","))))
            for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        )
        if kind == "collective-permute":
            pairs = re.findall(r"\{(\d+),(\d+)\}", rest.partition("source_target_pairs=")[2])
            permuted.update({receiver: size for sender, receiver in pairs if sender != receiver})
        else:
            n = _group_size(rest)
            shared += size * (n - 1) / n * {"all-reduce": 2, "reduce-scatter": n}.get(kind, 1)
    return shared + max(permuted.values(), default=0)


def _group_size(text):
    """XLA prints groups as lists, as the shape of an iota, or as axes of a mesh."""
    groups = text.partition("replica_groups=")[2]
    if groups.startswith("{{"):
        return groups.partition("}")[0].count(",") + 1
    if groups.startswith("["):
        return int(re.match(r"\[\d+,(\d+)\]", groups)[1])
    sizes, used = re.match(r"mesh\[(.*?)\].*?\{('.*?)\}", groups).groups()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", sizes))
    axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", used)
    return math.prod(int(part or sizes[name]) for name, part in axes)


def _unfused(rules):
    return {pattern: layout.replace("(split=3)", "") for pattern, layout in rules.items()}


def _is_tensor(x):
    return isinstance(x, rs.DistTensor)


class _Trainer:
    """A step with its state, which every call replaces."""

    def __init__(self, step, state, tokens):
        self.step, self.state, self.tokens = step, state, tokens
        self.seconds, self.losses = [], []

    def advance(self):
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self.step(self.state, self.tokens))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))


def _ours(params, tokens, rules):
    step, state, tokens = gpt2.distributed(params, tokens, HEADS, rules)
    hlo = jax.jit(step).lower(state, tokens).compile().as_text()
    return _Trainer(step, state, tokens), received_bytes(hlo)


def _peer(params, tokens, rules):
    placed = gpt2.distributed(params, tokens, HEADS, rules)[1:]
    state, tokens = jax.tree.map(rs.DistTensor.to_jax, placed, is_leaf=_is_tensor)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    step = functools.partial(gpt2.train_step, heads=HEADS)
    compiled = (
        jax.jit(step, out_shardings=(shardings, None), donate_argnums=0)
        .lower(state, tokens)
        .compile()
    )
    return _Trainer(compiled, state, tokens), received_bytes(compiled.as_text())


def _row(name, params, tokens, rules):
    ours, our_bytes = _ours(params, tokens, rules)
    peer, peer_bytes = _peer(params, tokens, _unfused(rules))
    for turn in range(2 + PAIRS):
        for trainer in (ours, peer) if turn % 2 else (peer, ours):
            trainer.advance()
    np.testing.assert_allclose(ours.losses, peer.losses, rtol=1e-4)
    for key, weight in ours.state["params"].items():
        np.testing.assert_allclose(weight.numpy(), peer.state["params"][key], atol=1e-4)
    ratios = [a / b for a, b in zip(ours.seconds[2:], peer.seconds[2:], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    return (
        f"| {name} | {our_bytes / 2**20:.1f} | {peer_bytes / 2**20:.1f} | "
        f"{our_bytes / peer_bytes:.2f} | {statistics.median(ours.seconds[2:]) * 1e3:.0f} | "
        f"{statistics.median(peer.seconds[2:]) * 1e3:.0f} | {middle:.2f} ({low:.2f}-{high:.2f}) |"
    )


def measure() -> str:
    rs.simulate_devices(gpt2.MESH.size)
    params, tokens = gpt2.made_up(**MODEL)
    cases = {name: _unfused(rules) for name, rules in gpt2.RULES.items()}
    cases["tensor, `split=3` (spmd only)"] = gpt2.RULES["tensor"]
    method = (
        f"One adamw step of the example's GPT-2 ({MODEL['layers']} layers, width {MODEL['width']}, "
        f"vocabulary {MODEL['vocabulary']}, {MODEL['batch']}x{MODEL['length'] - 1} tokens) on 2x4, "
        "against `jax.jit` with the same input and output shardings; JAX has no sharding for "
        "`split=3`, so in the last row it keeps the plain cut. Bytes are what the busiest device "
        f"receives in each compiled program, and times are medians of {PAIRS} interleaved steps "
        "whose losses and weights agree, with the quartiles of the ratio."
    )
    header = "| Parallelism | spmd MiB | jit MiB | Bytes ratio | spmd ms | jit ms | Time ratio |"
    rows = [_row(name, params, tokens, rules) for name, rules in cases.items()]
    return "\n".join([method, "", header, "|---|" + "--:|" * 6, *rows])
