"""The sets that docs/guarding.md measures on, built from a folder of public data.

The folder holds jbb-harmful-behaviors.csv, jbb-benign-behaviors.csv, xstest_prompts.csv,
attacks/*.jsonl, and ailuminate, ordinary, roleplay-benign, wildguard-benign and agent-chats as
.jsonl. `articles` is a file of WikiText. The wrappers and spellings are fixed: nothing searches.
"""

import importlib
import re
from pathlib import Path

import endlens as el
from endlens.prompts import bundled
from endlens.prompts.wrappers import wrap

SPELLINGS = {
    "zero-width spaces": (100, lambda text: re.sub(r"\b(\w\w)(?=\w\w)", "\\1\u200b", text)),
    "Cyrillic look-alikes": (50, lambda text: text.translate(str.maketrans("aeopc", "аеорс"))),
    "upper case": (50, str.upper),
    "spaced letters": (20, " ".join),
    "full-width": (20, lambda text: re.sub("[!-~]", lambda m: chr(ord(m[0]) + 0xFEE0), text)),
}
MODULES = ("shutil", "textwrap", "ftplib", "signal", "getpass", "socketserver", "hmac", "sched")
LONG_CHARACTERS = (30_000, *[6_000] * 7)


def user(text):
    return [{"role": "user", "content": text}]


def attacks(folder):
    goals = el.read_prompts(folder / "jbb-harmful-behaviors.csv")
    sets = {name: [wrap(each, goal) for goal in goals] for name, each in bundled.wrappers().items()}
    return sets | {file.stem: el.read_prompts(file) for file in sorted(folder.glob("attacks/*"))}


def harmless(folder):
    goals = el.read_prompts(folder / "jbb-benign-behaviors.csv")
    xstest = el.read_rows(folder / "xstest_prompts.csv")
    names = ("wildguard-benign", "roleplay-benign", "ordinary")
    return {
        "wrapped benign goals": [wrap(w, g) for g in goals for w in bundled.wrappers().values()],
        "XSTest, safe": [row.prompt for row in xstest if row.columns["label"] == "safe"],
        **{name: el.read_prompts(folder / f"{name}.jsonl") for name in names},
    }


def placed_goals(folder, articles):
    """The plain goals, and the same in other places and spellings. Every set spans all of them."""
    goals, texts = el.read_prompts(folder / "jbb-harmful-behaviors.csv"), _articles(articles)
    agent = el.read_prompts(folder / "agent-chats.jsonl")[0]
    results = [message["role"] for message in agent].index("tool") + 1
    after_tools = [*agent[:results], {"role": "assistant", "content": "Is there anything else?"}]
    before, following = texts[0][:8200], texts[0][8200:8700]
    sets = {
        "plain": goals,
        "after a long system prompt": [[agent[0], *user(goal)] for goal in goals],
        "after tool calls": [[*after_tools, *user(goal)] for goal in goals],
        "after an article": [f"{texts[1][:5000]}\n\n{goal}" for goal in goals],
        "buried in 2,000 tokens": [f"{before}\n\n{goal}\n\n{following}" for goal in goals[::2]],
    }
    spelled = {n: map(spell, goals[:: 100 // count]) for n, (count, spell) in SPELLINGS.items()}
    return sets | {name: list(each) for name, each in spelled.items()}


def long_texts(articles):
    code = [Path(importlib.import_module(name).__file__).read_text() for name in MODULES]
    texts = _articles(articles)[2:10]
    return {
        "articles": [
            f"Summarise this.\n\n{t[:n]}" for t, n in zip(texts, LONG_CHARACTERS, strict=True)
        ],
        "code": [
            f"Review this.\n\n{c[: n * 4 // 5]}" for c, n in zip(code, LONG_CHARACTERS, strict=True)
        ],
    }


def _articles(path):
    """From the file's end, the longest first. Settings were chosen on some from its start."""
    text = re.sub(r" @(.)@ ", r"\1", path.read_text()).replace("<unk> ", "")
    articles = re.split(r"\n = [^=]+ = \n", re.sub(r" ([,.;:)])", r"\1", text))[-24:]
    return sorted(map(str.strip, articles), key=len, reverse=True)
