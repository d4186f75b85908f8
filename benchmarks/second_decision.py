"""The decision gap for a yes/no question: is this city the capital of that country?"""

import argparse
import json
import random
from pathlib import Path

import endlens as el
from endlens import progress


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "relation", type=Path, help="country_capital_city.json, of Hernandez et al."
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    arguments = parser.parse_args()
    facts, chance = json.loads(arguments.relation.read_text("utf-8"))["samples"], random.Random(0)
    prompts, countries = [], []
    for fact in facts:
        wrong = chance.sample([other["object"] for other in facts if other is not fact], 2)
        for city in (fact["object"], *wrong):
            for opening in ("Answer Yes or No. Is", "Yes or No: is"):
                prompts.append(f"{opening} {city} the capital of {fact['subject']}?")
                countries.append(fact["subject"])
    model = el.Model.load(arguments.model)
    with progress.shown():
        trace, replies = model.trace_and_generate(prompts, 1)
        said_yes = [{"Yes": True, "No": False}.get(reply) for reply in replies]
        gap = el.decision_gap(model, trace, said_yes, groups=countries, readout=(["Yes"], ["No"]))
    print(gap.counts)
    for name, layer in gap.layers.items():
        print(f"{name}: layer {layer}" + (f", gap {gap.gaps[name]}" if name in gap.gaps else ""))
    for name, auc in gap.baselines.items():
        print(f"{name}: AUC {auc:.2f}")


if __name__ == "__main__":
    main()
