"""Move GPT-2 from 8 training devices to 4 of them and to 3, with 32 MiB of scratch a device."""

import argparse
import time

import gpt2
import jax

import reshard as rs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true", help="use a small made-up model")
originals = gpt2.weights(parser.parse_args().tiny)

rs.simulate_devices(8)
training = rs.reshard(originals, gpt2.FSDP_AND_TP)
options = rs.Options(max_scratch_bytes=32 << 20)

for devices, is_last in [([4, 5, 6, 7], False), ([0, 1, 2], True)]:
    rules = gpt2.tensor_parallel(rs.ProcessMesh(devices, ["tp"]))
    print(f"\nTo devices {devices}: {rs.plan_tree(training, rules, options=options)}")
    start = time.perf_counter()
    serving = jax.block_until_ready(rs.reshard(training, rules, options=options, donate=is_last))
    print(f"{time.perf_counter() - start:.2f} s, compiling included")
    gpt2.verify(serving, originals)
    fused = serving["h.0.attn.c_attn.weight"]
    print("Heads of Q, K and V on each:", [fused.local(d).shape[1] // (3 * 64) for d in devices])
