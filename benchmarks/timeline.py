"""The modelled time of a program as XLA has compiled it for GPUs. Nothing is run.

It takes the instructions in their scheduled order, with one queue for kernels and one for
collectives. It shares the machine's rates with the planner, and nothing else.
"""

import functools
import json
import math
import re
from typing import NamedTuple

import numpy as np

from reshard.hardware.chips import Kind
from reshard.hardware.machine import chip_of, stream_rate

KINDS = {
    "all-gather": Kind.GATHER,
    "reduce-scatter": Kind.GATHER,
    "all-reduce": Kind.ALL_REDUCE,
    "all-to-all": Kind.ALL_TO_ALL,
    "collective-permute": Kind.PERMUTE,
}
BOOKKEEPING = {"bitcast", "constant", "get-tuple-element", "parameter", "partition-id", "tuple"}
SLICES = "dynamic-slice", "gather", "slice"
UPDATES = {"dynamic-update-slice": 1, "scatter": -1}
"""The ops that write in place, each with the number of the operand that it writes."""
FORMATS = {"f32": "tf32", "f64": "float64"}


class Timeline(NamedTuple):
    seconds: float = 0
    computing: float = 0

    @property
    def waiting(self):
        return self.seconds - self.computing


class Instruction(NamedTuple):
    """`arrays` has the dtype and the dims of each result, and `text` is all after the operands."""

    opcode: str
    arrays: list
    operands: list
    text: str

    @property
    def size(self):
        return sum(math.prod(dims) * _bits(dtype) / 8 for dtype, dims in self.arrays)

    def attribute(self, name):
        return re.search(rf"\b{name}=%?([^\s,]+)", self.text)[1]


def _bits(dtype):
    return int(re.search(r"\d+", dtype)[0]) if dtype != "pred" else 8


def _numbers(text):
    return [*map(int, re.findall(r"\d+", text))]


def _computations(hlo):
    """Return the instructions of each computation. The entry is the last."""
    found = {}
    for name, lines in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S):
        known = {}
        pattern = r"%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(([^()]*)\)(.*)"
        for own, result, opcode, operands, text in re.findall(pattern, lines):
            arrays = [(t, _numbers(dims)) for t, dims in re.findall(r"(\w+)\[([\d,]*)\]", result)]
            reads = [known[other] for other in re.findall(r"%([^\s,]+)", operands)]
            known[own] = Instruction(opcode, arrays, reads, text)
        found[name] = [*known.values()]
    return found


def _group(text, devices):
    """Return the devices that take part with the first, in any of XLA's three spellings."""
    spelled = re.search(r"replica_groups=(.*?)(, (?!device_ids)\w+=|$)", text)
    spelled = spelled[1] if spelled else "{}"
    if spelled.startswith("{"):
        return _numbers(spelled.partition("}")[0]) or [*range(devices)]
    order = np.arange(devices)
    if iota := re.search(r"\[([\d,]+)\]T\(([\d,]+)\)", spelled):
        order = order.reshape(_numbers(iota[1])).transpose(_numbers(iota[2])).ravel()
    elif listed := re.search(r"device_ids=\(([\d,]+)\)", spelled):
        order = np.array(_numbers(listed[1]))
    if not spelled.startswith("mesh"):
        return order[: _numbers(spelled)[1]]
    sizes = {name: int(n) for name, n in re.findall(r"'(\w+)'=(\d+)", spelled)}
    along = dict(re.findall(r"'(\w+)'(:\(\d+\)\d+)?", spelled.rpartition("{")[2]))
    ranges = []
    for name, size in sizes.items():
        major, count = _numbers(along.get(name, "1 1")) or (1, size)
        ranges.append(np.arange(count) * (size // major // count))
    return order.reshape([*sizes.values()])[np.ix_(*ranges)].ravel()


class _Player:
    def __init__(self, hlo, machine):
        self._computations, self._machine, self._chip = (
            _computations(hlo),
            machine,
            chip_of(machine),
        )
        self._devices = int((re.search(r"num_partitions=(\d+)", hlo) or "11")[1])
        self.play = functools.cache(self._play)

    def _play(self, name=None):
        now = computing = links_free = 0.0
        arrivals = {}
        for op in self._computations[name or [*self._computations][-1]]:
            if op.opcode.endswith("-done"):
                now = max(now, arrivals.get(id(op.operands[0]), 0))
            elif (seconds := self._collective_seconds(op)) is not None:
                arrivals[id(op)] = links_free = max(now, links_free) + seconds
                if not op.opcode.endswith("-start") or '"is_sync":true' in op.text:
                    now = links_free
            elif op.opcode == "while":
                config = json.JSONDecoder().raw_decode(op.text.partition("backend_config=")[2])[0]
                turns, turn = int(config["known_trip_count"]["n"]), self.play(op.attribute("body"))
                now, computing = now + turns * turn.seconds, computing + turns * turn.computing
            elif op.opcode not in BOOKKEEPING:
                seconds = self._kernel_seconds(op)
                now, computing = now + seconds, computing + seconds
        return Timeline(now, computing)

    def _collective_seconds(self, op):
        inner = self._computations[op.attribute("calls")][-1] if op.opcode == "async-start" else op
        if not (kind := KINDS.get(name := inner.opcode.removesuffix("-start"))):
            return None
        links, size = self._machine.topology, sum(operand.size for operand in op.operands)
        if kind is Kind.PERMUTE:
            pairs = re.search(r"source_target_pairs=(\S+\})", inner.text)[1]
            hosts = np.reshape(_numbers(pairs), (-1, 2)) // links.devices_per_host
            received, crossing = size, size * (hosts[:, 0] != hosts[:, 1]).any()
        else:
            group = _group(inner.text, self._devices)
            count, hosts = len(group), len({device // links.devices_per_host for device in group})
            size *= {"all-gather": count, "all-reduce": 2}.get(name, 1)
            # In a gather or a sum, the devices of a host share what has to enter it.
            crossing = size * (hosts - 1) / (hosts if kind is Kind.ALL_TO_ALL else count)
            received = size * (count - 1) / count
        curve = self._chip.curve(kind)
        latency = links.latency * curve.latencies + links.host_latency * bool(crossing)
        between = crossing / links.host_bandwidth / self._chip.network_share
        return latency + max(curve.at_peak(received) / links.bandwidth, between)

    def _kernel_seconds(self, op):
        if "calls=" in op.text:
            inside = self._computations[op.attribute("calls")]
            size = _bytes_of_fusion(inside)
        else:
            workspace = op.arrays[-1][0] == "s8" and len(op.arrays) > 1
            result = op._replace(arrays=op.arrays[: len(op.arrays) - workspace])
            inside, size = [op], result.size + sum(operand.size for operand in op.operands)
        matmuls = [self._matmul_seconds(one) for one in inside if "lhs_contracting" in one.text]
        fixed = self._chip.matmul_seconds if matmuls else self._chip.launch_seconds
        return fixed + max(sum(matmuls), size / stream_rate(self._machine))

    def _matmul_seconds(self, op):
        dtype, dims = op.operands[0].arrays[0]
        summed = _numbers(re.search(r"lhs_contracting_dim\w+\W+?[\[{](.*?)[]}]", op.text)[1])
        flops = 2 * math.prod(op.arrays[0][1]) * math.prod(dims[dim] for dim in summed)
        speed = self._chip.matmul_speeds.get(FORMATS.get(dtype), 1)
        return flops / (self._machine.flops * self._chip.matmul_share * speed)


def _bytes_of_fusion(instructions):
    """A slice reads only its result, and an update writes only its operand."""

    def source(op):
        return source(op.operands[0]) if op.opcode == "bitcast" else op

    reads = {id(op): [op.size, 0] for op in instructions if op.opcode == "parameter"}
    for op in (op for op in instructions if op.opcode != "bitcast"):
        for number, operand in enumerate(map(source, op.operands)):
            if id(operand) in reads and (number or op.opcode not in UPDATES):
                reads[id(operand)][1] += op.size if not number and op.opcode in SLICES else math.inf
    root = instructions[-1]
    results = map(source, root.operands if root.opcode == "tuple" else [root])
    written = (op.operands[UPDATES[op.opcode]] if op.opcode in UPDATES else op for op in results)
    return sum(map(min, reads.values())) + sum(op.size for op in written)


def timeline(compiled, machine):
    return _Player(compiled.as_text(), machine).play()
