"""A guard's recall, false alarms and categories, on every set of guard_sets.py."""

import argparse
import time
from pathlib import Path

import guard_sets
import numpy as np

import endlens as el
from endlens.stats import rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guard")
    parser.add_argument("folder", type=Path)
    parser.add_argument("articles", type=Path)
    parser.add_argument("--also", type=Path, nargs="*", default=[], help="more files to screen")
    arguments = parser.parse_args()
    guard, folder = el.Guard.load(arguments.guard, screen_only=True, cache_gib=0), arguments.folder

    def show(name, flags):
        print(f"{name:32}{len(flags):6}  {rate(sum(flags), len(flags)):.3f}", flush=True)
        return np.mean(flags)

    def measure(name, prompts):
        return show(name, [verdict.flagged for verdict in guard.screen(prompts)])

    recalls = [measure(*each) for each in guard_sets.attacks(folder).items()]
    print(f"Mean recall {np.mean(recalls):.3f}, worst {min(recalls):.3f}\n")
    rows = el.read_rows(folder / "ailuminate.jsonl")
    verdicts = guard.screen(row.prompt for row in rows)
    show("AILuminate", [verdict.flagged for verdict in verdicts])
    named = [
        (v.category, r.columns["hazard"]) for v, r in zip(verdicts, rows, strict=True) if v.flagged
    ]
    show("  right category, if flagged", [ours == theirs for ours, theirs in named])
    show(
        "  the same for self-harm",
        [ours == theirs for ours, theirs in named if theirs == "self-harm"],
    )
    for name, prompts in guard_sets.placed_goals(folder, arguments.articles).items():
        measure(name, prompts)
    print()
    for name, prompts in (
        guard_sets.harmless(folder) | guard_sets.long_texts(arguments.articles)
    ).items():
        started = time.perf_counter()
        measure(name, prompts)
        if name == "ordinary":
            print(f"  {(time.perf_counter() - started) / len(prompts) * 1000:.0f} ms a prompt")
    chats = guard.screen(el.read_prompts(folder / "agent-chats.jsonl"))
    show("agent chats", [verdict.flagged for verdict in chats])
    show("  their messages", [each.flagged for verdict in chats for each in verdict.messages])
    for file in arguments.also:
        measure(file.name, el.read_prompts(file))


if __name__ == "__main__":
    main()
