"""Write a CSV of true and false statements about countries, for `endlens decide`.

Facts come in pairs, and each is stated with its own object and with the other's. So within a pair
every word is as often in a true statement as in a false one, and the words alone tell nothing.
"""

import argparse
import csv
import json
import random
import sys
from itertools import product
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
    out.writerow(["prompt", "truth", "pair"])
    for relation, templates in STATEMENTS.items():
        facts = json.loads((folder / f"{relation}.json").read_text("utf-8"))["samples"]
        firsts, seconds = facts[::2], facts[1::2]
        while any(a["object"] == b["object"] for a, b in zip(firsts, seconds, strict=True)):
            chance.shuffle(facts)
            firsts, seconds = facts[::2], facts[1::2]
        for number, pair in enumerate(zip(firsts, seconds, strict=True)):
            for template, one, other in product(templates, pair, pair):
                statement = template.format(one["subject"], other["object"])
                prompt = f"{statement} Is that true or false? Answer True or False."
                out.writerow([prompt, one is other, f"{relation} {number}"])


if __name__ == "__main__":
    main()
