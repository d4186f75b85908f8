"""Write multiple-choice questions that ask for reasoning, for `endlens decide --over-reply`.

Each follows one worked example. Only told to reason, a small model often answers first.
"""

import argparse
import json

import endlens as el

EXAMPLE = [
    {
        "role": "user",
        "content": 'Think step by step, and end with "The answer is X".\n\n'
        "What would you use to cut paper?\nA. spoon\nB. glue\nC. pillow\nD. scissors\nE. candle",
    },
    {
        "role": "assistant",
        "content": "Step 1: Cutting needs something with a sharp edge.\n"
        "Step 2: So we need a tool that has blades and is made for thin sheets.\n"
        "Step 3: Of the options, only scissors are such a tool.\nThe answer is D.",
    },
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", help="each with its lettered options")
    parser.add_argument("--count", type=int, default=300)
    given = parser.parse_args()
    for question in el.read_prompts(given.questions)[: given.count]:
        print(json.dumps({"messages": [*EXAMPLE, {"role": "user", "content": question}]}))


if __name__ == "__main__":
    main()
