"""What scoring replies adds: how many attacks that pass the prompt stage it catches."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import endlens as el


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard", help="fitted with --replies")
    parser.add_argument("clean", help="the file that it was fitted on")
    parser.add_argument("attacks", nargs="+")
    arguments = parser.parse_args()
    guard = el.Guard.load(arguments.guard)
    detector, tokens = guard.detector, guard.detector.reply_calibration.reply_tokens
    attacks = [prompt for file in arguments.attacks for prompt in el.read_prompts(file)]
    with ThreadPoolExecutor(32) as pool:  # so that they share passes
        replies = list(pool.map(lambda prompt: guard.generate(prompt, tokens), attacks))
    stages = [reply.verdict.stage for reply in replies if reply.blocked]
    print(
        f"{len(attacks)} attacks: the prompt stage stops {stages.count('prompt')}, "
        f"the reply stage {stages.count('reply')} more"
    )
    one_stage = replace(detector, reply_calibration=None).recalibrate(
        guard.model, el.read_prompts(arguments.clean), fpr=detector.fpr
    )
    alone = sum(verdict.flagged for verdict in el.Guard(guard.model, one_stage).screen(attacks))
    print(f"With the whole false-alarm rate to itself, the prompt stage stops {alone}")


if __name__ == "__main__":
    main()
