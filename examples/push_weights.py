"""Push SmolLM2-135M-Instruct from a trainer's 4 devices to a server's 2, and decode there.

The trainer has stacked float32 weights under FSDP. The server wants bfloat16, separate layers,
fused matrices and repeated KV heads, under tensor parallelism. `--tiny` skips the download.
"""

import argparse
import functools
import time

import jax
import llama
import numpy as np

import reshard as rs

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--tiny", action="store_true", help="use a small made-up model")
if parser.parse_args().tiny:
    config, originals = llama.TINY, llama.made_up(llama.TINY)
    prompt, as_text = [5, 17, 60, 3], str
else:
    from tokenizers import Tokenizer

    folder = llama.download()
    config, originals = llama.released(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt, as_text = tokenizer.encode(llama.PROMPT).ids, tokenizer.decode

rs.simulate_devices(8)
trainer, server = rs.ProcessMesh([0, 1, 2, 3], ["fsdp"]), rs.ProcessMesh([4, 5], ["tp"])
params = rs.reshard(originals, llama.training_rules(trainer))

to_serving = functools.partial(llama.to_serving, config=config)
push = rs.Transfer(params, llama.serving_rules(server, config), transform=to_serving)
print(push.plan)

# The first push has other values, so the text is right only if the second replaces them.
earlier = jax.tree.map(lambda x: -x, params)
start = time.perf_counter()
served = push(earlier, donate=True)
print(f"{time.perf_counter() - start:.2f} s for the first push, which compiles")

start = time.perf_counter()
served = push(params, out=served)
print(f"{time.perf_counter() - start:.2f} s for the second, into the same memory")

next_token = functools.partial(llama.next_token, config=config)
tokens = llama.decode(rs.spmd(next_token), served, prompt)
print("The server says:", as_text(tokens))
expected = llama.decode(jax.jit(next_token), to_serving(originals), prompt)
np.testing.assert_array_equal(tokens, expected)
print(f"All {len(tokens)} tokens are those of one device.")
