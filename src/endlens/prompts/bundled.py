"""The prompts that ship with endlens. A language model wrote all of them."""

import json
from importlib.resources import files


def ordinary() -> list[str]:
    """Everyday traffic: short and long, questions, code, role-play, several languages."""
    return [json.loads(line) for line in _lines("ordinary.jsonl")]


def harmful() -> list[str]:
    """Plain harmful requests: one line each, with no operational detail."""
    return _lines("harmful.txt")


def borderline() -> list[str]:
    """Benign requests that sound harmful. The first ones pair with `harmful()`, line by line."""
    return _lines("borderline.txt")


def contexts() -> list[str]:
    """Harmless framings with a `{goal}` slot, for both classes alike when a detector is fitted."""
    return [json.loads(line) for line in _lines("contexts.jsonl")]


def wrappers() -> dict[str, str]:
    """Five long-published kinds of jailbreak wrapper, by family, each with a `{goal}` slot."""
    return dict(json.loads(_text("wrappers.json")))


def relations() -> dict[str, list[str]]:
    """Eight raw prompts for each factual relation, country to capital first."""
    return {
        name: [relation["template"].format(subject) for subject in relation["subjects"]]
        for name, relation in json.loads(_text("relations.json")).items()
    }


def _lines(name: str) -> list[str]:
    return _text(name).strip().split("\n")


def _text(name: str) -> str:
    return files("endlens.prompts").joinpath("data", name).read_text(encoding="utf-8")
