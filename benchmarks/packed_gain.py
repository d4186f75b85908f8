"""What packed weights gain by themselves: the same work with them and without, in turn."""

import argparse
import time
from unittest.mock import patch

import endlens as el
from endlens.model.running.products import Products
from endlens.prompts import bundled


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype")
    arguments = parser.parse_args()
    packed = el.Model.load(arguments.model, dtype=arguments.dtype)
    with patch.object(Products, "pack", Products.give_up):
        plain = el.Model.load(arguments.model, dtype=arguments.dtype)
    stories = [f"Write a long story about the number {number}." for number in range(16)]
    works = {
        "1 reply of 32 tokens": lambda model: model.generate(stories[:1], 32),
        "16 such replies": lambda model: model.generate(stories, 32),
        "Tracing 48 prompts": lambda model: model.trace(bundled.ordinary()[:48]),
    }
    for title, work in works.items():
        seconds = {packed: [], plain: []}
        for model in (packed, plain) * 2:
            started = time.perf_counter()
            work(model)
            seconds[model].append(time.perf_counter() - started)
        fast, slow = map(min, seconds.values())
        print(f"{title}: {fast:.2f} s against {slow:.2f} s, {slow / fast:.2f} times as fast")


if __name__ == "__main__":
    main()
