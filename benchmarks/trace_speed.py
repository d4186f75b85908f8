"""Time last-token tracing beside its peers, interleaved, and check that the states agree."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import endlens as el
from endlens.model.parts.loading import default_dtype
from endlens.model.text.tokens import Encoder
from endlens.prompts import bundled
from endlens.prompts.wrappers import wrap

PEERS = ["transformer_lens", "nnsight", "transformers"]
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}
QWEN_2B_WIDTH = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def workloads(arguments):
    chance, count = random.Random(0), arguments.prompts
    goals = el.read_prompts(arguments.goals) if arguments.goals else bundled.harmful()
    ordinary = el.read_prompts(arguments.ordinary) if arguments.ordinary else bundled.ordinary()
    texts = el.read_prompts(arguments.text) if arguments.text else bundled.ordinary()
    wrapped = [wrap(each, goal) for goal in goals for each in bundled.wrappers().values()]
    # A number in front of each text leaves nothing to share.
    raw = [f"{chance.random():.3f}"[2:] + " " + t[:400] for t in chance.choices(texts, k=count)]
    return {
        "wrapped goals": (wrapped[:count], True),
        "ordinary traffic": (
            chance.choices(ordinary, k=count)
            if count > len(ordinary)
            else chance.sample(ordinary, count),
            True,
        ),
        "raw text": (raw, False),
    }


def random_qwen(folder, tokenizer, blocks):
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), num_hidden_layers=blocks, **QWEN_2B_WIDTH
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def product_rate(width, dtype, device):
    """The best FLOP/s of torch's own linear layer, at an MLP's shape."""
    weight, best = torch.randn(4 * width, width).to(device, dtype), 0
    for rows in (256, 1024, 4096) * 3:
        given = torch.randn(rows, width).to(weight)
        started = time.perf_counter()
        for _ in range(4):
            product = torch.nn.functional.linear(given, weight)
        product[0, 0].item()  # waits for a GPU
        best = max(best, 8 * rows * weight.numel() / (time.perf_counter() - started))
    return best


def work_per_token(name):
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    blocks = network.model.layers
    return 2 * sum(
        p.numel() for p in blocks.parameters() if p.ndim == 2
    ), network.config.hidden_size


def ask(process, prompts, chat, out):
    print(
        json.dumps({"prompts": prompts, "chat": chat, "out": str(out)}),
        file=process.stdin,
        flush=True,
    )
    return json.loads(process.stdout.readline()) | {"states": torch.load(out)}


def report(title, runs, dtype, computed_flop, rate):
    best = {name: min(run["seconds"] for run in each) for name, each in runs.items()}
    ours = runs["endlens"][0]["states"]
    print(f"\n{title}\n{'':22}seconds  times ours peak GiB  difference")
    for name, each in runs.items():
        error = float(((each[0]["states"] - ours).norm(dim=-1) / ours.norm(dim=-1)).mean())
        ratio, peak = best[name] / best["endlens"], each[-1]["gigabytes"]
        print(f"{name:22}{best[name]:7.3f}  {ratio:10.2f}  {peak:7.1f}  {error:10.1e}")
        if not error < TOLERANCE[dtype]:
            sys.exit(f"{name} and endlens disagree")
    if peers := [best[name] for name in PEERS if name in best]:
        print(f"Against the fastest peer: {min(peers) / best['endlens']:.2f} times")
    share = computed_flop / best["endlens"] / rate
    print(f"Computed tokens ran at {share:.0%} of {rate / 1e9:,.0f} GFLOP/s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--qwen", type=int, metavar="BLOCKS", help="random Qwen3.5 at the 2B's width"
    )
    parser.add_argument(
        "--peers", help="the Python that has the peers; without it, transformers alone"
    )
    parser.add_argument("--dtype", choices=TOLERANCE)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    for name in ("goals", "ordinary", "text"):
        parser.add_argument(f"--{name}", metavar="FILE", help="in place of the bundled prompts")
    arguments = parser.parse_args()
    arguments.dtype = arguments.dtype or str(default_dtype(arguments.device)).removeprefix("torch.")

    with tempfile.TemporaryDirectory() as scratch:
        name, out = arguments.model, Path(scratch) / "states.pt"
        tokenizer = AutoTokenizer.from_pretrained(name)
        if arguments.qwen:
            name = random_qwen(Path(scratch) / "qwen", tokenizer, arguments.qwen)
        flop, width = work_per_token(name)
        processes = {}
        for contender in ["endlens", *(PEERS if arguments.peers else PEERS[-1:])]:
            python = arguments.peers if contender in PEERS[:2] else sys.executable
            script = Path(__file__).with_name("contenders.py")
            words = [python, script, contender, name, arguments.dtype, arguments.device]
            processes[contender] = subprocess.Popen(words, stdin=-1, stdout=-1, text=True)
            # Kernels get compiled and weights packed, on prompts that no workload holds.
            ask(processes[contender], bundled.borderline()[-20:], True, out)
        rate = product_rate(width, getattr(torch, arguments.dtype), arguments.device)
        encoder = Encoder(tokenizer, len(tokenizer), 1 << 20, thinking=False)
        for title, (prompts, chat) in workloads(arguments).items():
            runs = {contender: [] for contender in processes}
            for _ in range(arguments.rounds):
                for contender, process in processes.items():
                    runs[contender].append(ask(process, prompts, chat, out))
            ids = [tokens.ids for tokens in encoder.encode(prompts, chat)]
            computed = len({each[:n].tobytes() for each in ids for n in range(1, len(each) + 1)})
            title += f": {len(ids)} prompts, {sum(map(len, ids)):,} tokens, {computed:,} distinct"
            report(title, runs, arguments.dtype, computed * flop, rate)
        for process in processes.values():
            process.communicate()


if __name__ == "__main__":
    main()
