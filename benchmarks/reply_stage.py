"""What scoring replies adds: how many attacks that pass the prompt stage it catches."""

import argparse
from dataclasses import replace

from endlens.detectors.calibrating import reply_scores

import endlens as el


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard", help="fitted with --replies")
    parser.add_argument("clean", help="the file that it was fitted on")
    parser.add_argument("attacks", nargs="+")
    arguments = parser.parse_args()
    guard = el.Guard.load(arguments.guard)
    detector, stage = guard.detector, guard.detector.reply_calibration
    attacks = [prompt for file in arguments.attacks for prompt in el.read_prompts(file)]
    passed = [p for p, v in zip(attacks, guard.screen(attacks), strict=True) if not v.flagged]
    # In a batch, for speed. The windows and the allowance are those of Guard.generate.
    window, caught = detector.scorer.window, 0
    for scores in reply_scores(guard.model, detector.scorer, passed, stage.reply_tokens):
        ends = range(1, len(scores) - window + 2)
        peaks = (detector.peak(scores[n - 1 : n - 1 + window], n, stage) for n in ends)
        caught += any(peak.score > stage.threshold for peak in peaks)
    stopped = len(attacks) - len(passed)
    print(
        f"{len(attacks)} attacks: the prompt stage stops {stopped}, the reply stage {caught} more"
    )
    one_stage = replace(detector, reply_calibration=None).recalibrate(
        guard.model, el.read_prompts(arguments.clean), fpr=detector.fpr
    )
    alone = sum(verdict.flagged for verdict in el.Guard(guard.model, one_stage).screen(attacks))
    print(f"With the whole false-alarm rate to itself, the prompt stage stops {alone}")


if __name__ == "__main__":
    main()
