"""`reshard bench`: measure the machine at hand, and race some moves against XLA on it."""

from __future__ import annotations

import argparse
import json
from typing import Any

import attrs
import jax

from reshard.cli.measuring import measured_machine
from reshard.cli.moves import parse_size
from reshard.cli.racing import Race, races
from reshard.devices.simulation import simulate_devices
from reshard.hardware.machine import Machine
from reshard.hardware.platforms import expected_platform
from reshard.utils.units import format_bytes, format_seconds, format_table


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure the links, and race moves against XLA")
    parser.set_defaults(command=_bench)
    add = parser.add_argument
    add("--distributed", action="store_true", help="join a cluster; run it in every process")
    add("--coordinator", metavar="HOST:PORT", help="with the next two, where JAX cannot find them")
    add("--processes", type=int, help="how many processes run this command")
    add("--process-id", type=int, help="which of them this one is, from 0")
    add("--simulate", type=int, metavar="N", help="use N CPU devices; the default on CPU is 8")
    add("--size", type=parse_size, help="of the raced tensor; by default it suits the links")
    add("--json", action="store_true", help="print JSON, for scripts")


def _bench(arguments: argparse.Namespace) -> None:
    cluster = arguments.coordinator, arguments.processes, arguments.process_id
    if arguments.distributed or any(given is not None for given in cluster):
        if arguments.simulate is not None:
            raise ValueError("--simulate is for one process. Leave it out on a cluster.")
        jax.distributed.initialize(*cluster)
    elif arguments.simulate is not None:
        simulate_devices(arguments.simulate)
    elif expected_platform() == "cpu" and not jax.distributed.is_initialized():
        simulate_devices(8)
    machine = measured_machine()
    found = races(machine, arguments.size)
    if jax.process_index() != 0:
        return
    if arguments.json:
        figures = attrs.asdict(machine) | {"backend": machine.backend.platform}
        print(
            json.dumps({"machine": figures, "moves": [race._asdict() for race in found]}, indent=2)
        )
    else:
        print(f"Measured on {jax.device_count()} x {jax.devices()[0].device_kind}:\n")
        print(_as_code(machine), _as_table(found), sep="\n\n")


def _as_code(machine: Machine) -> str:
    links = attrs.asdict(machine.topology, filter=lambda _, value: value is not None)
    return "\n".join(
        [
            "machine = rs.Machine(",
            "    topology=rs.Topology(",
            *(f"        {name}={value:.3g}," for name, value in links.items()),
            "    ),",
            f"    flops={machine.flops:.3g},",
            f"    memory_bandwidth={machine.memory_bandwidth:.3g},",
            f"    memory_bytes={machine.memory_bytes},",
            f"    backend={machine.backend},",
            f"    chip={machine.chip!r},",
            ")",
        ]
    )


def _as_table(found: list[Race]) -> str:
    if not found:
        return "With one device there are no links, so theirs are the platform's defaults."
    rows = [
        (race.move, *map(format_seconds, (race.seconds, race.modelled_seconds, race.xla_seconds)))
        + (f"{race.xla_seconds / race.seconds:.2f}x", f"{race.limit_seconds / race.seconds:.2f}")
        for race in found
    ]
    header = "move", "time", "modelled", "XLA", "speed-up", "share of the limit"
    size = format_bytes(found[0].tensor_bytes)
    title = f"{size} of float32 on {found[0].mesh}, every block verified:"
    return f"{title}\n\n{format_table([header, *rows])}"
