"""`reshard plan` and `reshard run`."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

import attrs

from reshard.cli.trial import run_and_verify
from reshard.drawing.page import to_page
from reshard.hardware.machine import PRESETS, Machine, Topology
from reshard.hardware.options import Options
from reshard.layout.dist_attr import TensorDistAttr
from reshard.layout.paths import local_path
from reshard.layout.text import parse_mesh, parse_shape
from reshard.planner.plan import TensorPlan, plan
from reshard.utils.units import counted, format_seconds
from reshard.views.plans import plan_picture

_UNITS = {
    prefix + suffix: base**power
    for power, prefix in enumerate(["", "k", "m", "g", "t"])
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def add_commands(commands: Any) -> None:
    planning = commands.add_parser("plan", help="show how a move would run; needs no devices")
    running = commands.add_parser("run", help="run a move, verify every block and time it")
    planning.set_defaults(command=_plan)
    running.set_defaults(command=_run)
    for parser in (planning, running):
        add = parser.add_argument
        add("source", help="placements before the move, such as S0,R")
        add("target", help="placements after the move, such as R,S1")
        add("--shape", required=True, help="such as 8192,8192; '' for a scalar")
        add("--mesh", required=True, help="such as dp=2,tp=4; add @8 to count ids from 8")
        add("--to-mesh", help="the target's mesh, if it is another")
        add("--dtype", default="float32", help="default: float32")
        add("--machine", help=f"plan for one of {', '.join(PRESETS)}; default: the platform's")
        add("--latency", type=float, help="seconds a round; 0 plans for the fewest bytes")
        add("--bandwidth", type=float, help="bytes a second inside a host")
        add("--devices-per-host", type=int, help="plan for several hosts")
        add("--max-scratch", type=parse_size, help="a memory limit, such as 32MiB")
        add("--json", action="store_true", help="print JSON, for scripts")
    planning.add_argument("--html", metavar="FILE", help="also draw it as a web page")


def parse_size(text: str) -> int:
    """Return the bytes in a size such as `4096`, `32MiB` or `1.5 GB`."""
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"cannot read the size {text!r}; write one like 32MiB")
    return round(float(match[1]) * _UNITS[match[2]])


def _planned(arguments: argparse.Namespace) -> TensorPlan:
    mesh = parse_mesh(arguments.mesh)
    source = TensorDistAttr(mesh, arguments.source)
    target_mesh = parse_mesh(arguments.to_mesh) if arguments.to_mesh else mesh
    target = TensorDistAttr(target_mesh, arguments.target)
    links = {name: vars(arguments)[name] for name in ("latency", "bandwidth", "devices_per_host")}
    given = {name: value for name, value in links.items() if value is not None}
    if arguments.machine is None:
        machine = Machine(topology=Topology(**given))
    else:
        machine = Machine.named(arguments.machine)
        machine = attrs.evolve(machine, topology=attrs.evolve(machine.topology, **given))
    options = Options(machine=machine, max_scratch_bytes=arguments.max_scratch)
    return plan(parse_shape(arguments.shape), arguments.dtype, source, target, options=options)


def _plan(arguments: argparse.Namespace) -> None:
    found = _planned(arguments)
    if arguments.html is not None:
        local_path(arguments.html).write_text(to_page(plan_picture(found)), encoding="utf-8")
    print(json.dumps(found.to_dict(), indent=2) if arguments.json else found)


def _run(arguments: argparse.Namespace) -> None:
    found = _planned(arguments)
    first, warm = run_and_verify(found.source, found.target, found.route.options)
    if arguments.json:
        measured = {"verified": True, "first_call_seconds": first, "measured_seconds": warm}
        print(json.dumps(found.to_dict() | measured, indent=2))
    else:
        print(found)
        print(
            f"verified all blocks on {counted(found.target.process_mesh.size, 'device')}; "
            f"took {format_seconds(warm)} ("
            f"{format_seconds(first)} for the first call, which compiles)"
        )
