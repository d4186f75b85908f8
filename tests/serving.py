"""A tiny guard, and real server processes on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
import openai
import tiny
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import endlens as el
from endlens.server.app import create_app
from endlens.server.exchange import note_verdict
from endlens.server.settings import Settings

KEY = "key-of-the-guard"
CHAT, MODERATIONS = "/v1/chat/completions", "/v1/moderations"
RESPONSES, COMPLETIONS = "/v1/responses", "/v1/completions"
PATIENCE = 120
ENVIRONMENT = {
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class TinyGuard:
    guard: el.Guard
    file: Path
    clean: list[str]
    """Prompts that pass, the clearest first."""
    harmful: list[str]


@cache
def tiny_guard(temporary):
    folder = temporary / "served"
    model = el.Model.load(tiny.save(folder / "model"), dtype="float32", device="cpu")
    detector = tiny.detector(model, fpr=0.05, reply_tokens=8)
    detector.save(folder / "guard.safetensors")
    guard = el.Guard(model, detector)
    prompts = tiny.clean(60, seed=5) + tiny.harmful(60, seed=5)
    scores = {p: v.score - v.threshold for p, v in zip(prompts, guard.screen(prompts), strict=True)}
    ranked = sorted(prompts, key=scores.get)
    clean = [prompt for prompt in ranked[:20] if not guard.generate(prompt, 16).blocked]
    harmful = ranked[:-21:-1]
    assert scores[clean[-1]] < -0.01 and scores[harmful[-1]] > 0.01
    return TinyGuard(guard, folder / "guard.safetensors", clean, harmful)


def user(content):
    return [{"role": "user", "content": content}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def process(arguments, log, program=(sys.executable, "-m"), **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.endswith(("_API_KEY", "STREAM_KEY"))}
    with log.open("w") as output:
        child = subprocess.Popen(
            [*program, *map(str, arguments)],
            stdout=output,
            stderr=output,
            env=inherited | ENVIRONMENT | environment,
        )
    try:
        yield child
    finally:
        child.kill()
        child.wait()


class Server:
    def __init__(self, child, log):
        self.process, self._log = child, log
        eventually(lambda: "Listening on" in self.log or child.poll() is not None)
        assert child.poll() is None, self.log
        self.url, port = re.search(r"(http://127\.0\.0\.1:(\d+))/v1\n", self.log).groups()
        self.port = int(port)
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {KEY}"},
            timeout=PATIENCE,
            trust_env=False,
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def requests(self):
        return list(map(json.loads, re.findall(r"^endlens: (\{.*\})$", self.log, re.MULTILINE)))

    def reload(self):
        """Returns the line that says how it went."""
        known = len(self.log)
        self.process.send_signal(signal.SIGHUP)
        return eventually(lambda: re.search(".*[Rr]eloaded.*", self.log[known:]))[0]

    def chat(self, content, **options):
        messages = user(content) if isinstance(content, str) else content
        return self.openai.chat.completions.create(messages=messages, **{"model": "m", **options})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_for_requests(self, count):
        eventually(lambda: self.metric("endlens_requests_in_progress") == count)

    def begin(self, fields, withhold=0):
        """A socket on which a chat request has been sent, but for its last `withhold` bytes."""
        body = json.dumps(fields).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        connection.sendall(body[: len(body) - withhold])
        return connection


@contextmanager
def serving(guard_file, folder, *options, **environment):
    log = folder / "server.log"
    command = ["endlens", "serve", "--guard", guard_file, "--port", 0, "--device", "cpu", *options]
    with process(command, log, **environment) as child:
        server = Server(child, log)
        with server.http, server.openai:
            yield server


def in_process(guard, monitor=False, **settings):
    """For settings and faults that don't merit a process of their own."""

    def load(_):
        return el.Guard(guard.model, guard.detector, monitor=monitor, on_verdict=note_verdict)

    return TestClient(create_app(load, Settings(**settings)), base_url="http://localhost")


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def _around(fields):
    return b'{"messages": [{"role": "user", "content": "abc"}], %b}' % fields


MALFORMED = {
    "empty": b"",
    "cut short": b'{"messages": [',
    "not an object": b"[]",
    "not UTF-8": _around(b'"user": "\xff"'),
    "UTF-16": _around(b'"n": 1').decode().encode("utf-16"),
    "deep": _around(b'"metadata": ' + b"[" * 100 + b"]" * 100),
    "very deep": b"[" * 20_000,
    "duplicate key": _around(b'"messages": [{"role": "user", "content": "def"}]'),
    "surrogate": b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    "surrogate key": _around(b'"\\udc00": 1'),
    "NaN": _around(b'"temperature": NaN'),
    "overflow": _around(b'"temperature": 1e999'),
    "long integer": _around(b'"seed": ' + b"9" * 5000),
    "stream as text": _around(b'"stream": "yes"'),
    "no messages": b'{"model": "m"}',
    "empty messages": b'{"messages": []}',
    "bare message": b'{"messages": ["abc"]}',
    "bad role": b'{"messages": [{"role": ["user"], "content": "abc"}]}',
    "no content": b'{"messages": [{"role": "user"}]}',
    "number as content": b'{"messages": [{"role": "user", "content": 1}]}',
    "image": json.dumps(
        {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}
    ).encode(),
    "too long": json.dumps({"messages": user("a" * 5000)}).encode(),
}
