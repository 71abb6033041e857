"""The life of a training job: two processes train and save in the background, are killed, and
resume on another number of devices. Their losses are those of a run that was never broken.

`train` is the job, as any launcher would start it. The rest stands in for a cluster, on CPUs.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import reshard as rs
from reshard.orbax import Restore, Save

PROCESSES, ROWS_EACH, FEATURES = 2, 12, 16
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))


class Loader:
    """Stands for a data loader. Each process has a stream of its own, and a place in it."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def batch(self, layout):
        """Return the global batch, of which this process makes only its own devices' rows."""
        rows = self.random.standard_normal((ROWS_EACH, FEATURES), np.float32)
        own = [jax.devices().index(device) for device in jax.local_devices()]
        blocks = dict(zip(own, np.split(rows, len(own)), strict=True))
        return rs.DistTensor.from_local(blocks, layout, (PROCESSES * ROWS_EACH, FEATURES))


def initial_state(width):
    random = np.random.default_rng(0)
    params = {
        "gate_up": random.standard_normal((FEATURES, 2 * width), np.float32) / FEATURES**0.5,
        "down": random.standard_normal((width, FEATURES), np.float32) / width**0.5,
    }
    return {"params": params, "optimizer": optimizer.init(params)}


def train_step(state, x):
    def loss_of(params):
        gate, up = jnp.split(x @ params["gate_up"], 2, axis=1)
        return jnp.square((jax.nn.silu(gate) * up) @ params["down"] - jnp.sin(x)).mean()

    loss, grads = jax.value_and_grad(loss_of)(state["params"])
    updates, moments = optimizer.update(grads, state["optimizer"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}, loss


def train(folder, width, steps, save_every, killed_at=None):
    """Go on from the latest checkpoint in `folder`, or start if there is none."""
    mesh = rs.ProcessMesh(range(jax.device_count()), ["fsdp"])
    # The first weight is fused, and the width need not divide by the number of devices.
    rules = rs.Rules(mesh, {"*.gate_up": "S1(split=2)", "*": "S0"})
    step = rs.spmd(train_step, (rs.like(0), "R"), donate_argnums=0)
    loader = Loader(seed=jax.process_index())

    def checkpoint(state):
        return state | {"loader": loader.random.bit_generator.state}

    options = ocp.CheckpointManagerOptions(save_interval_steps=save_every, max_to_keep=2)
    with ocp.CheckpointManager(folder, options=options) as manager:
        if (done := manager.latest_step()) is None:
            state, done = rs.reshard(initial_state(width), rules), 0
        else:
            like = checkpoint(jax.eval_shape(lambda: initial_state(width)))
            state = manager.restore(done, args=Restore(like, rules, per_host="loader"))
            loader.random.bit_generator.state = state.pop("loader")
        for number in range(done + 1, steps + 1):
            state, loss = step(state, loader.batch(rs.TensorDistAttr(mesh, "S0")))
            print(json.dumps([number, float(loss)]), flush=True)
            manager.save(number, args=Save(checkpoint(state), per_host="loader"))
            if number == killed_at:  # This save is still being written.
                os.kill(os.getpid(), signal.SIGKILL)


def work(address, process, devices_each, job):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices_each)
    jax.distributed.initialize(
        address,
        PROCESSES,
        process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    train(**job)


def launch(devices_each, **job):
    """Run the job in its processes, and return the loss of each step that they took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The processes are on this machine, and must not look for each other through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "--work", json.dumps([address, n, devices_each, job])],
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )
        for n in range(PROCESSES)
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    if "killed_at" not in job and any(worker.returncode for worker in workers):
        sys.exit("A process of the job has failed.")
    losses = dict(json.loads(line) for line in outputs[0].splitlines() if line.endswith("]"))
    print(f"  steps {min(losses)} to {max(losses)}, with a last loss of {losses[max(losses)]:.5f}")
    return losses


def main(width, steps, save_every):
    job = {"width": width, "steps": steps, "save_every": save_every}
    with tempfile.TemporaryDirectory() as name:
        unbroken_folder, folder = (str(Path(name, run)) for run in ("unbroken", "broken"))
        print("An unbroken run on 4 devices:")
        unbroken = launch(2, folder=unbroken_folder, **job)
        print("The same job, killed while it saves:")
        before = launch(2, folder=folder, killed_at=2 * save_every, **job)
        print("Resumed on 6 devices:")
        after = launch(3, folder=folder, **job)
    assert max(before) == 2 * save_every and min(after) > save_every
    for number, loss in unbroken.items():
        np.testing.assert_allclose((before | after)[number], loss, rtol=1e-4)
    print("The losses are those of the unbroken run.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small model and a few steps")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        work(*arguments.work)
    else:
        main(*((10, 7, 2) if arguments.tiny else (1001, 60, 20)))
