"""Replies kept only where they will be read, with what the model would answer there."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from endlens.analysis.positions import Checkpoints, positions_of, rows_at
from endlens.model import Forced, Model, Taps, Writing, with_forced_answers
from endlens.results.reply import Origin
from endlens.study.tracing import Finished, ReplyOptions


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(ReplyOptions):
    origin: Origin
    answers: Sequence[str]
    cue: str

    def counted_rows(self, tokens: int) -> float:
        return len(positions_of(self.origin, self.limit))

    def finished(self, model: Model, writings: list[Writing], taps: Taps) -> Finished:
        if not self.answers:
            with closing(super().finished(model, writings, taps)) as plain:
                for writing, _ in plain:
                    yield writing, _thinned(writing, Forced(self._rows(writing), [], []))
            return
        asked = with_forced_answers(model, writings, taps, self.cue, self.answers, self._rows)
        with closing(asked):
            for writing, forced in asked:
                yield writing, _thinned(writing, forced)

    def _rows(self, writing: Writing) -> list[int]:
        """Those of the map, and those from the start, which a stop rule can know as it goes."""
        origins: list[Origin] = [self.origin, "start"]
        rows = (rows_at(each, self.limit, writing.length, writing.thought_end) for each in origins)
        return sorted({int(row) for each in rows for row in each})


def _thinned(writing: Writing, forced: Forced) -> dict[str, Any]:
    writing.keep_only(forced.rows)
    characters = [len(writing.text(row)) for row in forced.rows]
    return {"checkpoints": asdict(Checkpoints(characters=characters, **vars(forced)))}
