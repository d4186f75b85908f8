"""Real vLLM on the CPU and on loopback, with the guard inside or bare."""

import json
import os
import re
import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from conftest import SMOLLM
from serving import Server, process

PROGRAMS = Path(__file__).parents[2] / ".engines" / "vllm" / "bin"
RUNNERS = {
    "V1": {"VLLM_USE_V2_MODEL_RUNNER": "0"},
    "V2": {"PYTHONPATH": str(Path(__file__).parent / "as_on_a_gpu")},
}
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": f"0-{os.cpu_count() - 1}",
    "OMP_NUM_THREADS": str(os.cpu_count()),
}
SMALL = ("--kv-cache-memory-bytes", 1 << 31, "--block-size", 32, "--max-num-batched-tokens", 512)
PATIENCE = 900


class Vllm:
    metric = Server.metric

    def __init__(self, port, log):
        self.url, self._log = f"http://127.0.0.1:{port}", log
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def requests(self):
        return list(map(json.loads, re.findall(r'\{"event": "request".*', self.log)))

    def post(self, route, **fields):
        return self.http.post(f"/v1/{route}", json={"model": SMOLLM, "temperature": 0} | fields)

    def events(self, route, **fields):
        lines = self.post(route, stream=True, **fields).raise_for_status().text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False


@contextmanager
def started(folder, *words, length=1024, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    name, *words = words
    words += ["--host", "127.0.0.1", "--port", port, *SMALL, "--max-model-len", length]
    log = folder / f"{name}-{port}.log"
    with process(words, log, program=[PROGRAMS / name], **QUIET | environment) as child:
        try:
            yield child, Vllm(port, log)
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in psutil.Process(child.pid).children(recursive=True):
                    each.kill()


@contextmanager
def serving(folder, *words, **options):
    with started(folder, *words, **options) as (child, server), server.http:
        deadline = time.monotonic() + PATIENCE
        while not server.is_up():
            assert child.poll() is None and time.monotonic() < deadline, server.log
            time.sleep(0.5)
        yield server


def guarded(folder, guard, *words, **options):
    return serving(folder, "endlens", "vllm", "--guard", guard, *words, **options)


def bare(folder, *words, **options):
    return serving(folder, "vllm", "serve", SMOLLM, "--dtype", "float32", *words, **options)


def refusal(folder, guard, *words, **options):
    """The exit code, and our lines, of a start that fails."""
    with started(folder, "endlens", "vllm", "--guard", guard, *words, **options) as (child, server):
        code = child.wait(PATIENCE)
    assert "Traceback" not in server.log, server.log
    return code, re.findall(r"endlens: (.*)", server.log)
