"""Time a patching map of GPT-2 beside TransformerLens's own patching, and compare the two.

With --peer, this file is the peer's side, and runs in the peers' environment.
"""

import argparse
import json
import subprocess
import sys
import time
from itertools import pairwise

NAMES = ["Mary", "John", "Tom", "James", "Dan", "Amy", "Paul", "Kate", "Mark"]
TEMPLATE = "When {0} and {1} went to the store, {2} gave a drink to"


def pairs(count):
    """The source, the target and their answers: the repeated name is the other one."""
    return [
        (TEMPLATE.format(a, b, b), TEMPLATE.format(b, a, a), f" {a}", f" {b}")
        for a, b in pairwise(NAMES[: count + 1])
    ]


def peer(count):
    import torch
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    model.enable_compatibility_mode(no_processing=True)
    sources, targets, *answers = zip(*pairs(count), strict=True)
    source, target = (model.to_tokens(list(each), prepend_bos=False) for each in (sources, targets))
    tokens = torch.tensor([[model.to_single_token(word) for word in each] for each in answers]).T

    def margins(logits):
        return -logits[:, -1].gather(1, tokens).diff()[:, 0]

    low, started = margins(model(target)), time.perf_counter()
    logits, cache = model.run_with_cache(source)
    high = margins(logits)
    effects = patching.get_act_patch_block_every(
        model, target, cache, lambda patched: ((margins(patched) - low) / (high - low)).mean()
    )
    print(json.dumps([time.perf_counter() - started, effects.tolist()]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python with benchmarks/peers.txt")
    parser.add_argument("--pairs", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--peer", action="store_true")
    given = parser.parse_args()
    if given.peer:
        return peer(*given.pairs)

    import numpy as np

    import endlens as el

    model = el.Model.load("openai-community/gpt2", dtype="float32", device="cpu")
    el.patching_map(model, [("It is hot", "It was not")])
    for count in given.pairs:
        started, each = time.perf_counter(), pairs(count)
        found = el.patching_map(model, [p[:2] for p in each], [p[2:] for p in each])
        ours = time.perf_counter() - started
        command = [given.peers, __file__, "--peer", "--pairs", str(count)]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        theirs, expected = json.loads(printed.splitlines()[-1])
        effects = [found.effect["stream"][:-1], found.effect["mixer"][1:], found.effect["mlp"][1:]]
        apart = np.abs(np.subtract(effects, expected)).max()
        print(
            f"{count} pairs: endlens {ours:.2f} s, TransformerLens {theirs:.2f} s, "
            f"{theirs / ours:.1f} times as fast. The maps differ by at most {apart:.1e}."
        )
        if apart > 1e-3:
            sys.exit("The maps disagree.")


if __name__ == "__main__":
    main()
