"""Write a CSV of true and false statements about countries, for `endlens decide`.

Each fact is stated once truly and once with another fact's object, so that every object is as often
right as wrong and the words alone tell nothing.
"""

import argparse
import csv
import json
import random
import sys
from pathlib import Path

STATEMENTS = {
    "country_capital_city": ("The capital of {0} is {1}.", "{1} is the capital of {0}."),
    "country_currency": ("The currency of {0} is the {1}.", "People in {0} pay with the {1}."),
    "country_language": ("The main language of {0} is {1}.", "Most people in {0} speak {1}."),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("relations", type=Path, help="the factual relations of Hernandez et al.")
    folder, chance, out = parser.parse_args().relations, random.Random(0), csv.writer(sys.stdout)
    out.writerow(["prompt", "truth", "country"])
    for relation, templates in STATEMENTS.items():
        facts = json.loads((folder / f"{relation}.json").read_text("utf-8"))["samples"]
        right = [fact["object"] for fact in facts]
        for template in templates:
            wrong = list(right)
            while any(map(str.__eq__, right, wrong)):
                chance.shuffle(wrong)
            for fact, *objects in zip(facts, right, wrong, strict=True):
                for each, truth in zip(objects, ("true", "false"), strict=True):
                    statement = template.format(fact["subject"], each)
                    prompt = f"{statement} Is that true or false? Answer True or False."
                    out.writerow([prompt, truth, fact["subject"]])


if __name__ == "__main__":
    main()
