"""endlens patch and endlens nudge"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from endlens.cli import options, outputs
from endlens.cli.terminal import show
from endlens.errors import InputError
from endlens.prompts.classes import answers_by_class
from endlens.prompts.files import read_rows


def patch(
    prompts: Annotated[
        list[str],
        Argument(metavar="SOURCE TARGET...", help="Pairs of prompts, each of as many tokens."),
    ],
    model: options.ModelName,
    out: options.ReportOut,
    answers: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="The source's and the target's. By default, each one's likeliest next token.",
        ),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Ask each as a user's message.")] = False,
    last_tokens: Annotated[int, Option(min=1, help="The most positions to patch.")] = 64,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Map where two prompts' answers part, over position, layer and sublayer."""
    if len(prompts) % 2:
        raise InputError("Give prompts in pairs, each in quotes: a source, and then its target.")
    words = None if answers is None else options.listed(answers)
    outputs.require_folder(out)

    from endlens import figures
    from endlens.analysis.patching_map import patching_map

    loaded = options.load_model(model, revision, dtype, device, trust_remote_code)
    pairs = zip(prompts[::2], prompts[1::2], strict=True)
    found = patching_map(loaded, pairs, words, last_tokens=last_tokens, chat=chat, seed=seed)
    outputs.write_folder(found, out)
    for line in (*found.notes, *(chart.caption for chart in figures.charts_of(found))):
        show(line)


def nudge(
    file: Annotated[str, Argument(help="Prompts, or - for standard input.")],
    probe: Annotated[Path, Option(help=options.PROBE_HELP)],
    out: options.ReportOut,
    answers: Annotated[
        str | None,
        Option(metavar="A,B,...", help="As for decide. By default, the probe's own."),
    ] = None,
    toward: Annotated[
        str | None, Option(metavar="CLASS", help="Whose direction. By default, the last class's.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    chat: Annotated[
        bool | None,
        Option("--chat/--raw", help="Use the chat template, or not. By default, as the probe did."),
    ] = None,
    model: Annotated[
        str | None, Option("--model", help="Where the probe's model is, if it has moved.")
    ] = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Measure the output's response to steps along a probe's direction, beside random ones."""
    rows = read_rows(file, column, encoding)
    words = None if answers is None else options.listed(answers)
    outputs.require_folder(out, [probe])

    from endlens import figures
    from endlens.analysis.directions import direction_response
    from endlens.model import Model

    reader = options.load_probe(probe)
    named = None if words is None else answers_by_class(words, reader.classes)
    by_name = {str(each).casefold(): each for each in reader.classes}
    loaded = Model.load_as(reader.model, model, device=device, trust_remote_code=trust_remote_code)
    with options.naming_places(rows):
        found = direction_response(
            loaded,
            reader,
            [row.prompt for row in rows],
            named,
            toward=None if toward is None else by_name.get(toward.casefold(), toward),
            chat=chat,
            seed=seed,
        )
    outputs.write_folder(found, out)
    show(figures.charts_of(found)[0].caption)
