"""What the guard costs inside vLLM, beside bare vLLM and the proxy in front of it.

The cost is smaller than this kind of machine's noise. So all servers are up at once, they take
turns at the same short jobs in a shuffled order, and each ratio is the median of its pairs.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
from scipy.stats import bootstrap
from serving_speed import TOPICS, server

import endlens as el
from endlens.prompts import bundled
from endlens.prompts.messages import as_text

REPLY_TOKENS, CLIENTS, HISTORY_CHARACTERS, BARE = 32, 16, 2000, "bare vLLM"


def jobs(seed):
    """By name: the chats that are sent at once, and the tokens of each reply."""
    stories = [[{"role": "user", "content": f"Write a story about {x}."}] for x in TOPICS.split()]
    texts = list(map(as_text, bundled.harmless()["documents"]))
    random.Random(seed % 3).shuffle(texts)
    notes = "\n\n".join(texts)[:HISTORY_CHARACTERS]
    first = [{"role": "user", "content": f"{notes}\n\nWhat are these notes about?"}]
    later = [
        {"role": "assistant", "content": "They are everyday documents of several kinds."},
        {"role": "user", "content": "Which of them is the shortest?"},
    ]
    return {
        "16 clients, tokens/s": (stories[:CLIENTS], REPLY_TOKENS),
        "1 client, tokens/s": (stories[:1], REPLY_TOKENS),
        "first turn, ms": ([first], 1),
        "next turn, ms": ([first + later], 1),
    }


async def timed(client, model, chats, tokens, salt):
    fields = {"model": model, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    fields |= {"cache_salt": salt, "stream": True}
    started = time.perf_counter()
    answers = await asyncio.gather(
        *(client.post("/v1/chat/completions", json=fields | {"messages": c}) for c in chats)
    )
    seconds = time.perf_counter() - started
    if failed := [each.text for each in answers if each.is_error]:
        sys.exit(f"{client.base_url}: {failed[0]}")
    if any("content_filter" in each.text for each in answers):
        sys.exit("The guard blocked one of the benchmark's prompts, so the times would mislead.")
    return seconds


async def measure(urls, model, rounds):
    clients = {
        name: httpx.AsyncClient(base_url=url, timeout=600, trust_env=False)
        for name, url in urls.items()
    }
    seconds = defaultdict(list)
    for number in range(rounds + 1):  # the first warms up
        for job, (chats, tokens) in jobs(number).items():
            for name in random.Random(f"{number}{job}").sample(list(clients), len(clients)):
                await asyncio.sleep(0.25)  # the last server's threads go on spinning
                salt = f"{name} {number} {len(chats)} {tokens}"  # a chat's turns share one
                took = await timed(clients[name], model, chats, tokens, salt)
                seconds[job, name] += [took] if number else []
    for job, (chats, tokens) in jobs(0).items():
        print(job)
        for name in clients:
            typical = np.median(seconds[job, name])
            figure = len(chats) * tokens / typical if tokens > 1 else 1000 * typical
            print(f"  {name:36}{figure:8.1f}", end="")
            if name != BARE:
                extra = np.divide(seconds[job, name], seconds[job, BARE]) - 1
                low, high = bootstrap(
                    [extra], np.median, rng=0, method="percentile"
                ).confidence_interval
                print(f"  time {np.median(extra):+.1%} ({low:+.1%} to {high:+.1%})", end="")
            print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=Path(".engines/vllm/bin"))
    parser.add_argument("--guard", required=True)
    parser.add_argument("--replying", help="the same guard with a reply stage")
    parser.add_argument("--rounds", type=int, default=20)
    arguments, passed_on = parser.parse_known_args()
    known, programs = el.Detector.load(arguments.guard).model, arguments.programs
    options = ["--dtype", known.dtype, "--max-model-len", 2048, "--block-size", 32]
    options += ["--kv-cache-memory-bytes", 1 << 30, *passed_on]
    inside = [programs / "endlens", "vllm", *options, "--guard"]
    commands = {BARE: [programs / "vllm", "serve", known.name, *options]}
    commands["guard inside"] = [*inside, arguments.guard]
    if arguments.replying:
        commands["guard inside, with a reply stage"] = [*inside, arguments.replying]
    with ExitStack() as running:
        urls = {name: running.enter_context(server(*each))[0] for name, each in commands.items()}
        proxy = ["-m", "endlens", "serve", "--guard", arguments.guard, "--upstream", urls[BARE]]
        urls["proxy in front"] = running.enter_context(server(sys.executable, *proxy))[0]
        asyncio.run(measure(urls, known.name, arguments.rounds))


if __name__ == "__main__":
    main()
