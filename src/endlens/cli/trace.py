"""endlens trace"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from endlens import artifacts
from endlens.cli import options
from endlens.cli.terminal import say
from endlens.prompts.files import read_prompts


def trace(
    file: Annotated[str, Argument(help="Prompts, or - for standard input.")],
    model: options.ModelName,
    out: Annotated[Path, Option(help="The folder to write, or to finish.")],
    layers: options.Layers = None,
    positions: Literal["last", "user", "all"] = "last",
    sublayers: Annotated[
        bool, Option("--sublayers", help="Also keep the states between mixer and MLP.")
    ] = False,
    raw: options.Raw = False,
    column: options.Column = None,
    ray: options.Ray = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Write states to disk, in shards. After any failure, the same command resumes."""
    prompts, kept = read_prompts(file, column), options.parse_layers(layers)
    artifacts.require_writable(out / "manifest.json")

    from endlens.study.tracing import Plan, TraceOptions

    loaded = options.load_model(model, revision, dtype, device, trust_remote_code)
    plan = Plan.of(loaded, prompts, out, TraceOptions(sublayers, kept, positions, not raw))
    if done := plan.store.shards - len(plan.missing):
        say(f"{done} of {plan.store.shards} shards are there already.")
    plan.run(loaded)
    say(f"Wrote {len(prompts):,} prompts in {plan.store.shards} shards to {out}")
