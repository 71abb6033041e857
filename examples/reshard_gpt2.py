"""Reshard GPT-2 from FSDP x TP to TP alone on a 2x4 mesh. `--tiny` skips the download."""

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
rules = gpt2.tensor_parallel(gpt2.MESH)
print(rs.plan_tree(training, rules))

for call in ("first call, which compiles", "second call"):
    start = time.perf_counter()
    serving = jax.block_until_ready(rs.reshard(training, rules))
    print(f"{time.perf_counter() - start:.2f} s for the {call}")
gpt2.verify(serving, originals)
