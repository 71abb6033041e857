"""Hosts for a benchmark: Linux network namespaces on one bridge, with links of a known rate.

It needs root, and `ip` and `tc` from iproute2. Nothing outside the namespaces is changed.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.cluster import Host

DEVICE = "uplink"


def is_possible():
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "tc")))


@contextlib.contextmanager
def hosts(count, bytes_per_second):
    """Yield hosts whose links each carry this much in either direction."""
    bridge = f"reshard-{os.getpid()}"
    spaces = [f"{bridge}-{number}" for number in range(count)]
    limit = ["root", "tbf", "rate", f"{bytes_per_second}bps", "burst", "32kb", "limit", "32mb"]
    with contextlib.ExitStack() as cleanup:
        for space in (bridge, *spaces):
            _run("ip", "netns", "add", space)
            cleanup.callback(_run, "ip", "netns", "delete", space)
        _run("ip", "-n", bridge, "link", "add", "hub", "up", "type", "bridge")
        found = []
        for number, space in enumerate(spaces, start=1):
            port, address, jumbo = f"port{number}", f"192.168.100.{number}", ["mtu", "9000"]
            far_end = ["peer", DEVICE, *jumbo, "netns", space]
            _run("ip", "-n", bridge, "link", "add", port, *jumbo, "type", "veth", *far_end)
            _run("ip", "-n", bridge, "link", "set", port, "up", "master", "hub")
            _run("ip", "-n", space, "address", "add", f"{address}/24", "dev", DEVICE)
            for device in (DEVICE, "lo"):
                _run("ip", "-n", space, "link", "set", device, "up")
            for where, device in ((bridge, port), (space, DEVICE)):
                _run("tc", "-n", where, "qdisc", "add", "dev", device, *limit)
            found.append(Host(address, ("ip", "netns", "exec", space)))
        yield found


def carried():
    """Return the bytes that this host's link has received, and those that it has sent."""
    counters = Path("/sys/class/net", DEVICE, "statistics")
    return [int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes")]


def _run(*command):
    subprocess.run(command, check=True)
