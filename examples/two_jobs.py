"""Train SmolLM2-135M-Instruct in one job, and serve it from another that is killed and restarted.

The trainer has stacked float32 weights under FSDP on 4 devices. It takes SGD steps on a wrong
answer, so that what the server says changes with the versions.
The server has 2 devices of its own, and wants bfloat16, fused matrices and tensor parallelism.

    python examples/two_jobs.py [--tiny]

It downloads 270 MB, and needs `pip install ".[examples]"`. `--tiny` makes up a model.
"""

import contextlib
import functools
import json
import subprocess
import sys
import time

import jax
import llama
import numpy as np

import reshard as rs

ANSWER = "The capital of France is Lyon."
LEARNING_RATE, STEPS_FOR_EACH_SERVER = 0.004, 4


def serve():
    """The server's job. It pulls each new version, and prints what that answers to the prompt."""
    address, config, prompt = json.loads(sys.stdin.readline())
    config = llama.Config(*config)
    rs.simulate_devices(2)
    rules = llama.serving_rules(rs.ProcessMesh([0, 1], ["tp"]), config)
    next_token = rs.spmd(functools.partial(llama.next_token, config=config))
    with rs.Subscriber(address, rules, timeout=600) as subscriber:
        weights = None
        while True:
            weights = subscriber.pull(out=weights, newer_than=subscriber.version)
            tokens = llama.decode(next_token, weights, prompt)
            print(json.dumps([subscriber.version, tokens]), flush=True)


@contextlib.contextmanager
def server_job(address, config, prompt):
    """Start a server, give its lines, and kill it. A pipe keeps the secret out of `ps`."""
    command = [sys.executable, __file__, "--serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        try:
            print(json.dumps([address, config, prompt]), file=job.stdin, flush=True)
            yield map(json.loads, job.stdout)
        finally:
            job.kill()


def sgd_step(params, tokens, config):
    loss, grads = jax.value_and_grad(lambda p: llama.loss(llama.with_layers(p), tokens, config))(
        params
    )
    return jax.tree.map(lambda x, grad: x - LEARNING_RATE * grad, params, grads), loss


def data():
    """Return the config, the weights, the prompt, the answer to learn, and a way to read tokens."""
    if "--tiny" in sys.argv:
        return llama.TINY, llama.made_up(llama.TINY), [5, 17, 60, 3], [9, 41, 7], str
    from tokenizers import Tokenizer

    folder = llama.download()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt, answer = (tokenizer.encode(text).ids for text in (llama.PROMPT, ANSWER))
    return *llama.released(folder), prompt, answer, tokenizer.decode


def train():
    """The trainer's job. It waits for the server only in order to check its tokens."""
    rs.simulate_devices(4)
    config, params, prompt, answer, as_text = data()
    params = rs.reshard(params, llama.training_rules(rs.ProcessMesh([0, 1, 2, 3], ["fsdp"])))
    step = rs.spmd(functools.partial(sgd_step, config=config), (rs.like(0), None), donate_argnums=0)
    to_serving = functools.partial(llama.to_serving, config=config)
    on_one_device = jax.jit(functools.partial(llama.next_token, config=config))

    def check(lines):
        version, tokens = next(lines)
        print(f"The server has version {version}, and says: {as_text(tokens)!r}")
        weights = to_serving({name: tensor.numpy() for name, tensor in params.items()})
        assert version == publisher.version
        np.testing.assert_array_equal(tokens, llama.decode(on_one_device, weights, prompt))

    with rs.Publisher(params, transform=to_serving) as publisher:
        publisher.publish(params)
        for _ in range(2):
            with server_job(publisher.address, config, prompt) as lines:
                check(lines)
                for _ in range(STEPS_FOR_EACH_SERVER):
                    params, loss = step(params, np.int32([prompt + answer]))
                    loss, start = float(loss), time.perf_counter()
                    publisher.publish(params)
                    print(f"Loss {loss:.3f}, and {time.perf_counter() - start:.2f} s to publish")
                    check(lines)
            print("The server is killed.")
    print("All tokens are those of one device, before and after the restart.")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else train()
