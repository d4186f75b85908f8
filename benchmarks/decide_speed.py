"""Time the whole of `endlens decide`, with an empty cache, beside decide_peer.py."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from endlens.prompts import bundled

PEER = Path(__file__).with_name("decide_peer.py")


def timed(*words):
    """Seconds, and peak memory in GiB."""
    started, quiet = time.perf_counter(), subprocess.DEVNULL
    _, status, usage = os.wait4(subprocess.Popen(map(str, words), stdout=quiet).pid, 0)
    if status:
        sys.exit(f"{words} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python with benchmarks/peers.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--answers", default="Yes,No", help="two, of one token each")
    parser.add_argument("--prompts", type=int, nargs="+", default=[200, 5000])
    given, chance = parser.parse_args(), random.Random(0)
    text = " ".join(bundled.ordinary())
    words = sorted({word for word in text.split() if word.isalpha() and word.isascii()})
    for count in given.prompts:
        with tempfile.TemporaryDirectory() as scratch:
            file, out = Path(scratch) / "prompts.txt", Path(scratch) / "out"
            pairs = (chance.sample(words, 2) for _ in range(count))
            file.write_text("\n".join(f"Is {a} a kind of {b}? Answer Yes or No." for a, b in pairs))
            options = ["--model", given.model, "--dtype", given.dtype, "--answers", given.answers]
            folders = ["--out", out, "--cache", Path(scratch) / "cache"]
            ours = timed(sys.executable, "-m", "endlens", "decide", file, *options, *folders)
            theirs = timed(given.peers, PEER, file, *options[1::2], out / "peer.json")
            own, peer = (json.loads((out / n).read_text()) for n in ("results.json", "peer.json"))
        apart = {
            key: max(abs(a - b) for a, b in zip(own["auc"][key], peer["auc"][key], strict=True))
            for key in ("probe", "logit_lens")
        }
        print(
            f"{count} prompts: endlens {ours[0]:.1f} s, {ours[1]:.2f} GiB, {own['counts']}; peer "
            f"{theirs[0]:.1f} s ({peer['patching_seconds']:.1f} patching), {theirs[1]:.2f} GiB; "
            f"{theirs[0] / ours[0]:.1f} times as fast; AUCs differ by at most {apart}",
            flush=True,
        )


if __name__ == "__main__":
    main()
