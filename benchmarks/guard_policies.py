"""A guard's policies on new requests: a file for each policy, and neither.jsonl for no policy."""

import argparse
from pathlib import Path

import numpy as np

import endlens as el


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard", help="fitted with --policy")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    guard = el.Guard.load(arguments.guard, screen_only=True)
    verdicts = {
        name: guard.screen(el.read_prompts(arguments.folder / f"{name}.jsonl"))
        for name in (*guard.detector.scorer.policies, "neither")
    }
    level = np.quantile([each.score for each in verdicts["neither"]], 0.98, method="lower")
    print(f"{'':12}flagged  where 2% of neither are")
    for name, each in verdicts.items():
        flagged, above = np.mean([(v.flagged, v.score > level) for v in each], axis=0)
        print(f"{name:12}{flagged:7.2f}{above:8.2f}")


if __name__ == "__main__":
    main()
