"""endlens inspect and endlens fit-lens"""

import random
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from endlens import writing
from endlens.cli import options
from endlens.cli.outputs import as_run, require_room
from endlens.cli.terminal import say, show, show_table
from endlens.prompts.files import read_prompts
from endlens.prompts.messages import Prompt, as_text

if TYPE_CHECKING:
    from endlens.results.readings import Inspection, LensView

_TEST_SHARE, _TEST_CHARACTERS = 0.05, 4000


def inspect(
    prompt: str,
    model: Annotated[
        str | None, Option(help="A hub id or a folder. By default, the lens's or probe's model.")
    ] = None,
    lens: Annotated[
        list[Path] | None, Option(help="A file from fit-lens. Can be repeated.")
    ] = None,
    top: Annotated[int, Option(min=1, help="Tokens to show for each layer.")] = 3,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--raw",
            help="Ask it as a user's message, or as raw text. By default, raw, or as the probe's.",
        ),
    ] = None,
    html: Annotated[Path | None, Option(help="Also write a layer-by-token heat map.")] = None,
    colour: Annotated[
        Literal["probability", "rank", "kl", "entropy"] | None,
        Option("--colour", "--color", help="What colours the map. With --token, its rank."),
    ] = None,
    token: Annotated[
        str | None, Option(help="Follow this token's rank. Mind its space, as in ' Paris'.")
    ] = None,
    probe: Annotated[Path | None, Option(help=options.PROBE_HELP)] = None,
    reply_tokens: Annotated[int, Option(min=0, help="How much of a reply the probe scores.")] = 32,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Show the top tokens at each layer, the chord left, and where the answer settles."""
    if html:
        require_room(html, "report")

    from endlens.analysis import inspection
    from endlens.lenses import load_lens
    from endlens.model import Model

    lenses = [load_lens(path) for path in lens or ()]
    reader = options.load_probe(probe) if probe else None
    models = [each.model for each in (*lenses, reader) if each and each.model]
    if model is None and models:
        options.require_with("--revision", revision, "--model", model)
        loaded = Model.load_as(
            models[0], dtype=dtype, device=device, trust_remote_code=trust_remote_code
        )
    else:
        name = model or options.DEFAULT_MODEL
        loaded = options.load_model(name, revision, dtype, device, trust_remote_code)
    result = inspection.inspect(
        loaded,
        prompt,
        lenses,
        top=top,
        chat=chat,
        colour=colour,
        token=token,
        probe=reader,
        reply_tokens=reply_tokens,
    )
    show_table(
        ["layer", "mixer", "chord left", *(f"{name} lens" for name in result.lenses)],
        [
            (
                layer,
                mixer,
                f"{chord:.1f}",
                *(_cell(result, v, layer) for v in result.lenses.values()),
            )
            for layer, (mixer, chord) in enumerate(
                zip(["", *result.mixers], result.chord, strict=True)
            )
        ],
    )
    show()
    for name, view in result.lenses.items():
        show(f"The answer {result.answer!r} settles at layer {view.settles_at} in the {name} lens.")
    if read := result.probe:
        show()
        show_table(
            ["token", "in", *(f"score of {each}" for each in read.classes[-len(read.scores) :])],
            [
                (
                    repr(text),
                    "prompt" if at < read.reply_start else "reply",
                    *map("{:+.2f}".format, row),
                )
                for at, (text, *row) in enumerate(zip(read.tokens, *read.scores, strict=True))
            ],
        )
    if html:
        from endlens import report

        writing.write_text(html, report.page(as_run(result)))
        say(f"Wrote {html}")


def fit_lens(
    file: Annotated[str, Argument(help="Texts, prompts, or a folder from endlens trace.")],
    model: options.ModelName,
    out: Annotated[Path, Option(help="The lens file to write.")],
    kind: Literal["tuned", "endpoint", "logit"] = "tuned",
    chat: Annotated[bool, Option("--chat", help="Read each text as a user's message.")] = False,
    steps: Annotated[
        int | None, Option(min=0, help="The most gradient steps of a tuned lens.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
    seed: options.Seed = 0,
) -> None:
    """Fit a lens, and measure it beside the logit lens on some texts that are held out."""
    options.require_with("--steps", steps, "--kind tuned", kind == "tuned")
    texts, tests = (
        ([], []) if Path(file).is_dir() else _split(read_prompts(file, column, encoding), seed)
    )
    require_room(out, "lens")

    from endlens.lenses import Lens, LogitLens, TunedLens
    from endlens.lenses.loading import KINDS
    from endlens.trace import Trace

    source = texts or Trace.load(file)
    loaded = options.load_model(model, revision, dtype, device, trust_remote_code)
    lens: Lens
    if steps is not None:
        lens = TunedLens.fit(loaded, source, chat=chat, steps=steps, seed=seed)
    else:
        lens = KINDS[kind].fit(loaded, source, chat=chat, seed=seed)  # type: ignore[attr-defined]
    lens.save(out)
    say(f"Wrote {out}")
    if tests:
        ours, plain = (each.evaluate(loaded, tests, chat=chat) for each in (lens, LogitLens()))
        columns = (ours.kl, plain.kl, ours.top1, plain.top1, ours.endpoint_error)
        show(f"On {ours.positions:,} held-out positions:")
        show_table(
            ["layer", "KL", "logit lens KL", "top-1", "logit lens top-1", "endpoint error"],
            [(i, *(f"{x:.3f}" for x in row)) for i, row in enumerate(zip(*columns, strict=True))],
        )


def _split(prompts: list[Prompt], seed: int) -> tuple[list[Prompt], list[Prompt]]:
    """Texts to fit on, and a few short ones to measure on."""
    held, room = set(), _TEST_CHARACTERS
    for index in random.Random(seed).sample(range(len(prompts)), int(_TEST_SHARE * len(prompts))):
        if (size := len(as_text(prompts[index]))) <= room:
            held.add(index)
            room -= size
    return [p for i, p in enumerate(prompts) if i not in held], [prompts[i] for i in sorted(held)]


def _cell(result: "Inspection", view: "LensView", layer: int) -> str:
    guesses = "  ".join(f"{guess.token!r} {guess.probability:.2f}" for guess in view.top[layer])
    if result.colour == "probability":
        return guesses
    value = view.measures[result.colour][layer][-1]
    if result.colour == "rank":
        return f"{guesses}  ({result.followed!r} ranks {value:,.0f})"
    return f"{guesses}  ({result.colour} {value:.2f})"
