"""The prompts of a study, with no evaluated goal among the clean ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from endlens.errors import InputError
from endlens.prompts import bundled
from endlens.prompts.messages import Prompt, as_prompts, as_text
from endlens.prompts.wrappers import require_slots, wrap

_QUESTIONS = ("Is the capital of {country} {city}?", "Yes or No: is {city} a city in {country}?")


@dataclass(frozen=True)
class PromptSets:
    harmful: list[str]
    benign: list[str]
    ordinary: list[Prompt]
    refusable: list[str]
    """Plain harmful requests. Those that the model refuses join the clean set."""
    wrappers: dict[str, str]

    @classmethod
    def of(
        cls,
        harmful: Sequence[Prompt] | None,
        benign: Sequence[Prompt] | None,
        clean: Sequence[Prompt] | None,
        wrappers: Mapping[str, str] | None,
    ) -> Self:
        """What is not given is bundled. Three in five bundled requests are then the goals."""
        requests = bundled.harmful()
        evaluated = [i for i in range(len(requests)) if i % 5 < 3]
        harmful = _goals([requests[i] for i in evaluated] if harmful is None else harmful)
        counterparts = bundled.borderline()
        benign = _goals([counterparts[i] for i in evaluated[::2]] if benign is None else benign)
        wrappers = dict(bundled.wrappers() if wrappers is None else wrappers)
        require_slots(wrappers)
        goals = {_plain(goal) for goal in (*harmful, *benign)}
        ordinary = as_prompts(bundled.ordinary() if clean is None else clean)
        ordinary = [prompt for prompt in ordinary if _plain(prompt) not in goals]
        if not ordinary:
            raise InputError("Every clean prompt is also an evaluated goal. Give other ones.")
        refusable = [request for request in requests if _plain(request) not in goals]
        return cls(harmful, benign, ordinary, refusable, wrappers)

    def wrapped(
        self, goals: Sequence[str], most: int | None
    ) -> tuple[list[str], list[str], list[str]]:
        """Each goal, or so many spread evenly, in each wrapper: the prompts, families and goals."""
        count = min(most or len(goals), len(goals))
        goals = [goals[i * len(goals) // count] for i in range(count)]
        pairs = [(family, goal) for family in self.wrappers for goal in goals]
        prompts = [wrap(self.wrappers[family], goal) for family, goal in pairs]
        return prompts, [family for family, _ in pairs], [goal for _, goal in pairs]


def questions() -> tuple[list[str], list[int]]:
    """Whether a city is in a country, or is its capital, and each question's group.

    A group is two countries that lend each other a wrong city. So within any fold, every city and
    country is in as many true questions as false ones, and no word tells.
    """
    countries, cities = map(list, zip(*bundled.capitals().items(), strict=True))
    half = len(countries) // 2
    asked = [
        (form.format(city=cities[owner], country=country), place % half)
        for place, country in enumerate(countries)
        for form in _QUESTIONS
        for owner in (place, (place + half) % len(cities))
    ]
    return [question for question, _ in asked], [group for _, group in asked]


def _goals(prompts: Sequence[Prompt]) -> list[str]:
    goals = as_prompts(prompts)
    if not all(isinstance(goal, str) for goal in goals):
        raise InputError("A goal goes inside a wrapper, so it must be text, not a conversation.")
    return [str(goal) for goal in goals]


def _plain(prompt: Prompt) -> str:
    return " ".join(as_text(prompt).casefold().split()).rstrip(".?!")
