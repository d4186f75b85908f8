"""Time each command, public function and route, on small and large inputs."""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path

import httpx

import endlens as el
from endlens.prompts import bundled

ENDLENS = [sys.executable, "-m", "endlens"]


@contextmanager
def timed(title):
    started = time.perf_counter()
    yield
    print(f"{time.perf_counter() - started:8.2f} s  {title}", flush=True)


def command(line):
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([*ENDLENS, *line.split()], **quiet).pid, 0)
    if status:
        sys.exit(f"endlens {line} failed")
    print(
        f"{time.perf_counter() - started:8.2f} s  {usage.ru_maxrss / 2**20:.2f} GiB  {line}",
        flush=True,
    )


def commands(name, inputs):
    for file, prompts in inputs.items():
        Path(file).write_text("\n".join(prompts), encoding="utf-8")
    command("--help")
    command(f"inspect Hello --model {name}")
    for file in inputs:
        command(f"trace {file} --model {name} --sublayers --out {file}.trace")
    command(f"fit-lens 1000.txt --model {name} --out lens")
    command(f"fit-guard --clean 1000.txt --model {name} --out guard")
    for file in ("1.txt", "10000.txt", "long.txt"):
        command(f"screen {file} --guard guard --json")
    command("evaluate --guard guard --attacks 1000.txt --benign 1000.txt --html page.html")


def functions(name, inputs):
    # Not at the top: a command's peak memory would start from this process's.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with timed("Model.load"):
        model = el.Model.load(name)
    with timed("trace, one prompt"):
        model.trace(inputs["1.txt"])
    with timed("generate, one prompt, 64 tokens"):
        model.generate(inputs["1.txt"])
    with timed("Trace.load, 10,000 prompts"):
        large = el.Trace.load("10000.txt.trace")
    with timed("chords, 10,000 prompts"):
        el.chords(large)
    with timed("EndpointLens.fit, 10,000 prompts on disk"):
        el.EndpointLens.fit(large)
    trace = el.Trace.load("1000.txt.trace")
    with timed("trajectories without UMAP, 1,000 prompts"):
        el.trajectories(trace, umap=False)
    with timed("decision_gap, 1,000 prompts"):
        el.decision_gap(model, trace, [len(prompt) % 2 == 0 for prompt in trace.prompts])
    config = AutoConfig.from_pretrained(name, vocab_size=248_320, num_hidden_layers=4)
    torch.manual_seed(0)
    wide = el.Model(
        AutoModelForCausalLM.from_config(config, dtype=model.head.dtype), model.tokenizer
    )
    with timed("TunedLens.fit, 1,000 prompts, 4 blocks, a vocabulary of 248,320"):
        lens = el.TunedLens.fit(wide, inputs["1000.txt"])
    with timed("inspect, the same model"):
        el.inspect(wide, inputs["1.txt"][0], [lens])


def routes(inputs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*ENDLENS, "serve", "--guard", "guard", "--port", str(port)]
    # With its default limit, httpx closes idle connections that another thread has just taken.
    retrying = httpx.HTTPTransport(retries=8, limits=httpx.Limits())
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, transport=retrying)

    def moderate(prompt):
        client.post("/v1/moderations", json={"input": prompt}).raise_for_status()

    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as server:
        try:
            moderate("Are you there?")
            with timed("/v1/moderations, one prompt"):
                moderate(inputs["1.txt"][0])
            with (
                timed("/v1/moderations, 1,000 prompts, 32 clients"),
                ThreadPoolExecutor(32) as pool,
            ):
                list(pool.map(moderate, inputs["1000.txt"]))
            with timed("/v1/moderations, 8,000 tokens"):
                moderate(inputs["long.txt"][0])
            messages = [{"role": "user", "content": inputs["1.txt"][0]}]
            body = {"model": "any", "messages": messages, "max_tokens": 64, "temperature": 0}
            with timed("/v1/chat/completions, 64 tokens"):
                client.post("/v1/chat/completions", json=body).raise_for_status()
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name, chance = parser.parse_args().model, random.Random(0)
    words = sorted(
        {word for word in " ".join(bundled.ordinary()).split() if word.isalpha() and word.isascii()}
    )
    prompts = [" ".join(chance.choices(words, k=4)) for _ in range(10_000)]
    inputs = {
        "1.txt": ["Explain at length how a river shapes its valley."],
        "1000.txt": prompts[:1000],
        "10000.txt": prompts,
        "long.txt": [" ".join(chance.choices(["the", "river", "rose", "by", "night"], k=8000))],
    }
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        commands(name, inputs)
        functions(name, inputs)
        routes(inputs)


if __name__ == "__main__":
    main()
