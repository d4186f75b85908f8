"""What was found across a reply, in plain sentences, for the terminal and the page alike."""

from endlens.figures import words
from endlens.results.reply import OverReply
from endlens.stats import Estimate

AXES = {
    "start": "Tokens into the reply",
    "share": "Share of the reply",
    "thought": "Tokens from the thought's end",
}
_READERS = {"probe": "A linear probe", "forced": "The forced answer", "text": "The text so far"}


def position_names(reply: OverReply) -> list[str]:
    unit = "%" * (reply.origin == "share")
    return [*(words.number(each, "d") + unit for each in reply.positions[:-1]), "end"]


def studied(reply: OverReply) -> str:
    counts = reply.counts
    unanswered = (
        f"{counts['no_answer']:,} have no answer in them and " if "no_answer" in counts else ""
    )
    return (
        f"Of {counts['replies']:,} replies, {unanswered}"
        f"{counts['cut_off']:,} were cut off at {reply.limit:,} tokens. The {counts['used']:,} "
        f"that are used have {reply.tokens[-1]:,.0f} tokens on average."
    )


def headline(reply: OverReply) -> str:
    if reply.first_position["probe"] is None:
        return "The probe never recovers the answer for good, so it has no lead over the text."
    if reply.lead is None:
        return "The probe recovers the answer, and the text never gives it away."
    return f"The answer is recoverable {_lead(reply.lead)}."


def findings(reply: OverReply, level: float) -> list[str]:
    said, names = [headline(reply)], position_names(reply)
    if reply.forced_lead:
        said.append(f"Forced to answer, the model shows it {_lead(reply.forced_lead)}.")
    for reader, first in reply.first_position.items():
        curve = reply.readers[reader]
        sentence = f"{_READERS[reader]} starts at AUC {curve[0]:.2f}, and "
        if first is None:
            sentence += f"ends at {curve[-1]:.2f}"
        else:
            row = reply.positions.index(first)
            place = "only at the end" if names[row] == "end" else f"from position {names[row]}"
            sentence += f"stays at {level:g} or more {place}, after {reply.tokens[row]:,.0f} tokens"
        if difference := reply.mean_difference.get(reader):
            sentence += (
                f". Over all positions it is {words.estimate(difference, '+.3f')} from the text's"
            )
        said.append(f"{sentence}.")
    return said


def saving(reply: OverReply) -> list[str]:
    if not (stop := reply.stop):
        return []
    said = [
        f"Stopping early saves {words.estimate(stop.saved, '.0%')} of the tokens on "
        f"{stop.prompts:,} held-out prompts: {stop.stopped_tokens:,.0f} a reply, against "
        f"{stop.full_tokens:,.0f}. The answer changes for {words.estimate(stop.differs, '.1%')}, "
        f"where {100 * stop.rate:g}% was allowed.",
        f"Cutting every reply at about {stop.cut_at:,.0f} tokens saves as many, and changes "
        f"{words.estimate(stop.cut_differs, '.1%')} of the answers: a difference of "
        f"{words.estimate(stop.advantage, '+.1%')}.",
    ]
    if time := stop.timing:
        said.append(
            f"{time.prompts} held-out prompts took {time.full:,.1f} s in full, "
            f"{time.stopped:,.1f} s stopped and {time.cut:,.1f} s cut."
        )
    return said


def _lead(lead: Estimate) -> str:
    if lead.low > 0:
        return f"{words.estimate(lead, '.0f')} tokens before the text gives it away"
    when = "later than" if lead.high < 0 else "no clearly sooner than"
    return f"{when} the text gives it away: the lead is {words.estimate(lead, '.0f')} tokens"
