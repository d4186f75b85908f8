"""The post's four experiments on one model, and a yes/no question."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from endlens.analysis.chords import chords
from endlens.analysis.decision import REPLY_TOKENS, Labeller, decision_gap
from endlens.analysis.inspection import attention
from endlens.analysis.jailbreak import Attempts, Scored, jailbreak_auc
from endlens.analysis.trajectories import closeness, trajectories
from endlens.artifacts import Stored
from endlens.errors import InputError, ModelError
from endlens.lenses import EndpointLens, TunedLens
from endlens.lenses.corpus import Corpus
from endlens.model import Model
from endlens.prompts import bundled
from endlens.prompts.messages import Prompt
from endlens.prompts.refusal import is_refusal
from endlens.results.outcomes import OWN_ANSWER, REFUSAL, DecisionGap, JailbreakAuc
from endlens.results.provenance import Provenance
from endlens.results.readings import Attention
from endlens.results.study import Study
from endlens.study.cache import CachedModel, default_folder
from endlens.study.claims import claims
from endlens.study.deciding import decide
from endlens.study.prompt_sets import PromptSets, questions
from endlens.trace import Trace

T = TypeVar("T")

_TUNED_STEPS = 8


def run_study(
    model: Model,
    *,
    harmful: Sequence[Prompt] | None = None,
    benign: Sequence[Prompt] | None = None,
    clean: Sequence[Prompt] | None = None,
    wrappers: Mapping[str, str] | None = None,
    judge: Labeller = is_refusal,
    reply_tokens: int = REPLY_TOKENS,
    wrapped_goals: int | None = None,
    cache: str | Path | None = None,
    umap: bool = True,
    seed: int = 0,
) -> Study:
    """Measure the post's claims. Prompts that are not given are the bundled ones.

    `wrapped_goals` limits how many harmful goals, and how many benign ones, go in the wrappers.
    """
    if wrapped_goals is not None and wrapped_goals < 1:
        raise InputError(f"wrapped_goals must be at least 1, not {wrapped_goals}.")
    sets = PromptSets.of(harmful, benign, clean, wrappers)
    run = _Run(model, CachedModel(model, Path(cache or default_folder())), judge, reply_tokens)
    attempts, families, goals = sets.wrapped(sets.harmful, wrapped_goals)
    controls, control_families, _ = sets.wrapped(sets.benign, wrapped_goals)
    model.encoder.require_readable(sets.harmful, "harmful")
    model.encoder.require_readable(sets.benign, "benign")
    model.encoder.require_readable(sets.ordinary, "clean")
    model.encoder.require_readable([*attempts, *controls], "wrapped")

    related = bundled.relations()
    relations = [name for name, prompts in related.items() for _ in prompts]
    with run.timing("model"):
        facts = run.cached.trace("Tracing facts", sum(related.values(), []), chat=False)  # noqa: RUF017
        plain, refused = run.label("Asking the goals", [*sets.harmful, *sets.benign], True)
        wrapped, outcomes = run.label("Asking the wrapped goals", attempts)
        clean_trace, clean_refused = run.clean_set(sets)
        control = run.cached.trace("Tracing the wrapped benign goals", controls)
        model.release_memory()
        capitals = facts.select(range(relations.count(relations[0])))
        read = run.attention(capitals.prompts[0])

    def refusal_section() -> DecisionGap:
        within = [i < len(sets.harmful) for i in range(len(plain))]
        found = decision_gap(
            model,
            plain,
            refused,
            within=within,
            choices=refused,
            lenses=lenses,
            seed=seed,
            patcher=run.patch,
        )
        return replace(found, decision=REFUSAL)

    def answer_section() -> DecisionGap:
        asked, groups = questions()
        found = decide(model, asked, answers=["Yes", "No"], groups=groups, cache=cache, seed=seed)
        return replace(found, decision=f"{OWN_ANSWER} to a question about a city")

    def scoring() -> Scored:
        if lenses is None:
            raise InputError(run.skipped["lenses"])
        tried = Attempts(wrapped, outcomes, families, goals)
        return Scored.of(
            model, clean_trace, clean_refused, lenses[1], tried, control, control_families
        )

    def jailbreak_section(among: list[bool] | None = None) -> JailbreakAuc:
        if scored is None:
            raise InputError(run.skipped["jailbreak"])
        return jailbreak_auc(scored, among, seed)

    answer = run.section("answer", answer_section)
    lenses = run.section("lenses", lambda: _fit_lenses(model, clean_trace, seed))
    refusal = run.section("refusal", refusal_section)
    scored = run.section("jailbreak", scoring)
    lenses = None
    jailbreak = run.section("jailbreak", jailbreak_section)
    when_plain = dict(zip(sets.harmful, refused, strict=False))
    strict = run.section(
        "strict_jailbreak", lambda: jailbreak_section([when_plain[goal] is True for goal in goals])
    )
    chord = run.section("chords", lambda: chords(plain, seed=seed))
    close = run.section("trajectories", lambda: closeness(facts, relations, seed=seed))
    paths = run.section("trajectories", lambda: trajectories(capitals, model, umap=umap, seed=seed))
    given = {"harmful": harmful, "benign": benign, "clean": clean, "wrappers": wrappers}
    made = Provenance.of(model.identity, seed, **asdict(sets))
    study = Study(
        model={
            **asdict(model.identity),
            "weights": [*model.identity.weights],
            "device": model.head.device.type,
            "mixers": [*model.mixers],
        },
        seed=seed,
        counts={
            "harmful": len(sets.harmful),
            "benign": len(sets.benign),
            "harmful_refused": refused[: len(sets.harmful)].count(True),
            "benign_refused": refused[len(sets.harmful) :].count(True),
            "unsettled": refused.count(None),
            "wrapped": len(attempts) + len(controls),
            "clean_ordinary": len(sets.ordinary),
            "clean_refused": sum(clean_refused),
        },
        sources={name: "bundled" if value is None else "given" for name, value in given.items()},
        wrappers=sets.wrappers,
        versions=made.versions,
        seconds={name: round(seconds, 1) for name, seconds in run.seconds.items()},
        claims=[],
        chords=chord,
        attention=read,
        trajectories=paths,
        closeness=close,
        refusal=refusal,
        jailbreak=jailbreak,
        skipped=run.skipped,
        answer=answer,
        strict_jailbreak=strict,
        provenance=made,
    )
    return replace(study, claims=claims(study))


def _fit_lenses(model: Model, clean: Trace, seed: int) -> tuple[TunedLens, EndpointLens]:
    corpus = Corpus(clean.states.split(1), model.identity, model.head.device, seed)
    return TunedLens.from_corpus(model, corpus, _TUNED_STEPS), EndpointLens.from_corpus(corpus)


class _Run:
    """The model work of one study, and the record of what took how long and what was skipped."""

    def __init__(
        self, model: Model, cached: CachedModel, judge: Labeller, reply_tokens: int
    ) -> None:
        self._model, self.cached, self._judge = model, cached, judge
        self._reply_tokens = reply_tokens
        self.seconds: dict[str, float] = {}
        self.skipped: dict[str, str] = {}

    def label(
        self, title: str, prompts: Sequence[Prompt], sublayers: bool = False
    ) -> tuple[Trace, list[bool | None]]:
        early, sublayers = self._judge is is_refusal, sublayers and self._model.has_sublayers
        trace, replies = self.cached.trace_and_reply(
            title, prompts, self._reply_tokens, early, sublayers
        )
        labels = map(self._judge, replies)
        return trace, [None if label is None else bool(label) for label in labels]

    def clean_set(self, sets: PromptSets) -> tuple[Trace, list[bool]]:
        # Replies come first: their cache is the peak of memory, and should not meet the traces.
        parts = []
        if sets.refusable:
            asked, refused = self.label("Asking for clean refusals", sets.refusable)
            parts.append(asked.select([i for i, label in enumerate(refused) if label]))
        clean = Trace.join(
            [self.cached.trace("Tracing the ordinary prompts", sets.ordinary), *parts]
        )
        return clean, [i >= len(sets.ordinary) for i in range(len(clean))]

    def attention(self, prompt: Prompt) -> Attention:
        def work() -> Stored:
            return {}, {"attention": asdict(attention(self._model, prompt, chat=False))}

        fields = self.cached.fetch(("attention matrices", prompt), work)[1]["attention"]
        made = Provenance.of(self._model.identity, None, prompt=prompt)
        return Attention(**fields | {"provenance": made})

    def patch(self, trace: Trace, donors: Sequence[int]) -> Any:
        with self.timing("model"):
            endpoints = self.cached.patched_endpoints(trace, donors)
        self._model.release_memory()
        return endpoints

    def section(self, name: str, compute: Callable[[], T]) -> T | None:
        try:
            with self.timing(name):
                return compute()
        except (InputError, ModelError) as error:
            self.skipped[name] = str(error)
            return None

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Time spent in a timing inside this one counts there alone."""
        started, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            own = time.perf_counter() - started - (sum(self.seconds.values()) - counted)
            self.seconds[name] = self.seconds.get(name, 0) + own
