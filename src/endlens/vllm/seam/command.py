"""`vllm serve`, through its own parser and entry point."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm.entrypoints.cli.main import main
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from endlens.scoring import Judge
from endlens.server.settings import Settings
from endlens.vllm.marks import KEY
from endlens.vllm.seam.online import SETTINGS, VARIABLE, Layer
from endlens.vllm.startup import guarding_options, one_thread


def run(guard: Path, settings: Settings, trust_system: bool, arguments: Sequence[str]) -> None:
    with one_thread():
        judge, words = Judge.load(guard), ["serve", *arguments]
        has_model = words[1:2] and not words[1].startswith("-")
        if not has_model and "--model" not in (word.partition("=")[0] for word in words):
            words.insert(1, judge.model.name)
        parser = FlexibleArgumentParser(prog="endlens vllm")
        ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
        given = vars(parser.parse_args(words))
        options = guarding_options(guard, judge, given | {"model": given["model_tag"]})
    config = options.pop("additional_config")
    words += [
        word for name, value in options.items() for word in ("--" + name.replace("_", "-"), value)
    ]
    # vLLM takes the dotted form of an option over the whole one, so ours follows the operator's.
    if any(re.match(r"--additional[-_]config\.", word) for word in words):
        words += [f"--additional-config.{KEY}", json.dumps(config[KEY])]
    else:
        words += ["--additional-config", json.dumps(config)]
    sys.argv = ["vllm", *words, "--middleware", f"{Layer.__module__}.{Layer.__name__}"]
    os.environ[VARIABLE] = SETTINGS.dump_json((settings, trust_system)).decode()
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"
    main()
