"""`rs.Publisher` and `rs.Subscriber`: their speed between two jobs, and their memory.

Each part runs by itself too, as in `python -m benchmarks.jobs memory`.
"""

import argparse
import ctypes
import functools
import socket
import statistics
import time
from pathlib import Path

import jax
import numpy as np

import reshard as rs
from benchmarks import network
from benchmarks.push import MID_SIZE, RATE, REPEATS, peak_rise, verify_blocks
from benchmarks.timing import resident_bytes, table, timed
from examples import llama
from reshard.utils.units import format_bytes
from tests.two_jobs import Notes, run_jobs

HOSTS, VERSIONS, LIMIT = 2, 200, 2 << 20


def send_checkpoint_bytes(notes, name, path):
    """Send this host's file to its peer, which stands for the storage."""
    with socket.create_connection(tuple(notes.all_of(name)[jax.process_index()])) as link:
        with path.open("rb") as file:
            link.sendfile(file)
        link.shutdown(socket.SHUT_WR)
        link.recv(1)


def receive_checkpoint_bytes(notes, name, address):
    with socket.create_server((address, 0)) as listener:
        notes.leave(name, listener.getsockname())
        with listener.accept()[0] as link:
            while link.recv(1 << 20):
                pass


def train(folder, model, addresses):
    notes, (config, originals) = Notes(folder, HOSTS), llama.released(model)
    params = rs.reshard(originals, llama.training_rules(rs.ProcessMesh(range(HOSTS), ["fsdp"])))
    to_serving, starts, blocked = functools.partial(llama.to_serving, config=config), [], []
    narrowed = rs.spmd(lambda tree: {k: x.astype("bfloat16") for k, x in tree.items()}, rs.like(0))
    host = addresses[jax.process_index()]
    with rs.Publisher(params, transform=to_serving, host=host) as publisher:
        notes.leave("address", publisher.address)
        for number in range(REPEATS + 1):
            notes.all_of(f"ready to pull {number}")
            starts.append(time.time())
            blocked.append(timed(lambda: publisher.publish(params))[0])
        jax.block_until_ready(narrowed(params))
        notes.all_of("ready to load")
    starts.append(time.time())
    rs.save(narrowed(params), checkpoint := Path(folder, "checkpoint"), per_rank=True)
    path = sorted(checkpoint.glob("*.safetensors"))[jax.process_index()]
    send_checkpoint_bytes(notes, "write", path)
    blocked.append(time.time() - starts[-1])
    send_checkpoint_bytes(notes, "read", path)
    notes.leave("trainer", {"starts": starts, "blocked": blocked})


def serve(folder, model, addresses):
    notes, (config, originals) = Notes(folder, HOSTS), llama.released(model)
    rules = llama.serving_rules(rs.ProcessMesh(range(HOSTS), ["tp"]), config)
    to_serving = functools.partial(llama.to_serving, config=config)
    wholes, ends, carried, weights = to_serving(originals), [], [], None
    options = rs.Options(topology=rs.Topology(host_bandwidth=RATE))
    with rs.Subscriber(notes.all_of("address")[0], rules, options=options) as subscriber:
        for number in range(REPEATS + 1):
            before = network.carried()[0]
            notes.leave(f"ready to pull {number}")
            weights = subscriber.pull(out=weights, newer_than=subscriber.version)
            ends.append(time.time())
            carried.append(network.carried()[0] - before)
    verify_blocks(weights, wholes, rules)
    notes.leave("ready to load")
    receive_checkpoint_bytes(notes, "write", address := addresses[HOSTS + jax.process_index()])
    before = network.carried()[0]
    receive_checkpoint_bytes(notes, "read", address)
    weights = jax.block_until_ready(
        rs.load(Path(folder, "checkpoint"), rules, transform=to_serving)
    )
    ends.append(time.time())
    carried.append(network.carried()[0] - before)
    verify_blocks(weights, wholes, rules)
    least = sum(2 * x.size for x in originals.values()) / HOSTS
    notes.leave("server", {"ends": ends, "carried": carried, "least": least})


def between_jobs():
    if not network.is_possible():
        raise SystemExit("This benchmark makes network namespaces: run it as root, with iproute2.")
    with network.hosts(2 * HOSTS, RATE) as hosts:
        arguments = [str(llama.download()), [host.address for host in hosts]]
        trainers, servers = run_jobs(train, serve, HOSTS, hosts=hosts, arguments=arguments)
    starts = np.min([host["starts"] for host in trainers], axis=0)
    seconds = np.max([host["ends"] for host in servers], axis=0) - starts
    blocked = np.max([host["blocked"] for host in trainers], axis=0)
    carried, least = np.max([host["carried"] for host in servers], axis=0), servers[0]["least"]
    rows = []
    for name, runs in [
        ("`publish`, and `pull` with `out=`", slice(1, -1)),
        ("The same, the first time, with compiling", slice(1)),
        ("`rs.save` in bfloat16, and `rs.load`", slice(-1, None)),
    ]:
        total, waiting, size = (statistics.median(x[runs]) for x in (seconds, blocked, carried))
        figures = f"{total:.2f} s", f"**{least / RATE / total:.2f}**", f"{waiting:.2f} s"
        rows.append([name, *figures, f"{size / least:.2f}"])
    header = ["Way", "Time", "Share of the limit", "The trainer waits", "Bytes over the least"]
    return "\n\n".join(
        [
            f"The weights of SmolLM2-135M-Instruct go from a trainer of {HOSTS} hosts to a server "
            f"of {HOSTS}, which is another job, and take the server's form on the way, as in "
            "`examples/two_jobs.py`. The hosts are network namespaces whose links carry "
            f"{RATE * 8 / 1e6:.0f} Mbit/s each way. Each of the server's hosts must receive "
            f"{format_bytes(int(least))}, so no push can take less than {least / RATE:.2f} s. "
            "That is the limit. The time runs from the trainer's call until the server has its "
            f"weights. The first row is a median of {REPEATS}, and the others are timed once. "
            "Bytes are what the busiest of the server's links receives, with all headers.",
            "The checkpoint has a file for each host, and is saved and loaded in a local folder. "
            "In between, each of the trainer's hosts sends its file over its link, and then each "
            "of the server's receives as much. That stands for shared storage which is no "
            "slower than the links, and from which a host reads no byte too many. The blocks of "
            "both ways are verified.",
            table(header, rows),
        ]
    )


def cache_no_buffers():
    """With M_MMAP_THRESHOLD fixed, glibc returns each freed buffer at once."""
    ctypes.CDLL(None).mallopt(-3, 32 << 10)


def publish_many(folder):
    cache_no_buffers()
    notes, originals, residents = Notes(folder), llama.made_up(MID_SIZE), []
    params = rs.reshard(originals, llama.training_rules(rs.ProcessMesh(range(4), ["fsdp"])))
    to_serving = functools.partial(llama.to_serving, config=MID_SIZE)
    with rs.Publisher(params, transform=to_serving) as publisher:
        notes.leave("address", publisher.address)
        for version in range(VERSIONS):
            publisher.publish(params)
            notes.all_of(f"pulled {version}")
            residents.append(resident_bytes())
        notes.all_of("server")
    notes.leave("trainer", {"residents": residents, "size": sum(x.nbytes for x in params.values())})


def pull_many(folder):
    cache_no_buffers()
    notes, weights, residents = Notes(folder), None, []
    rules = llama.serving_rules(rs.ProcessMesh(range(4), ["tp"]), MID_SIZE)
    with rs.Subscriber(address := notes.all_of("address")[0], rules) as subscriber:
        for version in range(VERSIONS):
            weights = subscriber.pull(out=weights, newer_than=subscriber.version)
            notes.leave(f"pulled {version}")
            residents.append(resident_bytes())
    rises = []
    for limit in (None, LIMIT):
        with rs.Subscriber(address, rules, options=rs.Options(max_scratch_bytes=limit)) as other:
            again = functools.partial(other.pull, out=other.pull(out=weights))
            rises.append(max(peak_rise(again) for _ in range(3)))
        verify_blocks(weights, llama.to_serving(llama.made_up(MID_SIZE), MID_SIZE), rules)
    notes.leave("server", {"residents": residents, "rises": rises})


def memory():
    (trainer,), (server,) = run_jobs(publish_many, pull_many, 1, devices_each=4)
    counts = [VERSIONS // 20, *range(VERSIONS // 4, VERSIONS + 1, VERSIONS // 4)]
    rows = [
        [name, *(f"{job['residents'][count - 1] / 2**20:,.1f} MiB" for count in counts)]
        for name, job in (("Trainer", trainer), ("Server", server))
    ]
    free, limited = map(format_bytes, server["rises"])
    return "\n\n".join(
        [
            f"A model of {format_bytes(trainer['size'])} in float32 is published again and again "
            "from 4 simulated devices, and each version is pulled with `out=` onto 4 of another "
            "job. The table has the resident memory of each process, with the allocator's "
            "caching turned off.",
            table(["Versions", *counts], rows),
            f"During a pull, the server's process rises by {free}, for its 4 devices and its host "
            f"buffers together. With a `max_scratch_bytes` of {format_bytes(LIMIT)} for each "
            f"device, it rises by {limited}.",
        ]
    )


PARTS = {part.__name__: part for part in (between_jobs, memory)}


def measure():
    return "\n\n".join([between_jobs(), memory()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=PARTS)
    print(PARTS[parser.parse_args().part]())
