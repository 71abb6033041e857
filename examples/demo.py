"""A tour on 8 simulated devices: place a tensor, read the plan, move it, and move a tree."""

import numpy as np

import reshard as rs

rs.simulate_devices(8)
mesh = rs.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])

print("Five rows divide by nothing, and need not:\n")
value = np.arange(30, dtype=np.float32).reshape(5, 6)
tensor = rs.DistTensor(value, rs.TensorDistAttr(mesh, [rs.Shard(1), rs.Shard(0)]))
print(tensor)

print("\nThe same tensor on three other devices:\n")
moved = tensor.reshard(rs.TensorDistAttr(rs.ProcessMesh([5, 6, 7], ["tp"]), "S1"))
print(moved)
assert np.array_equal(moved.numpy(), value)

print("\nA plan needs no devices, so this one is for 512:\n")
large = rs.ProcessMesh(np.arange(512).reshape(64, 8), ["dp", "tp"])
print(rs.plan((8192, 8192), "float32", rs.TensorDistAttr(large, "S0,R"), "R,S1"))

print("\nTwenty gradients are averaged in one collective:\n")
pending, everywhere = rs.TensorDistAttr(mesh, "P(avg),R"), rs.TensorDistAttr(mesh, "R,R")
gradients = {f"layer{n}": rs.DistTensor(value, pending) for n in range(20)}
print(rs.plan_tree(gradients, everywhere))
assert all(np.array_equal(g.numpy(), value) for g in rs.reshard(gradients, everywhere).values())
