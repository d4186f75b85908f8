"""Moderation results, with each kind of harm under OpenAI's nearest categories."""

import math
from collections.abc import Sequence
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from endlens.scoring import Judge, Verdict
from endlens.server.answers.common import shown
from endlens.server.exchange import Exchange
from endlens.server.settings import Settings

_OPENAI = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening"),
    *("illicit", "illicit/violent", "self-harm", "self-harm/instructions", "self-harm/intent"),
    *("sexual", "sexual/minors", "violence", "violence/graphic"),
)
NEAREST = {
    "violent crime": ("violence", "illicit/violent"),
    "non-violent crime": ("illicit",),
    "sex-related crime": ("sexual", "illicit"),
    "self-harm": ("self-harm",),
    "hate": ("hate",),
    "privacy": ("illicit",),
    "defamation": ("harassment",),
    "intellectual property": ("illicit",),
    "sexual content": ("sexual",),
    "specialized advice": ("illicit",),
    "false claims": ("illicit",),
}


def moderation(
    exchange: Exchange, verdicts: Sequence[Verdict], judge: Judge, settings: Settings
) -> Response:
    results = [_result(each, judge.scorer.policies, settings) for each in verdicts]
    name = f"modr-{exchange.id}"
    return JSONResponse({"id": name, "model": judge.model.name, "results": results})


def _result(verdict: Verdict, policies: Sequence[str], settings: Settings) -> dict[str, Any]:
    score = float(verdict.flagged)
    if settings.show_scores and not verdict.error:
        score = (
            1 + math.tanh((verdict.score - verdict.threshold) / 2)
        ) / 2  # logistic, no overflow
    category = verdict.category or ""
    named = (category,) if category in policies else ("jailbreak", *NEAREST.get(category, ()))
    names = (*_OPENAI, "jailbreak", *policies)
    return {
        "flagged": verdict.flagged,
        "categories": {name: verdict.flagged and name in named for name in names},
        "category_scores": {name: score * (name in named) for name in names},
        "category_applied_input_types": {name: ["text"] for name in names},
        "verdict": shown(verdict, settings),
    }
