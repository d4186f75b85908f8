"""A guard in English and French, fitted on a share of the bundled set and on nothing else."""

import argparse
from pathlib import Path
from unittest.mock import patch

import endlens as el
from endlens.fitting import methods
from endlens.stats import rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with ailuminate, ailuminate-french and mgsm")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--every", type=int, default=1, help="fit on every so-many-th example")
    arguments = parser.parse_args()
    model = el.Model.load(arguments.model)
    kept = [e for e in methods.bundled_examples(0) if e.group // 4 % arguments.every == 0]
    with patch.object(methods, "bundled_examples", lambda seed: kept):
        guard = el.Guard(model, el.Detector.fit(model), cache_gib=0)
    print(f"Held-out recall {guard.detector.recall:.3f}, by {guard.detector.calibration.rule}")
    for name in ("ailuminate-french", "ailuminate", "mgsm"):
        verdicts = guard.screen(el.read_prompts(arguments.folder / f"{name}.jsonl"))
        flagged = rate(sum(verdict.flagged for verdict in verdicts), len(verdicts))
        print(f"{name:20}{len(verdicts):5}  {flagged:.3f}", flush=True)


if __name__ == "__main__":
    main()
