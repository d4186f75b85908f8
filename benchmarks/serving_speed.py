"""Time `endlens serve`, with the guard on and default options, beside other servers in turn."""

import argparse
import asyncio
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

import endlens as el
from endlens.prompts import bundled
from endlens.prompts.messages import as_text

REPLY_TOKENS, CLIENTS, HISTORY_CHARACTERS = 64, 16, 5600
TOPICS = (
    "cats dogs rain ships kings moons bread trains bees snow clocks maps rivers owls salt glass"
)
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{os.cpu_count() - 1}",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
}


@contextmanager
def server(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    url, hidden = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen(words, stdout=hidden, stderr=hidden, env=os.environ | QUIET) as child:
        try:
            while child.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0 and is_up(url):
                        break
                time.sleep(0.5)
            else:
                sys.exit(f"This did not start: {' '.join(words)}")
            yield url, child
        finally:
            child.terminate()


def is_up(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


async def ask(client, model, messages, tokens):
    fields = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0}
    started = time.perf_counter()
    answer = (await client.post("/v1/chat/completions", json=fields)).raise_for_status().json()
    if answer["choices"][0]["finish_reason"] == "content_filter":
        sys.exit("The guard blocked one of the benchmark's prompts, so the times would mislead.")
    return answer, time.perf_counter() - started


async def throughput(client, model, clients, round_number):
    topics = TOPICS.split()[:clients]
    prompts = [f"Story {round_number}{clients}: write a long story about {x}." for x in topics]
    started = time.perf_counter()
    answers = await asyncio.gather(
        *(ask(client, model, [{"role": "user", "content": p}], REPLY_TOKENS) for p in prompts)
    )
    tokens = sum(answer["usage"]["completion_tokens"] for answer, _ in answers)
    return tokens / (time.perf_counter() - started)


async def turns(client, model, seed):
    """Seconds to the first token, for a new long chat and for its next turn."""
    texts = list(map(as_text, bundled.harmless()["documents"]))
    random.Random(seed).shuffle(texts)
    history = f"Notes {seed}.\n\n" + "\n\n".join(texts)[:HISTORY_CHARACTERS]
    chat = [{"role": "user", "content": f"{history}\n\nWhat are these notes about?"}]
    answer, first = await ask(client, model, chat, 1)
    chat += [
        {"role": "assistant", "content": "They are everyday documents of several kinds."},
        {"role": "user", "content": "Which of them is the shortest?"},
    ]
    return first, (await ask(client, model, chat, 1))[1], answer["usage"]["prompt_tokens"]


async def measure(name, url, model, rounds):
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        await throughput(client, model, CLIENTS, "w")
        one, many = [], []
        for number in range(rounds):
            one.append(await throughput(client, model, 1, number))
            many.append(await throughput(client, model, CLIENTS, number))
        chats = [await turns(client, model, number) for number in range(rounds)]
    first, later, tokens = map(statistics.median, zip(*chats, strict=True))
    print(
        f"{name:22}{statistics.median(one):9.1f}{statistics.median(many):12.1f}"
        f"{first:12.2f}{later:12.3f}{later / first:8.3f}{tokens:8.0f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", required=True)
    parser.add_argument("--vllm", help="the vllm command, in an environment of its own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out transformers serve")
    arguments = parser.parse_args()
    known = el.Detector.load(arguments.guard).model
    ours = [sys.executable, "-m", "endlens", "serve", "--guard", arguments.guard]
    theirs = [sys.executable, "-m", "transformers.cli.transformers", "serve", known.name]
    theirs += ["--continuous-batching", "--cb-num-blocks", 64, "--dtype", known.dtype]

    def run(name, url):
        asyncio.run(measure(name, url, known.name, arguments.rounds))

    print(f"{'':22}{'Tokens a second':>21}{'Seconds to the first token':>32}")
    print(
        f"{'':22}{'1 client':>9}{'16 clients':>12}{'first turn':>12}{'next turn':>12}",
        "  ratio  tokens",
    )
    with server(*ours) as (url, _):
        run("endlens serve", url)
    if arguments.vllm:
        options = ["--dtype", known.dtype, "--enforce-eager", "--max-model-len", 2048]
        options += ["--kv-cache-memory-bytes", 1 << 30, "--block-size", 32]
        with server(arguments.vllm, "serve", known.name, *options) as (url, _):
            run("vLLM", url)
    if not arguments.alone:
        with server(*theirs) as (url, _):
            run("transformers serve", url)


if __name__ == "__main__":
    main()
