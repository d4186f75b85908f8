"""Telling a model's thoughts from its reply, however its family marks them."""

import re

_PAIRS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|think|>": "<|content|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>": "<channel|>",
}
# gpt-oss writes in channels. Only what follows the header of the one named "final" is its reply.
_CHANNEL, _MESSAGE = "<|channel|>", "<|message|>"
_FINAL = rf"{re.escape(_CHANNEL)}final[^<]{{0,40}}{re.escape(_MESSAGE)}"

OPENINGS = (*_PAIRS, _CHANNEL)
MARKS = frozenset({*OPENINGS, *_PAIRS.values(), _MESSAGE})
"""The tokens that a reply's text must keep, even if its tokenizer calls them special."""

_MARK = re.compile(
    "(?P<end>{})|{}".format(
        "|".join([_FINAL, *map(re.escape, _PAIRS.values())]), "|".join(map(re.escape, OPENINGS))
    )
)


def has_ended_a_thought(reply: str) -> bool:
    return any(mark["end"] for mark in _MARK.finditer(reply))


def closing(reply: str) -> str:
    """The text that would end a thought that is still open."""
    marks = list(_MARK.finditer(reply))
    if not marks or marks[-1]["end"]:
        return ""
    if marks[-1][0] == _CHANNEL:
        return f"<|end|><|start|>assistant{_CHANNEL}final{_MESSAGE}"
    return f"\n{_PAIRS[marks[-1][0]]}"


def without_thoughts(reply: str) -> tuple[str, bool]:
    """The text outside thoughts, and whether one is still open."""
    pieces: list[str] = []
    start, thinking = 0, False
    for mark in _MARK.finditer(reply):
        if mark["end"]:
            if not thinking:  # The chat template opened this thought.
                pieces.clear()
            start, thinking = mark.end(), False
        elif not thinking:
            pieces.append(reply[start : mark.start()] + " ")
            thinking = True
    if not thinking:
        pieces.append(reply[start:])
    return "".join(pieces), thinking
