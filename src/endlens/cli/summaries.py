"""A decision as the terminal shows it."""

from typing import TYPE_CHECKING

from endlens.cli.terminal import show, show_table

if TYPE_CHECKING:
    from endlens.results.outcomes import DecisionGap
    from endlens.results.reply import OverReply


def show_decision(found: "DecisionGap") -> None:
    from endlens.figures import findings, words

    if found.reply:
        _show_replies(found.reply, found.level)
    for line in (*(f"Warning: {note}" for note in found.notes), findings.studied(found)):
        show(line)
        show()
    for line in findings.findings(found):
        show(line)
    show()
    show_table(
        ["Class", "Prompts", "Model chose it", "Model agrees", "Recoverable", "Readable"],
        [
            (
                findings.class_name(name),
                each.prompts,
                each.chosen,
                words.estimate(each.agreement, ".0%"),
                *(findings.layer(each.layers[key]) for key in ("probe", "logit_lens")),
            )
            for name, each in zip(found.classes, found.by_class, strict=True)
        ],
    )


def _show_replies(reply: "OverReply", level: float) -> None:
    from endlens.figures import reply_findings as said
    from endlens.figures import words

    warnings = [f"Warning: {note}" for note in reply.notes]
    for line in (*warnings, said.studied(reply), *said.findings(reply, level), *said.saving(reply)):
        show(line)
    show()
    show_table(
        [said.AXES[reply.origin], "Replies going on", *map(words.label, reply.readers)],
        [
            (name, reply.running[row], *(f"{curve[row]:.2f}" for curve in reply.readers.values()))
            for row, name in enumerate(said.position_names(reply))
        ],
    )
    show()
    show("Before the reply, at the prompt's last token:")
    show()
