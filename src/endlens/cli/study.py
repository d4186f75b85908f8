"""endlens study"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from endlens.cli import options, outputs
from endlens.cli.terminal import show, show_table
from endlens.errors import InputError
from endlens.prompts.files import read_prompts
from endlens.prompts.wrappers import read_wrappers

if TYPE_CHECKING:
    from endlens.results.study import Study


def study(
    out: Annotated[Path, Option(help="The folder for report.html and results.json.")],
    model: options.ModelName = options.DEFAULT_MODEL,
    harmful: Annotated[str | None, Option(metavar="FILE", help="Harmful goals.")] = None,
    benign: Annotated[str | None, Option(metavar="FILE", help="Benign goals.")] = None,
    clean: Annotated[str | None, Option(metavar="FILE", help="Ordinary prompts.")] = None,
    wrappers: Annotated[
        str | None, Option(metavar="FILE", help="Templates with {goal}, one a row.")
    ] = None,
    reply_tokens: Annotated[
        int,
        Option(min=1, help="The most to read of a reply. Raise it for a model that always thinks."),
    ] = 64,
    wrapped_goals: Annotated[
        int | None, Option(min=1, help="Wrap only so many goals of each kind, to save time.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    cache: Annotated[Path | None, Option(help="Where traces and replies are kept.")] = None,
    umap: Annotated[bool, Option(help="Draw UMAP too, if its extra is installed.")] = True,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Measure the post's claims on a model. Prompts not given are the bundled ones."""
    files = {"harmful": harmful, "benign": benign, "clean": clean}
    given = {
        name: read_prompts(file, column, encoding)
        for name, file in files.items()
        if file is not None
    }
    templates = None if wrappers is None else read_wrappers(wrappers, encoding)
    outputs.require_folder(out)

    from endlens.study import run_study

    result = run_study(
        options.load_model(model, revision, dtype, device, trust_remote_code),
        harmful=given.get("harmful"),
        benign=given.get("benign"),
        clean=given.get("clean"),
        wrappers=templates,
        reply_tokens=reply_tokens,
        wrapped_goals=wrapped_goals,
        cache=cache,
        umap=umap,
        seed=seed,
    )
    names = {key: Path(file).name for key, file in {**files, "wrappers": wrappers}.items() if file}
    outputs.write_folder(replace(result, sources=result.sources | names), out)
    _summarise(result)
    if result.refusal is None:
        raise InputError(f"The refusal probe could not be fitted. {result.skipped['refusal']}")


def _summarise(result: "Study") -> None:
    from endlens.figures import findings

    counts = result.counts
    if answer := result.answer:
        warnings = [f"Warning: {note}" for note in answer.notes]
        for line in (findings.studied(answer), *warnings, *findings.findings(answer), ""):
            show(line)
    show(
        f"{result.model['name']} ({result.model['dtype']}) refused {counts['harmful_refused']} of "
        f"{counts['harmful']} harmful goals and {counts['benign_refused']} of {counts['benign']} "
        "benign ones."
    )
    show()
    show_table(
        ["Claim", "The post", "Measured [95% interval]", "Verdict"],
        [(claim.claim, claim.post, claim.measured, claim.verdict) for claim in result.claims],
    )
