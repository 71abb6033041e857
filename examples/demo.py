"""The three jobs on 8 simulated devices: move tensors, push weights, parallelise a training step.

Each result is checked against the same work on one device.
"""

import jax
import jax.numpy as jnp
import numpy as np

import reshard as rs

rs.simulate_devices(8)
mesh = rs.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])
random = np.random.default_rng(0)


def heading(text):
    print(f"\n{text}\n{'=' * len(text)}")


def move():
    heading("1. Move a tensor or a tree")
    print("Rows cut over tp (R,S0) become columns cut over three of the devices (S1).\n")
    value = np.arange(30, dtype=np.float32).reshape(5, 6)
    rows, whole = rs.TensorDistAttr(mesh, "R,S0"), rs.TensorDistAttr(mesh, "R,R")
    columns = rs.TensorDistAttr(rs.ProcessMesh([5, 6, 7], ["tp"]), "S1")
    moved = rs.DistTensor(value, rows).reshard(columns)
    print(moved)

    print("\nA tree moves with one plan, in which small tensors share a collective:\n")
    tree = rs.reshard({f"layer{n}": value.copy() for n in range(20)}, rows)
    print(rs.plan_tree(tree, whole))
    for result in (moved, *rs.reshard(tree, whole).values()):
        np.testing.assert_array_equal(result.numpy(), value)
    print("\nEvery moved tensor has kept its value.")


def push():
    heading("2. Push weights to a server")
    print("Devices 0-3 train stacked float32 layers. Devices 4-7 serve each layer in bfloat16.\n")
    trainer, server = rs.ProcessMesh(range(4), ["fsdp"]), rs.ProcessMesh(range(4, 8), ["tp"])
    weights = {"up": random.standard_normal((2, 1024, 2048), np.float32)}
    params = rs.reshard(weights, rs.TensorDistAttr(trainer, "S1"))

    def for_serving(params):
        return {f"layers.{n}.up": w for n, w in enumerate(params["up"].astype(jnp.bfloat16))}

    transfer = rs.Transfer(params, rs.TensorDistAttr(server, "S1"), transform=for_serving)
    print(transfer.plan)
    served = transfer(params)
    for name, expected in for_serving(weights).items():
        np.testing.assert_array_equal(served[name].numpy(), expected)
    print("\nThe server has the trainer's weights.")


def train_step(params, x):
    def loss(params):
        return jnp.square(jax.nn.gelu(x @ params["up"]) @ params["down"] - x).mean()

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - g, params, grads), value


def train():
    heading("3. Parallelise a training step")
    print("The batch is cut along dp and the weights along tp. rs.spmd works out the rest.\n")
    up, down = random.standard_normal((2, 32, 128), np.float32) / 8
    weights, x = {"up": up, "down": down.T}, random.standard_normal((64, 32), np.float32)
    params = rs.reshard(weights, rs.Rules(mesh, {"up": "R,S1", "down": "R,S0"}))
    batch = rs.reshard(x, rs.TensorDistAttr(mesh, "S0,R"))

    step, on_one_device = rs.spmd(train_step, (rs.like(0), "R")), jax.jit(train_step)
    print(step.explain(params, batch), end="\n\n")
    for number in range(1, 4):
        params, loss = step(params, batch)
        weights, expected = on_one_device(weights, x)
        print(f"step {number}: loss {float(loss):.4f}, on one device {expected:.4f}")
    for name, expected in weights.items():
        np.testing.assert_allclose(params[name].numpy(), expected, atol=1e-5)
    print("\nThe trained weights are those of one device.")


move()
push()
train()
