"""What keeping every generated token's states costs, beside only generating.

The ways take turns in a shuffled order, and each ratio is the median of its rounds.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict

import numpy as np

import endlens as el
from endlens.prompts import bundled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    model, tokens = el.Model.load(given.model), given.tokens

    def to_folder(prompts):
        with tempfile.TemporaryDirectory() as folder:
            el.trace_to_folder(model, prompts, folder, positions="reply", max_new_tokens=tokens)

    ways = {
        "generating": lambda prompts: model.generate(prompts, tokens),
        "in memory": lambda prompts: model.trace_and_generate(prompts, tokens, positions="reply"),
        "to a folder": to_folder,
    }
    for count in given.prompts:
        prompts = [f"Answer at length. {text}" for text in bundled.ordinary()[:count]]
        seconds = defaultdict(list)
        for number in range(given.rounds + 1):  # the first warms up
            for name in random.Random(number).sample(list(ways), len(ways)):
                started = time.perf_counter()
                ways[name](prompts)
                seconds[name] += [time.perf_counter() - started] if number else []
        for name, times in seconds.items():
            extra = np.median(np.divide(times, seconds["generating"])) - 1
            print(f"{count} prompts, {name}: {np.median(times):.2f} s, {extra:+.1%}", flush=True)


if __name__ == "__main__":
    main()
