"""The figures of simulated devices, from which the `cpu` machine is rounded."""

import reshard as rs
from benchmarks.timing import table
from reshard.cli.measuring import measured_machine


def measure():
    rs.simulate_devices(8)
    rows = [
        [
            name,
            f"{machine.topology.latency * 1e6:.0f} µs",
            *(
                f"{rate / 1e9:.1f} GB/s"
                for rate in (machine.topology.bandwidth, machine.memory_bandwidth)
            ),
            f"{machine.flops / 1e9:.0f} GFLOP/s",
        ]
        for name, machine in (("Measured", measured_machine()), ("`cpu`", rs.Machine.named("cpu")))
    ]
    return "\n\n".join(
        [
            "Plans are priced by a description of the machine. This is what `reshard bench` "
            "measures for each of 8 simulated devices when all work at once, beside the `cpu` "
            "preset. The rates vary by a factor of two from run to run, with the state of the "
            "memory allocator.",
            table(["Machine", "Latency", "Link", "Memory", "Arithmetic"], rows),
        ]
    )
