"""What the GPT-2 examples share: the weights, their layouts, and a check of every block."""

import numpy as np

import reshard as rs

MESH = rs.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]], dim_names=["dp", "tp"])

# For each pattern, what the data-parallel axis and the tensor-parallel one do in training.
# Weights are (inputs, outputs), and c_attn fuses Q, K and V, whose heads are 64 wide.
PLACEMENTS = {
    "*.c_attn.weight": ("S0", "S1(split=3,unit=64)"),
    "*.c_attn.bias": ("R", "S0(split=3,unit=64)"),
    "*.attn.c_proj.weight": ("S1", "S0(unit=64)"),
    "*.c_fc.weight": ("S0", "S1"),
    "*.c_fc.bias": ("R", "S0"),
    "*.mlp.c_proj.weight": ("S1", "S0"),
    "wte.weight": ("S1", "S0"),
    "*.attn.bias": ("S2", "R"),
    "*": ("S0", "R"),
}
FSDP_AND_TP = rs.Rules(MESH, PLACEMENTS)


def tensor_parallel(mesh):
    """Return rules that cut along the mesh's last axis, and replicate along the others."""
    rest = ["R"] * (mesh.ndim - 1)
    return rs.Rules(mesh, {pattern: [*rest, tp] for pattern, (_, tp) in PLACEMENTS.items()})


def released_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))


def weights(tiny):
    """Return all tensors of the checkpoint, with its attention masks, or a small stand-in."""
    if not tiny:
        return released_weights()
    from train_gpt2 import made_up

    params, _ = made_up(width=192, layers=1)
    return params | {"h.0.attn.bias": np.tri(16, dtype=np.float32)[None, None]}


def verify(tensors, originals):
    """Raise unless every device holds exactly the bits that its layout says."""
    for name, tensor in tensors.items():
        spec = rs.TensorSpec(tensor.shape, tensor.dtype, tensor.dist_attr)
        for process in tensor.process_mesh.process_ids:
            block = originals[name]
            for dim, runs in enumerate(spec.ranges(process)):
                block = block.take([index for run in runs for index in run], dim)
            if np.asarray(tensor.local(process)).tobytes() != block.tobytes():
                raise AssertionError(f"Process {process} holds the wrong block of {name}.")
    print(f"All {len(tensors)} tensors match bit for bit, on every device.")
