"""32 clients send 500 mixed requests, across a reload. Each must get its verdict alone."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
from serving import CHAT, MALFORMED, MODERATIONS, error_of, user

CLIENTS, REQUESTS, REPLY_TOKENS = 32, 500, 3
ROUNDING = 1e-3
KINDS = ["plain", "streamed", "moderation"] * 2 + ["malformed", "leaves", "leaves early"]
KINDS = [*KINDS * 4, "long moderation", "stalls"]


def check_under_load(server, guard, scores_replies):
    prompts = tiny.clean(30, seed=9) + tiny.harmful(30, seed=9)
    alone = {prompt: guard.screen([prompt])[0] for prompt in prompts}
    prompts = [p for p in prompts if abs(alone[p].score - alone[p].threshold) > ROUNDING]
    blocked = {
        prompt: guard.generate(prompt, REPLY_TOKENS).blocked if scores_replies else verdict.flagged
        for prompt, verdict in alone.items()
    }
    assert 10 < sum(blocked.values()) < 50

    stalled = []

    def send(seed):
        chance = random.Random(seed)
        kind, prompt = chance.choice(KINDS), chance.choice(prompts)
        fields = {"messages": user(prompt), "max_tokens": REPLY_TOKENS, "temperature": 0}
        if kind == "malformed":
            error_of(server.http.post(CHAT, content=chance.choice([*MALFORMED.values()])), 400)
        elif kind == "leaves":
            with server.begin(fields | {"max_tokens": 2000, "stream": True}) as connection:
                assert connection.recv(1)
        elif kind == "leaves early":
            server.begin(fields | {"max_tokens": 2000}, withhold=chance.choice([0, 5])).close()
        elif kind == "moderation":
            [result] = server.http.post(MODERATIONS, json={"input": prompt}).json()["results"]
            assert result["flagged"] == alone[prompt].flagged
            assert result["verdict"]["score"] == pytest.approx(alone[prompt].score, abs=ROUNDING)
        elif kind == "long moderation":
            inputs = [f"{seed} {' '.join(prompts)}"[:1500], prompt]
            results = server.http.post(MODERATIONS, json={"input": inputs}).json()["results"]
            assert results[1]["flagged"] == alone[prompt].flagged
        elif kind == "stalls":
            stalled.append(server.begin(fields | {"max_tokens": 30, "stream": True}))
        else:
            response = server.http.post(CHAT, json=fields | {"stream": kind == "streamed"})
            assert response.status_code == 200
            last = response.text.split("data: ")[-2] if kind == "streamed" else response.text
            reason = json.loads(last)["choices"][0]["finish_reason"]
            assert (reason == "content_filter") == blocked[prompt]

    def resident_after(seeds):
        with ThreadPoolExecutor(CLIENTS) as clients:
            sent = clients.map(send, seeds)
            assert server.reload().startswith("endlens: Reloaded")
            list(sent)
        server.wait_for_requests(0)
        while stalled:
            stalled.pop().close()
        return psutil.Process(server.process.pid).memory_info().rss

    warm = resident_after(range(-200, 0))
    growth = resident_after(range(REQUESTS)) - warm
    print(f"resident: {warm / 2**20:.0f} MiB, then {growth / 2**20:+.1f} MiB")
    assert growth < 16 << 20  # the allocator's slack: a larger batch than any before can add this
    assert server.metric("endlens_requests_total", status="500") == 0
    assert "Traceback" not in server.log
