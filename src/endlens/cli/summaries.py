"""A decision or a new detector, as the terminal shows it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from endlens.cli.terminal import show, show_table

if TYPE_CHECKING:
    from endlens.fitting import Detector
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


def show_detector(detector: "Detector", places: Sequence[str], traffic: str) -> None:
    stage, layers = detector.calibration, ", ".join(map(str, detector.scorer.layers))
    show(
        f"{detector.scorer.name} at layers {layers}: it needs {detector.blocks} of "
        f"{detector.model.depth} blocks."
    )
    if stage.rule != "recall":
        rule = f"--fpr {stage.fpr:g}"
    elif detector.recall:
        rule = f"--recall {stage.recall_goal:g}, since --fpr alone would put it lower"
    else:
        rule = "the guard's own floor"
    show(f"Threshold {stage.threshold:.3f}, set by {rule}.")
    show(
        f"False alarms on messages like the {stage.count:,} held out of {traffic}: at most "
        f"{stage.false_alarms:.2%} (95% interval)."
    )
    if recall := detector.recall:
        show(f"Recall on held-out harmful requests: {recall:.1%}.")
    if alike := detector.look_alike_rate:
        show(f"Flagged of the bundled requests' harmless twins: {alike:.1%}.")
    for name, caught in detector.policy_recall.items():
        show(f"Recall on held-out examples of the policy {name}: {caught:.1%}.")
    if replies := detector.reply_calibration:
        show(
            f"Replies: threshold {replies.threshold:.3f}, from {replies.count:,} held-out replies. "
            f"False alarms on traffic like them: at most {replies.false_alarms:.2%}."
        )
    if detector.suspects:
        worst = stage.false_alarms.value + stage.set_aside / (stage.count + 1)
        show(
            "The messages below look like what the guard should block, and were not counted as "
            "clean. The rate above holds if that is right. If all of them are clean, it is at "
            f"most {worst:.2%}."
        )
        for each in sorted(detector.suspects, key=lambda each: each.index):
            message = f", message {each.message}" if each.message else ""
            place = places[each.index] if places else f"prompt {each.index + 1}"
            show(f"  {place}{message}: score {each.score:.2f}")
