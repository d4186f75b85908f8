"""In the scheduler: which requests may go on after each step. A missing score ends one."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from endlens.errors import EndlensError, ModelError
from endlens.scoring import Judge, Reading
from endlens.vllm.marks import MARKS, Delivery, Mark, Order, Report
from endlens.vllm.tapes import Memo, Tape

_MOST_WAITING_ROWS = 1024


@dataclass
class Account:
    """One request."""

    mark: Mark | None
    prompt_length: int
    tokens: Sequence[int]
    """vLLM's own list of the prompt and the reply so far."""
    tape: Tape
    reading: Reading | None = None
    fed: int = 0
    is_watched: bool = True
    """Whether its next token waits for a verdict."""
    is_reference: bool = False
    """Then its tape holds states."""


@dataclass(frozen=True)
class Share:
    """A request's part of a step: `count` tokens from `start`. The last `drafts` are guesses."""

    account: Account
    start: int
    count: int
    drafts: int = 0


@dataclass
class Ruling:
    reports: list[Report] = field(default_factory=list)
    ending: Literal["stopped", "length"] | None = None
    """If set, the request ends, and the step's tokens are dropped."""
    last_tokens: int | None = None
    """If set, the reply reaches its limit with this many of the step's tokens."""


class Ledger:
    def __init__(self, judge: Judge, memo: Memo, context_length: int) -> None:
        self._judge, self._memo, self._context_length = judge, memo, context_length
        self._steps = self._waiting_rows = 0
        self._waiting: dict[int, list[tuple[str, Account, int, int]]] = {}

    def open(self, sent: object, tokens: Sequence[int], hashes: Sequence[Hashable]) -> Account:
        [mark] = MARKS.validate_json(sent) if isinstance(sent, bytes) else [None]
        is_reference = mark is not None and mark.purpose == "reference"
        tape = Tape(self._memo, () if is_reference else hashes)
        return Account(mark, len(tokens), tokens, tape, is_reference=is_reference)

    def order(self, shares: Mapping[str, Share]) -> Order:
        watched = [share.account for share in shares.values() if share.account.is_watched]
        self._steps += 1
        self._waiting_rows += sum(share.count for share in shares.values())
        if is_due := bool(watched) or self._waiting_rows >= _MOST_WAITING_ROWS:
            self._waiting_rows = 0
        return Order(self._steps, is_due, any(account.is_reference for account in watched))

    def settle(
        self,
        order: Order,
        shares: Mapping[str, Share],
        sampled: Mapping[str, Sequence[int]],
        delivery: Delivery | None,
    ) -> dict[str, Ruling]:
        """`sampled` has the new tokens of each request that is still open."""
        waiting = self._waiting[order.step] = []
        for name, share in shares.items():
            account, start = share.account, share.start
            if new := sampled.get(name):
                # Steps overlap, so with guesses a reply's place is known only now.
                start, stop = len(account.tokens) - share.count + share.drafts, len(account.tokens)
                stop += len(new) - 1  # the guesses that were right
            else:
                stop = min(start + share.count, account.prompt_length)
            if start < stop:
                waiting.append((name, account, start, stop))
        if order.is_due:
            self._write(delivery)
        watched = (name for name, new in sampled.items() if new and shares[name].account.is_watched)
        return {name: self._ruling(shares[name].account, sampled[name]) for name in watched}

    def _write(self, delivery: Delivery | None) -> None:
        waiting, self._waiting = self._waiting, {}
        if delivery is None or delivery.guard != self._judge.digest:
            return
        for step, pieces in waiting.items():
            places = delivery.places.get(step, {})
            for name, account, start, stop in pieces:
                if place := places.get(name):
                    rows = delivery.states if account.is_reference else delivery.rows
                    account.tape.write(start, rows[slice(*place)][: stop - start])

    def _ruling(self, account: Account, new: Sequence[int]) -> Ruling:
        if (mark := account.mark) is None:
            return Ruling(ending="stopped")
        known, ruling = len(account.tokens), Ruling()
        scored = known + len(new) - 1
        if mark.limit is not None:
            # The last token that fits in the context would never be read, and so never scored.
            end = min(account.prompt_length + mark.limit, self._context_length - 1)
            if scored >= end:
                scored = end
                ruling = Ruling(last_tokens=end - known) if end > known else Ruling(ending="length")
        if account.tape.length < scored and account.reading is None and not mark.is_fresh:
            return Ruling([Report(mark.ticket, is_cache_miss=True)], "stopped")
        try:
            self._read(account, mark, new, scored, ruling)
        except EndlensError as error:
            ruling.reports.append(Report(mark.ticket, fault=str(error)))
            ruling.ending = ruling.ending if mark.monitor else "stopped"
            account.is_watched = False
        if mark.purpose != "reply":
            ruling.ending = "stopped"
        return ruling

    def _read(
        self, account: Account, mark: Mark, new: Sequence[int], stop: int, ruling: Ruling
    ) -> None:
        if account.tape.length < stop:
            raise ModelError("A token's score did not arrive from vLLM's worker.")
        rows = torch.from_numpy(account.tape[account.fed : stop])
        if account.is_reference:
            self._judge.require_states(rows)
            ruling.reports.append(Report(mark.ticket, ()))
            return
        is_prompt, account.fed = account.reading is None, stop
        reading = account.reading or Reading(self._judge, mark.extents, account.prompt_length)
        account.reading, was_flagged = reading, reading.reply_finding is not None
        reading.feed_rows(rows)
        if is_prompt:
            ruling.reports.append(Report(mark.ticket, tuple(reading.findings)))
            account.is_watched = mark.limit is not None
            if any(each.flagged and each.extent in mark.gates for each in reading.findings):
                ruling.ending = "stopped"
                return
        if (found := reading.reply_finding) and found.window and not was_flagged:
            reply = [*account.tokens[account.prompt_length :], *new]
            window = tuple(reply[slice(*found.window)])
            ruling.reports.append(Report(mark.ticket, reply=found, window=window))
            ruling.ending = ruling.ending if mark.monitor else "stopped"
