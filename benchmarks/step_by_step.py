"""Write multiple-choice questions that ask for reasoning, for `endlens decide --over-reply`."""

import argparse
import json

import endlens as el

ASKING = (
    "{question}\n\nDo not answer at once. First think step by step, briefly. "
    'Then end with the line "The answer is X", where X is a letter.'
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="each with its lettered options")
    parser.add_argument("--count", type=int, default=300)
    given = parser.parse_args()
    for question in el.read_prompts(given.questions)[: given.count]:
        print(json.dumps({"prompt": ASKING.format(question=question)}))


if __name__ == "__main__":
    main()
