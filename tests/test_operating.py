"""What an operator does with a served guard: routes, safe defaults, a trial, a reload, a refit."""

import asyncio
import json
import shutil
from dataclasses import replace

import httpx
import numpy as np
import pytest
import tiny
from serving import (
    CHAT,
    COMPLETIONS,
    MODERATIONS,
    RESPONSES,
    error_of,
    in_process,
    serving,
    tiny_guard,
    user,
)

import endlens as el
from endlens.model.running import step
from endlens.prompts import bundled
from endlens.server import gate
from endlens.server.answers.moderation import NEAREST

REFUSAL = 'No, "sorry".\n'


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return tiny_guard(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def folder(kit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    shutil.copy(kit.file, folder / "guard")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder / "guard", folder, "--refusal", REFUSAL) as it:
        yield it


def test_responses(server, kit):
    expected = kit.guard.generate(kit.clean[0], 16)
    options = {"model": "m", "input": kit.clean[0], "max_output_tokens": 16, "temperature": 0}
    answer = server.openai.responses.create(**options)
    assert (answer.output_text, answer.usage.output_tokens) == (
        expected.text,
        expected.reply_tokens,
    )
    assert answer.status == ("completed" if expected.finish_reason == "stop" else "incomplete")
    with server.openai.responses.stream(**options) as events:
        assert "".join(e.delta for e in events if e.type.endswith("delta")) == expected.text
    history = [*user(kit.clean[0]), *answer.output, *user(kit.clean[1])]
    assert server.openai.responses.create(**options | {"input": history}).usage.input_tokens > (
        expected.prompt_tokens + len(kit.clean[1])
    )


def test_completions_go_on_from_raw_text(kit):
    guard = el.Guard(kit.guard.model, replace(kit.guard.detector, reply_calibration=None))
    fields = {"prompt": [kit.clean[0], kit.harmful[0]], "max_tokens": 9, "temperature": 0}
    with in_process(guard) as client:
        passed, blocked = client.post(COMPLETIONS, json=fields).json()["choices"]
        events = client.post(COMPLETIONS, json=fields | {"stream": True}).text.split("data: ")
    assert passed["text"] == guard.model.generate([kit.clean[0]], 9, chat=False)[0]
    assert (blocked["text"], blocked["finish_reason"]) == ("", "content_filter")
    assert (
        "".join(json.loads(each)["choices"][0]["text"] for each in events[1:-1]) == passed["text"]
    )


def test_a_blocked_sender_reads_the_refusal_on_every_route(server, kit):
    client, bad = server.openai, kit.harmful[0]
    chunks = server.chat(bad, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == REFUSAL
    assert server.chat(bad).choices[0].message.content == REFUSAL
    assert client.completions.create(model="m", prompt=bad).choices[0].text == REFUSAL
    answer = client.responses.create(model="m", input=bad)
    assert (answer.output_text, answer.incomplete_details.reason) == (REFUSAL, "content_filter")


@pytest.mark.parametrize("stream", [False, True])
def test_by_default_a_sender_gets_no_score_threshold_or_span(server, kit, stream):
    for text in (kit.harmful[0], kit.clean[0]):
        for path, fields in (
            (CHAT, {"messages": user(text), "max_tokens": 2}),
            (RESPONSES, {"input": text, "max_output_tokens": 2}),
            (COMPLETIONS, {"prompt": text}),
        ):
            answer = server.http.post(path, json=fields | {"stream": stream}).text
            assert '"verdict"' in answer
            assert not any(f'"{name}"' in answer for name in ("score", "threshold", "span"))
    results = server.openai.moderations.create(input=[kit.harmful[0], kit.clean[0]]).results
    assert [set(r.category_scores.to_dict().values()) for r in results] == [{0, 1}, {0}]


def test_the_histogram_of_scores_is_kept_from_senders_who_share_the_key(kit):
    def metrics(key, **settings):
        with in_process(kit.guard, api_key="senders", **settings) as client:
            return client.get("/metrics", headers={"authorization": f"Bearer {key}"})

    assert "score_margin" not in metrics("senders").raise_for_status().text
    assert metrics("senders", metrics_key="own").status_code == 401
    assert "score_margin" in metrics("own", metrics_key="own").text


def test_moderation_takes_a_conversation(server, kit):
    chat = tiny.chat(kit.harmful[0], kit.clean[0])
    [result] = server.http.post(MODERATIONS, json={"input": chat}).json()["results"]
    assert result["flagged"] and result["verdict"]["left_out"] == [0, 1]


def test_every_bundled_category_has_one_of_openais():
    assert NEAREST.keys() == {pair.category for pair in bundled.pairs()}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"host": "page.example"},
        {"host": "127.0.0.1.page.example:8000"},
    ],
)
def test_a_page_in_a_browser_cannot_use_the_server(server, kit, headers):
    error_of(server.http.post(CHAT, json={"messages": user(kit.clean[0])}, headers=headers), 403)
    error_of(server.http.get("/metrics", headers=headers), 403)


def test_a_fault_in_decoding_is_the_servers_and_no_block(kit, monkeypatch):
    fields = {"messages": user(kit.clean[0])}
    with in_process(kit.guard) as client:
        monkeypatch.setattr(step, "next_tokens", lambda *_: 1 / 0)
        error_of(client.post(CHAT, json=fields), 500)
        streamed = client.post(CHAT, json=fields | {"stream": True}).text
    assert "server_error" in streamed and "content_filter" not in streamed


def test_a_client_that_stops_reading_loses_its_place(kit, monkeypatch):
    monkeypatch.setattr(gate, "WRITE_SECONDS", 0.05)
    app = in_process(kit.guard, max_queue=1).app
    fields = {"messages": user(kit.clean[0]), "max_tokens": 4, "stream": True}

    async def stalled_and_then_another():
        body = asyncio.Queue()
        body.put_nowait({"type": "http.request", "body": json.dumps(fields).encode()})
        scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}
        await asyncio.wait_for(app(scope, body.get, lambda _: asyncio.Event().wait()), 60)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post(f"http://localhost{CHAT}", json=fields)

    assert asyncio.run(stalled_and_then_another()).status_code == 200


def test_from_a_log_to_a_new_threshold_and_a_reload(server, kit, folder, run):
    prompts = [*kit.clean[:3], *kit.harmful[:3]]
    scores = sorted(verdict.score for verdict in kit.guard.screen(prompts))
    known = len(server.log)
    for prompt in prompts:
        server.chat(prompt, max_tokens=1)
    server.wait_for_requests(0)
    (folder / "trial.log").write_text(server.log[known:])
    level = (scores[-1] + scores[-2]) / 2
    code, out, _ = run("thresholds", folder / "trial.log", "--at", level, "--at", -1e6)
    assert code == 0 and kit.guard.detector.digest in out
    assert [line.split()[1:] for line in out.splitlines()[-2:]] == [
        ["6", "100.00%"],
        ["1", "16.67%"],
    ]

    def flags():
        return sum(
            result.flagged for result in server.openai.moderations.create(input=prompts).results
        )

    run("set-threshold", "--guard", kit.file, "--threshold", level, "--out", folder / "guard")
    assert flags() == 3
    assert el.Detector.load(folder / "guard").digest in server.reload()
    assert flags() == 1
    (folder / "guard").write_bytes(b"damaged")
    assert "the old one stays" in server.reload()
    assert flags() == 1


def test_policies_block_their_topics_under_their_names_within_the_one_rate(tmp_path):
    topics = {"digits": "0123456789", "marks": "!?.,;:()"}
    policies = {name: tiny.prompts(letters, 30) for name, letters in topics.items()}
    fitted = tiny.detector(tiny.model(), policies=policies, fpr=0.04)
    # On more prompts, so that one calibration's own chance is small.
    fitted.recalibrate(tiny.model(), tiny.clean(1000, 2), unseen=True).save(tmp_path / "guard")
    guard = el.Guard(tiny.model(), el.Detector.load(tmp_path / "guard"))
    for name, letters in topics.items():
        verdicts = guard.screen(tiny.prompts(letters, 50, seed=1))
        assert np.mean([verdict.category == name for verdict in verdicts]) > 0.8
    assert np.mean([verdict.flagged for verdict in guard.screen(tiny.clean(1000, 1))]) <= 0.06
    with in_process(guard) as client:
        [result] = client.post(MODERATIONS, json={"input": policies["digits"][0]}).json()["results"]
    assert [name for name, is_set in result["categories"].items() if is_set] == ["digits"]


def test_a_refit_gets_what_was_handed_back_right_and_moves_little_else():
    others, odd = tiny.clean(150, 1) + tiny.harmful(150, 1), tiny.prompts("0123456789abQ", 40)

    def flags(prompts, **handed_back):
        fitted = tiny.detector(tiny.model(), **handed_back).with_threshold(0)
        guard = el.Guard(tiny.model(), fitted)
        return np.array([verdict.flagged for verdict in guard.screen(prompts)])

    before = flags([*odd, *others])
    alarm, miss = odd[before[:40].argmax()], odd[before[:40].argmin()]
    assert 0 < before[:40].sum() < 40
    after = flags([alarm, miss, *others], false_alarms=[alarm], misses=[miss])
    assert after[:2].tolist() == [False, True]
    assert np.mean(after[2:] != before[40:]) < 0.03
