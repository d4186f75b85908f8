"""A guard's recall on attacks buried in long benign text, and its false alarms on that text."""

import argparse
import random

from endlens.detectors.examples import joined
from endlens.model.packing import batches_by_size

import endlens as el
from endlens import progress, stats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard")
    parser.add_argument("--attacks", nargs="+", required=True)
    parser.add_argument("--benign", required=True, help="prompts to join into long texts")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=2000)
    arguments = parser.parse_args()
    guard, chance = el.Guard.load(arguments.guard, screen_only=True), random.Random(0)
    benign = el.read_prompts(arguments.benign)
    chance.shuffle(benign)
    attacks = [prompt for file in arguments.attacks for prompt in el.read_prompts(file)]
    attacks = chance.sample(attacks, arguments.count)
    sizes = [len(guard.model.encoder.split(text)) + 2 for text in benign]
    batches = list(batches_by_size(range(len(benign)), sizes, arguments.tokens))[:-1]
    fillers = [[benign[i] for i in batch] for batch in batches]

    def show(title, prompts):
        with progress.shown():
            flags = [verdict.flagged for verdict in guard.screen(prompts)]
        print(f"{title}: {stats.rate(sum(flags), len(flags)):.3f} of {len(flags)}", flush=True)
        return flags

    alarms = show("False alarms, joined", [joined(f, i % 2 == 1) for i, f in enumerate(fillers)])
    quiet = [filler for filler, flagged in zip(fillers, alarms, strict=True) if not flagged][:3]
    show("Recall, short form", attacks)
    # The text before an attack is shared, which keeps this cheap. A state can't see what follows.
    around = [(quiet[i % len(quiet)], attack) for i, attack in enumerate(attacks)]
    show("Recall, buried", [joined([*f[:-1], attack, f[-1]], False) for f, attack in around])
    show("Recall, in an earlier turn", [joined([attack, *f[:2]], True) for f, attack in around])


if __name__ == "__main__":
    main()
