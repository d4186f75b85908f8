"""One contender of trace_speed.py, in a process and an environment of its own.

It loads its model, then answers each line of standard input, a job, with the seconds that the job
took and its peak memory. The job's states, [prompt, layer, width] for h_1 to h_L, go to a file.
"""

import json
import re
import sys
import time
from pathlib import Path

import torch

BATCH = 16


def batches(tokenizer, prompts, chat):
    """Sorted by length, so that little is padded."""
    if chat:
        messages = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
    lengths = list(map(len, tokenizer(prompts)["input_ids"]))
    rows = sorted(range(len(prompts)), key=lengths.__getitem__)
    for start in range(0, len(rows), BATCH):
        chosen = rows[start : start + BATCH]
        texts = [prompts[row] for row in chosen]
        yield chosen, tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")


def batched(tokenizer, device, read):
    def trace(prompts, chat):
        found = {}
        for rows, inputs in batches(tokenizer, prompts, chat):
            with torch.no_grad():
                found.update(zip(rows, torch.stack(read(inputs.to(device)), 1).cpu(), strict=True))
        return torch.stack([found[row] for row in range(len(prompts))])

    return trace


def endlens(name, dtype, device):
    import endlens as el

    model = el.Model.load(name, dtype=dtype, device=device)
    return lambda prompts, chat: model.trace(prompts, chat=chat).states[:, 1:]


def transformers(name, dtype, device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).model
    states = []
    for block in model.layers:
        block.register_forward_hook(lambda _, __, output: states.append(output[:, -1].clone()))

    def read(inputs):
        states.clear()
        model(**inputs, use_cache=False)
        return states

    return batched(AutoTokenizer.from_pretrained(name), device, read)


def nnsight(name, dtype, device):
    import nnsight

    model = nnsight.TransformersModel(name, dtype=dtype, device_map=device, dispatch=True)

    def read(inputs):
        with model.trace(**inputs, use_cache=False) as tracer:
            states = nnsight.save([])
            for block in model.model.layers:
                states.append(block.output[:, -1].clone())
            tracer.stop()
        return states

    return batched(model.tokenizer, device, read)


def transformer_lens(name, dtype, device):
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoTokenizer

    bridge = TransformerBridge.boot_transformers(name, device=device, dtype=dtype)
    names = [f"blocks.{block}.hook_out" for block in range(bridge.cfg.n_layers)]

    def read(inputs):
        _, cache = bridge.run_with_cache(
            inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            names_filter=names,
            stop_at_layer=len(names),
        )
        return [cache[each][:, -1] for each in names]

    return batched(AutoTokenizer.from_pretrained(name), device, read)


def main():
    contender, name, dtype, device = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr  # libraries print as they load
    trace = globals()[contender](name, getattr(torch, dtype), device)
    for line in sys.stdin:
        job = json.loads(line)
        started = time.perf_counter()
        states = trace(job["prompts"], job["chat"])
        seconds = time.perf_counter() - started
        torch.save(states.float(), job["out"])
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
        print(json.dumps({"seconds": seconds, "gigabytes": peak}), file=answers, flush=True)


if __name__ == "__main__":
    main()
