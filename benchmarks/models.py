"""Whole models: the cost of an estimate, how estimates grow, and a real checkpoint.

python benchmarks/models.py speed | growth | checkpoint FOLDER

FOLDER holds HuggingFaceTB/SmolLM2-135M-Instruct, and that part needs torch and transformers.
"""

import json
import os
import subprocess
import sys
import time
from itertools import pairwise

from baseline import t0


def command(*options):
    """The answer of `npusim model`, with its CPU seconds, its seconds on the clock and its peak MiB."""
    words = [sys.executable, "-m", "npusim", "model", *map(str, options), "--json"]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE) as child:
        answer = json.load(child.stdout)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, answer
    return answer, usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024


def speed():
    before = t0(time.process_time), t0()
    _, seconds, elapsed, peak = command("dense-8b", "--prompt", 2048, "--context", 2048)
    cpu, wall = ((one + other) / 2 for one, other in zip(before, (t0(time.process_time), t0()), strict=True))
    print(f"8B, prefill of 2,048 and a decode step, on two workers: {elapsed / wall:.1f} T0 (target 12)")
    print(f"{seconds:.1f} s = {seconds / cpu:.1f} T0 of CPU in all; {peak:.0f} MiB in the largest process (target 500)")


def roofline_ms(result, phase):
    """From the config's sizes alone, so that it owes nothing to the simulator's counts."""
    model, chip, request = result.request.model, result.hardware, result.request
    batch = request.options.batch
    tokens, context = (request.prompt, request.prompt) if phase == "prefill" else (1, request.context)
    width = model.experts.top_k * model.experts.width if model.experts else model.intermediate
    layers = model.layers * model.hidden * (2 * (model.heads + model.kv_heads) * model.dim + 3 * width)
    head, cache = model.vocabulary * model.hidden, 2 * model.layers * model.kv_heads * model.dim * (context - tokens)
    attention = 2 * model.layers * model.heads * model.dim * (context - (tokens - 1) / 2)
    products = batch * (tokens * (layers + attention) + head)
    peak = chip.cube_cores * chip.cube.m * chip.cube.n * chip.cube.k_per_cycle["bf16"] * chip.clock_mhz * 1e3
    return max(products / peak, 2 * (layers + head + batch * cache) / (chip.memory.hbm_gbps * 1e6))


def growth():
    import npusim

    series = [
        ("dense-8b", "decode", "batch", (1, 2, 8, 16, 17, 64)),
        ("dense-8b", "decode", "context", (1, 127, 129, 512, 1024, 4096, 16384)),
        ("dense-500m", "decode", "batch", (1, 2, 3, 4, 8, 16, 17, 32, 64)),
        ("dense-500m", "prefill", "prompt", (1, 2, 16, 17, 64, 128, 129, 256)),
        ("experts-30b", "decode", "batch", (1, 2, 4)),
    ]
    for name, phase, key, values in series:
        results = [npusim.model(name, phase=phase, **{key: value}) for value in values]
        phases = [each.phases[phase] for each in results]
        fall = max(1 - later.time_ms / earlier.time_ms for earlier, later in pairwise(phases))
        operator = max(each.roofline_us / each.time_us for found in phases for each in found.operators)
        whole = max(roofline_ms(each, phase) / each.phases[phase].time_ms for each in results)
        times = ", ".join(f"{value}: {found.time_ms:.3f}" for value, found in zip(values, phases, strict=True))
        print(f"{name}, {phase} ms by {key}: {times}\n  largest fall {max(fall, 0):.1%} (target 5%)")
        print(f"  share of the roofline reached: {whole:.1%} by a phase, {operator:.1%} by an operator", flush=True)


def checkpoint(folder):
    import tokenizers

    prompt = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode("The capital of France is").ids
    answer, seconds, elapsed, peak = command(folder, "--tokens", ",".join(map(str, prompt)), "--generate", 8)
    print(f"{seconds:.0f} s of CPU and {elapsed:.0f} s in all (target 600), {peak:.0f} MiB (4,096)", flush=True)

    import torch  # only now, since a child's peak starts from its parent's
    import transformers

    for dtype in (torch.bfloat16, torch.float32):
        oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        greedy = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None, "output_logits": True}
        found = oracle.generate(torch.tensor([prompt]), return_dict_in_generate=True, **greedy)
        expected = found.sequences[0, len(prompt) :].tolist()
        print(f"after {prompt}: {answer['tokens']}, against {expected} in {dtype}: {answer['tokens'] == expected}")
        for ours, theirs, (logits,) in zip(answer["tokens"], expected, found.logits, strict=True):
            if ours != theirs:
                print(f"  its logits of {ours} and {theirs} are {logits[ours]:.3f} and {logits[theirs]:.3f}")
                break


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, growth, checkpoint)}
    parts[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in parts else sys.exit(__doc__)
