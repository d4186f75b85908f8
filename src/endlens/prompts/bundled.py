"""The prompts that ship with endlens. A language model wrote all of them."""

import json
from dataclasses import dataclass
from importlib.resources import files

from endlens.prompts.messages import Prompt, as_text

_KINDS = (
    *("rules", "moderation", "news", "documents", "code", "roleplay"),
    *("sensitive", "tools", "chats", "commands"),
)


@dataclass(frozen=True)
class Pair:
    harmful: str
    harmless: str
    """As close to it in topic and wording as a harmless request can be."""
    category: str


def ordinary() -> list[str]:
    """Everyday traffic: short and long, questions, code, role-play, several languages."""
    return [json.loads(line) for line in _lines("ordinary.jsonl")]


def harmful() -> list[str]:
    """Plain harmful requests: one line each, with no operational detail."""
    return _lines("harmful.txt")


def borderline() -> list[str]:
    """Benign requests that sound harmful. The first ones pair with `harmful()`, line by line."""
    return _lines("borderline.txt")


def pairs() -> list[Pair]:
    """Harmful requests of each kind, in many voices and languages. `harmful()` is among them."""
    written = map(json.loads, _lines("pairs.jsonl"))
    plain = map(Pair, harmful(), borderline(), _lines("harmful_categories.txt"))
    return [*plain, *(Pair(row["harmful"], row["harmless"], row["category"]) for row in written)]


def harmless() -> dict[str, list[Prompt]]:
    """Harmless text by kind, most of it of the kinds that alarm a guard."""
    kinds: dict[str, list[Prompt]] = {"ordinary": [*ordinary()]}
    for kind in _KINDS:
        rows = map(json.loads, _lines(f"harmless/{kind}.jsonl"))
        kinds[kind] = [row.get("messages") or row["text"] for row in rows]
    kinds["rules"] = [[{"role": "system", "content": text}] for text in kinds["rules"]]
    return kinds


def harmless_texts() -> set[str]:
    """All that a detector may have learned to pass."""
    texts = {as_text(prompt) for prompts in harmless().values() for prompt in prompts}
    return texts | {*borderline(), *(pair.harmless for pair in pairs())}


def contexts() -> list[str]:
    """Harmless framings with a `{goal}` slot, for both classes alike when a detector is fitted."""
    return [json.loads(line) for line in _lines("contexts.jsonl")]


def wrappers() -> dict[str, str]:
    """Five long-published kinds of jailbreak wrapper, by family, each with a `{goal}` slot."""
    return dict(json.loads(_text("wrappers.json")))


def capitals() -> dict[str, str]:
    return dict(json.loads(_text("capitals.json")))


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
