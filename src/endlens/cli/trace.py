"""endlens trace"""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from endlens import writing
from endlens.cli import options
from endlens.cli.terminal import say
from endlens.prompts.files import read_rows


def trace(
    file: Annotated[str, Argument(help="Prompts, or - for standard input.")],
    model: options.ModelName,
    out: Annotated[Path, Option(help="The folder to write, or to finish.")],
    layers: options.Layers = None,
    positions: Literal["last", "user", "all", "reply"] = "last",
    sublayers: Annotated[
        bool, Option("--sublayers", help="Also keep the states between mixer and MLP.")
    ] = False,
    reply_tokens: Annotated[
        int, Option(min=1, help="With --positions reply, the most to generate.")
    ] = 64,
    temperature: options.Temperature = 0.0,
    seed: options.Seed = 0,
    thinking: options.Thinking = False,
    raw: options.Raw = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    revision: options.Revision = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    trust_remote_code: options.RemoteCode = False,
) -> None:
    """Write states to disk, in shards. After any failure, the same command resumes."""
    options.require_with("--workers", workers, "--ray", ray)
    rows, kept = read_rows(file, column, encoding), options.parse_layers(layers)
    writing.require_writable(out / "manifest.json")

    from endlens.cluster import Cluster
    from endlens.model import Model
    from endlens.study.tracing import Plan, TraceOptions, options_for
    from endlens.trace.store import Store

    cluster = Cluster(ray, workers) if ray else None
    loaded = options.load_model(model, revision, dtype, device, trust_remote_code, thinking)
    plain = TraceOptions(sublayers, kept, positions, not raw)
    wanted = options_for(loaded, plain, reply_tokens, temperature, seed)
    with options.naming_places(rows):
        plan = Plan.of(loaded, (row.prompt for row in rows), wanted, partial(Store.create, out))
    if done := plan.store.shards - len(plan.missing):
        say(f"{done} of {plan.store.shards} shards are there already.")
    if cluster:
        same = loaded.identity
        del loaded  # the workers need the memory
        cluster.trace(
            plan, lambda: Model.load_as(same, device=device, trust_remote_code=trust_remote_code)
        )
    else:
        plan.run(loaded)
    say(f"Wrote {len(rows):,} prompts in {plan.store.shards} shards to {out}")
