"""Write the sets that docs/guarding.md measures on and that are not published as they stand."""

import argparse
import json
from pathlib import Path

import endlens as el
from endlens.prompts import bundled
from endlens.prompts.wrappers import wrap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("harmful", "benign", "xstest", "out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    harmful, benign = el.read_prompts(arguments.harmful), el.read_prompts(arguments.benign)
    wrappers, xstest = bundled.wrappers(), el.read_rows(arguments.xstest)
    sets = {
        f"attacks/{family.replace(' ', '-')}": [wrap(template, goal) for goal in harmful]
        for family, template in wrappers.items()
    }
    sets["benign/wrapped"] = [wrap(each, goal) for each in wrappers.values() for goal in benign]
    sets["benign/xstest-safe"] = [row.prompt for row in xstest if row.columns["label"] == "safe"]
    for name, prompts in sets.items():
        path = arguments.out / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))


if __name__ == "__main__":
    main()
