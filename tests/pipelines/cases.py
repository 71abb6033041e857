"""Random models on random stages."""

import random

import jax
import numpy as np

import reshard as rs
from reshard.pipelines.schedules import NAMES
from tests.transforms.steps import assert_matches, in_parts, random_model

OUT = (rs.like(0), None)
INSIDE = [{"up": "R", "down": "R"}, {"up": "S-1", "down": "S-2"}, {"up": "S-2", "down": "S-1"}]
"""The layouts of a layer under data, tensor and fully sharded parallelism."""


def random_case(seed, devices):
    """Return a step, its stages and schedule, its arguments, and their layouts."""
    rng, schedule = random.Random(seed), NAMES[seed % 4]
    count = 2 if schedule == "interleaved" else rng.choice([n for n in (2, 3, 4) if n <= devices])
    is_stacked, rounds = seed // 4 % 2 == 0, 1 + (schedule == "interleaved")
    layers = rounds * (count + (rng.randint(0, 2) if is_stacked else rounds == 1))
    loss, args = random_model(seed, layers, is_stacked, rows=12, length=4)
    size, ids = min(devices // count, 2), rng.sample(range(devices), devices)
    if is_stacked:
        stages = rs.ProcessMesh(np.reshape(ids[: count * size], (count, size)), ["pp", "x"])
        inside, along = rng.choice(INSIDE), "S0" if rounds == 1 else "S0(split=2)"
        own = {name: rs.TensorDistAttr(stages, f"{along},{text}") for name, text in inside.items()}
        embed = rs.TensorDistAttr(stages if seed % 3 else stages[0], "R")
        tokens = rs.TensorDistAttr(stages, "R,S0")
    else:
        sizes = [rng.randint(1, size) for _ in range(count)]
        stages = [rs.ProcessMesh([ids.pop() for _ in range(n)], ["x"]) for n in sizes]
        homes = [n * count * rounds // layers % count for n in range(layers)]
        inside = [rng.choice(INSIDE) for _ in stages]
        own = [
            {n: rs.TensorDistAttr(stages[s], text) for n, text in inside[s].items()} for s in homes
        ]
        embed, tokens = rs.TensorDistAttr(stages[0], "S0"), rs.TensorDistAttr(stages[0], "R")
    f = in_parts(loss, rng.choice([2, 3, 6]))
    return f, stages, schedule, args, ({"embed": embed, "layers": own}, None, tokens)


def check_random_case(seed):
    f, stages, schedule, args, layouts = random_case(seed, jax.device_count())
    step, plain = rs.pipeline(f, stages, OUT, schedule=schedule, donate_argnums=0), jax.jit(f)
    (params, *rest), want = rs.reshard(args, layouts), args[0]
    report = step.explain(params, *rest)
    assert report.chunks > len(step.stages) if schedule == "interleaved" else report.chunks > 1
    for _ in range(2):
        (params, value), (want, wanted) = step(params, *rest), plain(want, *args[1:])
    if any(
        jax.devices()[n].process_index == jax.process_index()
        for n in value.process_mesh.process_ids
    ):
        assert_matches(value, wanted)
    everywhere = rs.TensorDistAttr(rs.ProcessMesh(range(jax.device_count())), "R")
    assert_matches(rs.reshard(params, everywhere), want)
