"""A pipeline on two real hosts: against its ideal, other layouts, `vmap` and PyTorch."""

import collections
import functools
import importlib.util
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import reshard as rs
from benchmarks import network
from benchmarks.timing import interleaved, ms, table, timed
from reshard.pipelines.execution import Execution
from reshard.pipelines.tasks import StageTask
from tests.cluster import Host, run_workers

HOSTS, RATE, REPEATS, SOCKET_PORT = 2, 25_000_000, 5, 23456
LAYERS, WIDTH, HIDDEN, ROWS, MICROBATCHES, STEP_SIZE = 24, 384, 1536, 512, 8, 1e-4
MESH, OUT = rs.ProcessMesh(range(HOSTS), ["pp"]), (rs.like(0), None)
CHUNKS = {"1f1b": HOSTS, "interleaved": 2 * HOSTS, "zero-bubble": HOSTS}
CHOSEN, VERIFIED_STEPS = "`auto_parallel`", 3
# Otherwise glibc hands freed gradients back now and then, and their page faults decide the times.
KEEP_MEMORY = "MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 34}"


def made_up(width=WIDTH, hidden=HIDDEN):
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    layers = [
        {"up": normal((width, hidden)) / width**0.5, "down": normal((hidden, width)) / hidden}
        for _ in range(LAYERS)
    ]
    return layers, normal((ROWS, width))


def through(layers, x, hint=lambda x: x):
    for w in layers:
        x = hint(x + jax.nn.relu(x @ w["up"]) @ w["down"])
    return x


def loss(layers, x, hint=lambda x: x):
    return jnp.square(through(layers, x, hint)).sum(-1).mean() / 2


def training(gradient):
    def step(layers, x):
        value, grads = gradient(layers, x)
        return jax.tree.map(lambda w, g: w - STEP_SIZE * g, layers, grads), value

    return step


def in_parts(count=None):
    return training(rs.microbatched(jax.value_and_grad(loss), count))


class Trainer:
    def __init__(self, step, layers, x):
        self.step, self.layers, self.x, self.losses = step, layers, x, []

    def __call__(self):
        self.layers, value = jax.block_until_ready(self.step(self.layers, self.x))
        self.losses.append(float(value))


class TimedExecution(Execution):
    """While `seconds` is a dict, waits for each task and notes its time there."""

    seconds, last_plan, last_thread_seconds = None, None, 0

    def run(self, arrays):
        start = time.thread_time()
        results = super().run(arrays)
        TimedExecution.last_plan = self._plan
        TimedExecution.last_thread_seconds = time.thread_time() - start
        return results

    def _compiled(self, task):
        program = super()._compiled(task)

        def call(*arrays):
            if self.seconds is None:
                return program.call(*arrays)
            jax.block_until_ready(arrays)
            took, results = timed(lambda: jax.block_until_ready(program.call(*arrays)))
            self.seconds[_name_of(task)].append(took)
            return results

        return program._replace(call=call)


def _name_of(task):
    return f"{task.stage} {task.key}"


def _with_task_times(trainer, steps):
    with mock.patch.object(TimedExecution, "seconds", collections.defaultdict(list)) as seconds:
        took, _ = timed(trainer)
    steps.append([took, {name: statistics.mean(runs) for name, runs in seconds.items()}])


def ideal_and_busy(plan, seconds):
    """Return a step's time if transfers and Python took none, and the mean work of a stage."""
    ready, free, busy = collections.defaultdict(float), collections.defaultdict(float), 0
    for work, _, _ in plan.order:
        sides = [*work.events()]
        (source, reading), (target, writing) = sides[0], sides[-1]
        end = max((ready[source, key] for key in reading.keys(reading.reads)), default=0)
        if isinstance(work.what, StageTask):
            busy += (took := seconds[_name_of(work.what)])
            end = free[source] = max(end, free[source]) + took
        ready.update(((target, key), end) for key in writing.keys(writing.writes))
    return max(free.values()), busy / len(free)


def pipelined(schedule, layers, x, options, count=MICROBATCHES):
    stages = (MESH[n * CHUNKS[schedule] // LAYERS % HOSTS] for n in range(LAYERS))
    layouts = [dict.fromkeys(layers[0], rs.TensorDistAttr(stage, "R")) for stage in stages]
    settings = {"schedule": schedule, "options": options, "donate_argnums": 0}
    step = rs.pipeline(in_parts(count), MESH, OUT, **settings)
    return Trainer(step, *rs.reshard((layers, x), (layouts, rs.TensorDistAttr(MESH[0], "R"))))


def chosen(layers, x, options, stages):
    settings = {"out_attrs": OUT, "options": options, "donate_argnums": 0, "stages": stages}
    step = rs.auto_parallel(in_parts(), (layers, x), HOSTS, **settings)
    return Trainer(step, *rs.reshard((layers, x), step.in_attrs))


def _sharding(*axes):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ["hosts"]), jax.P(*axes))


def _under_jit(loss, layers, x, weights, rows=()):
    def placed(whole, axes):
        return jax.make_array_from_callback(
            whole.shape, _sharding(*axes), lambda i: whole[i].copy()
        )

    layers = [{name: placed(w[name], weights[name]) for name in w} for w in layers]
    ends = jax.tree.map(lambda w: w.sharding, layers), _sharding()
    step = jax.jit(training(jax.value_and_grad(loss)), out_shardings=ends, donate_argnums=0)
    return Trainer(step, layers, placed(x, rows))


def by_hand(layers, x, weights, rows):
    """The whole batch goes through at once, which is quickest without a pipeline."""
    hint = functools.partial(jax.lax.with_sharding_constraint, shardings=_sharding(*rows))
    return _under_jit(functools.partial(loss, hint=hint), layers, x, weights, rows)


def vmapped(layers, x):
    """All stages run as one `vmap`, and a shift along its axis passes the activations on."""
    pinned = functools.partial(jax.lax.with_sharding_constraint, shardings=_sharding("hosts"))
    own = LAYERS // HOSTS

    def piped_loss(stacked, x):
        is_first, is_last = (np.arange(HOSTS)[:, None, None] == n for n in (0, HOSTS - 1))

        def tick(made, entering):
            shifted = jnp.pad(made, ((1, 0), (0, 0), (0, 0)))[:-1]
            made = pinned(
                jax.vmap(through)(stacked, pinned(jnp.where(is_first, entering, shifted)))
            )
            return made, jnp.where(is_last, jnp.square(made), 0).sum((1, 2))

        parts = jnp.pad(x.reshape(MICROBATCHES, -1, WIDTH), ((0, HOSTS - 1), (0, 0), (0, 0)))
        sums = jax.lax.scan(tick, pinned(jnp.zeros((HOSTS, *parts.shape[1:]))), parts)[1]
        return sums[HOSTS - 1 :].sum() / len(x) / 2

    stacked = [jax.tree.map(lambda *ws: np.stack(ws), *layers[n::own]) for n in range(own)]
    return _under_jit(piped_loss, stacked, x, dict.fromkeys(layers[0], ("hosts",)))


class TorchTrainer:
    """The same step under `torch.distributed.pipelining`. `chunks` are those of this host."""

    def __init__(self, schedule, chunks, layers, x):
        import torch
        from torch.distributed import pipelining

        class Chunk(torch.nn.Module):
            def __init__(self, layers):
                super().__init__()
                self.ups, self.downs = (
                    torch.nn.ParameterList(torch.tensor(w[name]) for w in layers)
                    for name in ("up", "down")
                )

            def forward(self, x):
                for up, down in zip(self.ups, self.downs, strict=True):
                    x = torch.addmm(x, torch.relu(x @ up), down)
                return x

        count, self.stages, self.losses, self.busy = HOSTS * len(chunks), [], [], []
        for number in chunks:
            module = Chunk(layers[number * LAYERS // count : (number + 1) * LAYERS // count])
            self.stages.append(stage := pipelining.PipelineStage(module, number, count, "cpu"))
            for part in "forward", "backward", "backward_weight":
                setattr(stage, name := f"{part}_one_chunk", self._counted(getattr(stage, name)))
        self.schedule = getattr(pipelining, f"Schedule{schedule}")(
            self.stages if chunks[1:] else self.stages[0],
            MICROBATCHES,
            loss_fn=self._counted(lambda y, _: y.square().sum() / ROWS / 2),
            scale_grads=False,
        )
        weights = [w for stage in self.stages for w in stage.submod.parameters()]
        self.optimizer, self.x = torch.optim.SGD(weights, STEP_SIZE), torch.tensor(x)

    def _counted(self, function):
        def counted(*args, **kwargs):
            took, result = timed(lambda: function(*args, **kwargs))
            self.busy[-1] += took
            return result

        return counted

    def __call__(self):
        self.busy.append(0)
        inputs, parts = [self.x] * self.stages[0].is_first, []
        ends = {"target": self.x, "losses": parts} if self.stages[-1].is_last else {}
        self.schedule.step(*inputs, **ends, return_outputs=False)
        self._counted(self.optimizer.step)()
        self._counted(self.optimizer.zero_grad)()
        self.losses += [sum(part.item() for part in parts)] if parts else []


def torch_trainers(folder, layers, x):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = network.DEVICE
    torch.set_num_threads(1)
    rank = jax.process_index()
    torch.distributed.init_process_group("gloo", f"file://{folder}/s", rank=rank, world_size=HOSTS)
    chunks = {
        "1F1B": [rank],
        "Interleaved1F1B": [rank, rank + HOSTS],
        "InterleavedZeroBubble": [rank, rank + HOSTS],
        "ZBVZeroBubble": [rank, 2 * HOSTS - 1 - rank],
    }
    return {f"PyTorch, `{k}`": TorchTrainer(k, own, layers, x) for k, own in chunks.items()}


def measured_options():
    """Return options with the links' rate, and the first host's arithmetic and memory."""

    def least_seconds(f, shape):
        f, x = jax.jit(f, donate_argnums=0), jnp.zeros(shape)
        times = []
        for _ in range(5):
            took, x = timed(lambda x=x: f(x).block_until_ready())
            times.append(took)
        return min(times)

    rates = [
        2 * 1024**3 / least_seconds(lambda x: x @ x, (1024, 1024)),
        2 * 4 * 4096**2 / least_seconds(lambda x: x + 1, (4096, 4096)),
    ]
    flops, memory = map(float, multihost_utils.broadcast_one_to_all(np.float32(rates)))
    links = rs.Topology(host_bandwidth=RATE)
    return rs.Options(machine=rs.Machine(topology=links, flops=flops, memory_bandwidth=memory))


def python_seconds_per_task(options):
    """Time the caller and the thread that issues the tasks, which have next to no arithmetic."""
    trainer, times = pipelined("1f1b", *made_up(8, 8), options, count=64), []
    for _ in range(1 + REPEATS):
        start = time.thread_time()
        trainer()
        times.append(time.thread_time() - start + TimedExecution.last_thread_seconds)
    runs = TimedExecution.last_plan.runs[jax.process_index()]
    return statistics.median(times[1:]) / sum(1 for run in runs if run.task)


def _of_all_hosts(folder, own):
    Path(folder, f"{jax.process_index()}.json").write_text(json.dumps(own))
    multihost_utils.sync_global_devices("written")
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(HOSTS)]


@mock.patch("reshard.pipelines.program.Execution", TimedExecution)
def _contest(folder, repeats):
    (layers, x), options = made_up(), measured_options()
    alone = Trainer(jax.jit(training(jax.value_and_grad(loss))), layers, x)
    for _ in range(count := min(VERIFIED_STEPS, 1 + repeats)):
        alone()
    assert alone.losses[-1] < 0.98 * alone.losses[0], alone.losses
    ours = {f"`{name}`": pipelined(name, layers, x, options) for name in CHUNKS}
    ours[CHOSEN] = chosen(layers, x, options, None)
    whole, cut = dict.fromkeys(layers[0], ()), {"up": (None, "hosts"), "down": ("hosts",)}
    others = {
        "`auto_parallel(stages=1)`": chosen(layers, x, options, 1),
        "Data parallel, `jax.jit`": by_hand(layers, x, whole, ["hosts"]),
        "Tensor parallel, `jax.jit`": by_hand(layers, x, cut, []),
        "`vmap` pipeline, `jax.jit`": vmapped(layers, x),
    }
    torch = torch_trainers(folder, layers, x) if importlib.util.find_spec("torch") else {}
    trainers, plans = ours | others | torch, {}
    for name, trainer in trainers.items():
        TimedExecution.last_plan = None
        trainer()
        plans |= {name: TimedExecution.last_plan} if TimedExecution.last_plan else {}
    tasks = {name: [] for name in plans}
    waiting = {
        f"{name}, task by task": functools.partial(_with_task_times, ours[name], steps)
        for name, steps in tasks.items()
    }
    barrier = functools.partial(multihost_utils.sync_global_devices, "step")
    seconds = interleaved(trainers | waiting, repeats, barrier)

    for name, trainer in trainers.items():
        if trainer.losses:  # In PyTorch, only the last stage has them.
            np.testing.assert_allclose(trainer.losses[:count], alone.losses, 1e-4, err_msg=name)

    busy = {name: statistics.median(trainer.busy[1:]) for name, trainer in torch.items()}
    own = {"seconds": seconds, "tasks": tasks, "busy": busy}
    hosts = _of_all_hosts(folder, own | {"python": python_seconds_per_task(options)})
    return _report(hosts, [*trainers], plans, options.machine)


def _idle_and_over_ideal(plan, step):
    """`step` has each host's time for one step, and those of its tasks in that step."""
    took = max(seconds for seconds, _ in step)
    ideal, busy = ideal_and_busy(plan, collections.ChainMap(*(tasks for _, tasks in step)))
    return 1 - busy / took, took / ideal


def _report(hosts, names, plans, machine):
    seconds = {name: max(host["seconds"][name] for host in hosts) for name in names}
    idle = {
        name: 1 - statistics.mean(host["busy"][name] for host in hosts) / seconds[name]
        for name in hosts[0]["busy"]
    }
    over_ideal = {}
    for name, plan in plans.items():
        steps = zip(*(host["tasks"][name] for host in hosts), strict=True)
        figures = [_idle_and_over_ideal(plan, step) for step in steps]
        idle[name], over_ideal[name] = np.median(figures, axis=0)
    best = min(seconds[name] for name in plans)
    rows = [
        [name, ms(took), f"{took / best:.2f}"]
        + [f"{idle[name]:.0%}" if name in idle else ""]
        + [f"**{over_ideal[name]:.2f}**" if name in over_ideal else ""]
        for name, took in seconds.items()
    ]
    plan, is_direct = plans.get(CHOSEN), next(iter(plans.values())).transfers[0].is_direct
    choice = (
        f"{len(plan.stages)} stages, {plan.division.microbatches} microbatches and "
        f"`{plan.schedule}`, with a modelled step of {ms(plan.seconds)}"
        if plan
        else "no pipeline"
    )
    return "\n\n".join(
        [
            f"An SGD step of {LAYERS} residual MLPs of {WIDTH} by {HIDDEN:,}, on {HOSTS} real "
            "hosts: network namespaces with a core each, and links of 200 Mbit/s each way. The "
            f"weights have {8 * LAYERS * WIDTH * HIDDEN / 1e6:.0f} MB. The batch has {ROWS} rows, "
            f"or {4 * ROWS * WIDTH / 1e6:.1f} MB, and pipelines cut it into {MICROBATCHES} "
            "microbatches unless `auto_parallel` chooses. The first losses of each contender are "
            "those of one device. For all, `malloc` is set to keep freed memory. "
            + (
                "Our transfers are `device_put`s, during which the stages go on computing."
                if is_direct
                else "Under this JAX, both of our stages stop for each transfer."
            ),
            "The idle share is the part of a step in which a stage runs no task, on average over "
            "the stages. A schedule's ideal is its order of tasks at their measured times, with "
            "transfers and Python free of cost. For our rows, both figures come from further "
            "steps, in which Python waits for each task to time it.",
            table(["Step", "Time", "Over our best", "Idle share", "Over the ideal"], rows),
            f"Given the links' rate and the measured {machine.flops / 1e9:.0f} GFLOP/s and "
            f"{machine.memory_bandwidth / 1e9:.0f} GB/s of a core, `auto_parallel` chooses "
            f"{choice}.",
            f"In a warm step, a host's Python threads work for "
            f"{max(host['python'] for host in hosts) * 1e6:.0f} µs for each task, with its "
            "transfers. That is measured at a width of 8, with 64 microbatches.",
        ]
    )


def work(folder, repeats):
    if jax.__version_info__ >= (0, 12):
        own = os.environ["ADDRESS"]
        jax.config.update("jax_cross_host_transfer_socket_address", f"{own}:{SOCKET_PORT}")
        jax.config.update("jax_cross_host_transport_addresses", f"{own}:0")
    text = _contest(folder, repeats)
    if jax.process_index() == 0:
        Path(folder, "text").write_text(text)


def measure(repeats=REPEATS):
    cores = sorted(os.sched_getaffinity(0))[:HOSTS]
    with tempfile.TemporaryDirectory() as folder, network.hosts(HOSTS, RATE) as hosts:
        pinned = [
            Host(
                address,
                (*enter, "taskset", "-c", str(core), "env", f"ADDRESS={address}", *KEEP_MEMORY),
            )
            for (address, enter), core in zip(hosts, cores, strict=True)
        ]
        run_workers(work, HOSTS, 1, [folder, repeats], seconds=900, hosts=pinned)
        return Path(folder, "text").read_text()


if __name__ == "__main__":
    print(measure())
