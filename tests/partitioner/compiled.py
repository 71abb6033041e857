"""What a compiled program communicates, read from XLA's text."""

import collections
import math
import re

_COLLECTIVE = re.compile(
    r"= (.+?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\((.*)"
)
_LOOP = re.compile(r' while\(.*body=(%[\w.-]+).*"known_trip_count":\{"n":"(\d+)"')
# XLA may merge equal collectives, or take one out of a loop, which nothing here can foresee.
_SAVINGS = "cse,while-loop-invariant-code-motion,simplify-while-loops"


def collectives_of(lowered):
    """Return each collective's kind, how often it runs, its result's bytes and its attributes.

    Every branch of a conditional counts.
    """
    text = lowered.compile({"xla_disable_hlo_passes": _SAVINGS}).as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) .*\{\n((?:  .*\n)*)\}", text, re.M))

    def walk(name, times):
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                yield found[2], times, _bytes(found[1]), found[3]
            elif loop := _LOOP.search(line):
                yield from walk(loop[1], times * int(loop[2]))
            else:
                for called in re.findall(r"%[\w.-]+", line.partition(" = ")[2]):
                    yield from walk(called, times) if called in bodies else ()

    return [*walk(re.search(r"^ENTRY (%[\w.-]+)", text, re.M)[1], 1)]


def received_bytes(collectives):
    """Return what the busiest device receives, with each collective at its least cost."""
    everyone, permuted = 0, collections.Counter()
    for kind, times, size, rest in collectives:
        if kind == "collective-permute":
            pairs = re.findall(r"\{(\d+),(\d+)\}", re.search(r"pairs=\{(.*?\})\}", rest)[1])
            permuted.update({target: size * times for source, target in pairs if source != target})
            continue
        group = _group_size(rest)
        shares = {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1)
        everyone += times * size * shares * (group - 1) / group
    return everyone + max(permuted.values(), default=0)


def _group_size(attributes):
    """XLA lists the members of each group or, in later versions, the mesh axes that it spans."""
    if listed := re.search(r"replica_groups=\{\{(.*?)\}", attributes):
        return len(listed[1].split(","))
    mesh, axes = re.search(r"replica_groups=mesh\[(.*?)\] \{(.*?)\}", attributes).groups()
    sizes = dict(axis.split("=") for axis in mesh.split(","))
    return math.prod(int(sizes[axis]) for axis in axes.split(","))


def _bytes(result):
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", result)
    return sum(
        int(bits or 8) // 8 * math.prod(int(n) for n in dims.split(",") if n)
        for bits, dims in arrays
    )
