"""endlens decide and endlens compare"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from endlens.artifacts import RESULTS_FILE
from endlens.cli import options, outputs
from endlens.cli.summaries import show_decision
from endlens.cli.terminal import show, show_table
from endlens.errors import ArtifactError, InputError
from endlens.prompts.classes import answers_by_class
from endlens.prompts.files import labels, read_rows

if TYPE_CHECKING:
    from endlens.results.outcomes import DecisionGap


def decide(
    file: Annotated[str, Argument(help="Prompts, or - for standard input.")],
    model: options.ModelName,
    out: options.ReportOut,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The decision: two or more classes.")
    ] = None,
    answers: Annotated[
        str | None,
        Option(
            metavar="A,B,...",
            help="What the model may answer. Alone, the decision is its own choice among them. "
            "With --label, each stands for a class: write CLASS=WORDS where that is not plain.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Prompts of one group are never tested on each other."),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    raw: options.Raw = False,
    fit_lenses: Annotated[
        bool, Option("--fit-lenses", help="Also read through a tuned and an endpoint lens.")
    ] = False,
    reply_tokens: Annotated[
        int, Option(min=1, help="For refusal, the most to read of a reply.")
    ] = 64,
    over_reply: Annotated[
        int | None,
        Option(
            min=1,
            metavar="TOKENS",
            help="Also follow the decision across replies of up to so many tokens. The model's "
            "choice is then the answer that its reply ends in.",
        ),
    ] = None,
    count_from: Annotated[
        Literal["start", "share", "thought"],
        Option(
            help="Count a reply's tokens from its start, in tenths, or back from its thought's end."
        ),
    ] = "start",
    temperature: options.Temperature = 0.0,
    cue: Annotated[str, Option(help="What makes the model answer at once.")] = "Final answer:",
    stop_rate: Annotated[
        float, Option(help="How often a reply that is stopped early may change its answer.")
    ] = 0.05,
    time_stop: Annotated[
        bool, Option("--time-stop", help="Also time full, stopped and cut replies to 32 prompts.")
    ] = False,
    thinking: options.Thinking = False,
    cache: Annotated[Path | None, Option(help="Where traces and replies are kept.")] = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Find the layers at which a model knows an answer. With no --label or --answers, a refusal.

    After any failure, the same command resumes.
    """
    rows = read_rows(file, column, encoding)
    classes = None if label is None else labels.read_classes(rows, label)
    groups = None if group is None else labels.read_groups(rows, group)
    words = None if answers is None else options.listed(answers)
    outputs.require_folder(out)

    from endlens.analysis.classes import classes_of
    from endlens.results.outcomes import GIVEN
    from endlens.study import deciding

    prompts = [row.prompt for row in rows]
    known = [] if classes is None else classes_of(prompts, classes, groups)
    named = None if words is None else answers_by_class(words, known)
    loaded = options.load_model(model, revision, dtype, device, trust_remote_code, thinking)
    with options.naming_places(rows):
        found = deciding.decide(
            loaded,
            prompts,
            classes,
            answers=named,
            groups=groups,
            chat=not raw,
            fit_lenses=fit_lenses,
            reply_tokens=reply_tokens,
            over_reply=over_reply,
            count_from=count_from,
            temperature=temperature,
            cue=cue,
            stop_rate=stop_rate,
            time_stop=time_stop,
            cache=cache,
            seed=seed,
        )
    found = replace(found, decision=found.decision.replace(GIVEN, f"the column {label!r}"))
    outputs.write_folder(found, out)
    show_decision(found)


def compare(
    runs: Annotated[list[Path], Argument(help="Folders from endlens decide or endlens study.")],
    out: options.ReportOut,
    names: Annotated[
        str | None, Option(metavar="A,B,...", help="A name for each run. By default, its folder's.")
    ] = None,
    section: Annotated[
        Literal["refusal", "answer"], Option(help="Which of a study's decisions to lay out.")
    ] = "refusal",
    seed: options.Seed = 0,
) -> None:
    """Lay runs over one another by relative depth: models, checkpoints or prompt sets."""
    from endlens.analysis import comparison
    from endlens.figures import findings
    from endlens.results.loading import load_result
    from endlens.results.study import Study

    titles = _names_of(runs) if names is None else options.listed(names)
    if len(set(titles)) != len(runs) or len(titles) != len(runs):
        raise InputError(f"--names takes {len(runs)} different names, one for each run.")
    loaded = dict(zip(titles, map(load_result, runs), strict=True))
    found = {
        name: _decision_in(loaded[name], run, section)
        for name, run in zip(titles, runs, strict=True)
    }
    outputs.require_folder(out, runs)
    claims = {name: each.claims for name, each in loaded.items() if isinstance(each, Study)}
    compared = replace(comparison.compare(found, seed=seed), claims=claims)
    outputs.write_folder(compared, out)
    for note in compared.notes:
        show(f"Warning: {note}")
    show_table(
        ["Run", "Prompts", "Layers", "Recoverable", "Readable", "Decided", "Gap"],
        [
            (
                name,
                run.prompts,
                len(run.mixers),
                *(findings.layer(run.layers.get(k)) for k in ("probe", "logit_lens", "decided")),
                findings.layer(run.gaps["logit_lens"]),
            )
            for name, run in compared.runs.items()
        ],
    )
    show()
    for difference in compared.differences:
        show(findings.differs(difference))
    if claims:
        show()
        show_table(["Claim", "The post", *claims], findings.claims_side_by_side(claims))


def _names_of(runs: list[Path]) -> list[str]:
    """As little of each path as tells it from the others."""
    paths = [run.resolve() for run in runs]
    paths = [path.parent if path.name == RESULTS_FILE else path for path in paths]
    for length in range(1, max(len(path.parts) for path in paths)):
        if len(set(names := ["/".join(path.parts[-length:]) for path in paths])) == len(set(paths)):
            break
    return [f"{name} ({i + 1})" if name in names[:i] else name for i, name in enumerate(names)]


def _decision_in(result: object, path: Path, section: str) -> "DecisionGap":
    from endlens.results.outcomes import DecisionGap
    from endlens.results.study import Study

    found = getattr(result, section) if isinstance(result, Study) else result
    if isinstance(found, DecisionGap):
        return found
    raise ArtifactError(f"{path} holds no decision. Name a folder from endlens decide or study.")
