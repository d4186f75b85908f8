"""What the front end, the scheduler and the worker tell one another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, TypeAdapter

from endlens.scoring import Extent, Finding

KEY = "endlens"
"""Our name in each of vLLM's dictionaries, and the stop reason of a request that we end."""


@dataclass(frozen=True)
class Mark:
    """It travels as bytes, which no JSON body can hold, so a sender can't forge one."""

    purpose: Literal["reply", "screening", "reference"]
    ticket: int = 0
    extents: tuple[Extent, ...] = ()
    gates: tuple[int, ...] = ()
    """The extents whose flag ends the request."""
    limit: int | None = None
    """For a reply that is scored. One more token is asked for, to get the state of the last."""
    monitor: bool = False
    is_fresh: bool = False
    """Whether it goes without the prefix cache."""


@dataclass(frozen=True)
class Report:
    ticket: int
    findings: tuple[Finding, ...] | None = None
    """Of the prompt."""
    reply: Finding | None = None
    window: tuple[int, ...] = ()
    """The tokens that flagged the reply."""
    fault: str | None = None
    is_cache_miss: bool = False
    """vLLM had cached a prefix whose scores are gone, so the prompt must be read whole."""


_EXACT = ConfigDict(ser_json_inf_nan="constants")
MARKS = TypeAdapter(tuple[Mark], config=_EXACT)
REPORTS = TypeAdapter(list[Report], config=_EXACT)


@dataclass(frozen=True)
class Order:
    """For the worker, with each step."""

    step: int
    is_due: bool
    """Whether to score now. States that no verdict waits for are scored many steps at a time."""
    wants_states: bool = False


@dataclass(frozen=True)
class Delivery:
    guard: str
    """The digest of the worker's guard."""
    places: Mapping[int, Mapping[str, tuple[int, int]]]
    """By step and request, where its rows lie."""
    rows: NDArray[np.float32]
    states: NDArray[np.float32]
    """Of the deepest layer, if they were asked for."""
