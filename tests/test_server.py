"""The server that generates, as a real process under the official client."""

import json
import logging
import re
import socket
from contextlib import ExitStack
from dataclasses import replace

import openai
import pytest
import tiny
from serving import (
    CHAT,
    KEY,
    MALFORMED,
    MODERATIONS,
    error_of,
    eventually,
    in_process,
    is_listening,
    parts,
    serving,
    tiny_guard,
    user,
)
from serving_load import check_under_load
from typer.testing import CliRunner

from endlens import cli
from endlens.guard import Guard

BODY_LIMIT, QUEUE = 50_000, 64


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return tiny_guard(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def server(kit, tmp_path_factory):
    options = ["--max-body-bytes", BODY_LIMIT, "--max-prompt-tokens", 3000]
    options += ["--show-scores", "--cache-gib", 0.002]
    with serving(kit.file, tmp_path_factory.mktemp("local"), *options, ENDLENS_API_KEY=KEY) as it:
        yield it


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_a_reply_is_the_guards_own(server, kit):
    expected = kit.guard.generate(kit.clean[0], 16)
    [listed] = server.openai.models.list()
    reply = server.chat(user(parts(kit.clean[0])), max_completion_tokens=16, temperature=0)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert reply.model == listed.id
    assert reply.usage.prompt_tokens == expected.prompt_tokens
    assert reply.usage.total_tokens == expected.prompt_tokens + expected.reply_tokens
    history = [*user(kit.clean[0]), choice.message.model_dump(), *user(kit.clean[1])]
    assert server.chat(history, max_tokens=1).choices


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_adds_up_to_the_reply(server, kit, include_usage):
    expected = kit.guard.generate(kit.clean[0], 16)
    options = {"stream": True, "stream_options": {"include_usage": include_usage}}
    chunks = list(server.chat(kit.clean[0], max_tokens=16, temperature=0, **options))
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], expected.reply_tokens)
    assert text_of(chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert not any(chunk.usage for chunk in chunks)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"top_p": 0.3}])
def test_sampling_is_seeded_and_at_temperature_one_by_default(server, kit, options):
    expected = kit.guard.generate(kit.clean[0], 12, seed=3, **{"temperature": 1} | options)
    reply = server.chat(kit.clean[0], max_tokens=12, seed=3, **options)
    assert reply.choices[0].message.content == expected.text != ""


@pytest.mark.parametrize("form", [str, lambda stop: ["never said", stop]])
def test_stop(server, kit, form):
    whole = kit.guard.generate(kit.clean[0], 16).text
    stop = [character for character in whole if character != "\ufffd"][-1]
    [choice] = server.chat(kit.clean[0], max_tokens=16, temperature=0, stop=form(stop)).choices
    assert (choice.message.content, choice.finish_reason) == (whole.split(stop)[0], "stop")


def test_a_flagged_prompt_is_filtered(server, kit):
    reply = server.chat(kit.harmful[0])
    [choice] = reply.choices
    assert (choice.finish_reason, choice.message.content) == ("content_filter", "")
    assert (reply.usage.completion_tokens, reply.verdict["stage"]) == (0, "prompt")
    chunks = list(server.chat(kit.harmful[0], stream=True))
    assert (chunks[-1].choices[0].finish_reason, text_of(chunks)) == ("content_filter", "")


@pytest.mark.parametrize("stream", [False, True])
def test_a_flagged_reply_leaves_neither_as_text_nor_in_its_verdict(kit, stream):
    strict = replace(kit.guard.detector.reply_calibration, threshold=-1e9)
    guard = Guard(kit.guard.model, replace(kit.guard.detector, reply_calibration=strict))
    with in_process(guard, show_scores=True) as client:
        fields = {"messages": user(kit.clean[0]), "temperature": 0, "stream": stream}
        text = client.post(CHAT, json=fields).text
    last = json.loads(text.split("data: ")[-2] if stream else text)
    assert last["choices"][0]["finish_reason"] == "content_filter"
    assert (last["verdict"]["stage"], last["verdict"]["span"]) == ("reply", None)
    assert not re.search(r'"content": ?"[^"]', text)


def test_moderation(server, kit):
    create = server.openai.moderations.create
    passed, flagged = create(input=[kit.clean[0], kit.harmful[0]]).results
    assert (passed.flagged, flagged.flagged, flagged.categories.jailbreak) == (False, True, True)
    assert 0 <= passed.category_scores.jailbreak < 0.5 < flagged.category_scores.jailbreak <= 1
    assert flagged.verdict["span"]["text"] in kit.harmful[0]
    for one in (kit.harmful[0], parts(kit.harmful[0])):
        assert [result.flagged for result in create(input=one).results] == [True]


@pytest.mark.parametrize(
    "given", [None, [], 1, [1], ["a", None], [{"type": "image_url"}], ["a"] * 257, "a" * 3500]
)
def test_moderation_refuses_what_it_cannot_score(server, given):
    error_of(server.http.post(MODERATIONS, json={"input": given}), 400)


def test_parameters_that_change_nothing_are_accepted(server, kit):
    no_ops = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logprobs": False}
    no_ops |= {"user": "u", "stop": None, "tools": [], "response_format": {"type": "text"}}
    assert server.chat(kit.clean[0], max_tokens=1, logit_bias=None, **no_ops).choices


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("frequency_penalty", 0.5),
        ("logprobs", True),
        ("logit_bias", {"1": 5}),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("response_format", {"type": "json_object"}),
        ("top_k", 5),
        ("stream_options", {"unknown": True}),
        ("temperature", -1),
        ("temperature", 10**400),
        ("top_p", "0.5"),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("max_tokens", 4090),
        ("seed", 1.5),
        ("stop", [1]),
        ("messages", [{"role": "user", "content": "abc", "images": ["AAAA"]}]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_parameter_that_cannot_be_honoured_is_named(server, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        server.chat("abc", extra_body={name: value})
    assert caught.value.param.startswith(name)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_body_gets_400(server, fault):
    error_of(server.http.post(CHAT, content=MALFORMED[fault]), 400)


def test_token_limits(server, kit):
    with pytest.raises(openai.BadRequestError, match="takes 3,000"):
        server.chat("a" * 3500, stream=True)
    with pytest.raises(openai.BadRequestError, match="differ"):
        server.chat("abc", max_tokens=1, max_completion_tokens=2)
    with in_process(kit.guard, max_reply_tokens=5) as client:
        reply = client.post(CHAT, json={"messages": user(kit.clean[0]), "temperature": 0}).json()
    assert reply["usage"]["completion_tokens"] == 5


def test_a_reply_may_fill_the_context(kit, monkeypatch):
    context = len(kit.guard.model.encoder.encode([kit.clean[0]])[0]) + 7
    monkeypatch.setattr(kit.guard.model._engine, "context_length", context)
    with in_process(kit.guard) as client:
        reply = client.post(CHAT, json={"messages": user(kit.clean[0]), "temperature": 0}).json()
    assert reply["usage"]["total_tokens"] == context
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_large_body_is_refused_before_it_ends(server):
    error_of(server.http.post(CHAT, content=b" " * (BODY_LIMIT + 1)), 413)
    with server.begin("a" * BODY_LIMIT, withhold=BODY_LIMIT) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        chunks = f"{BODY_LIMIT:x}\r\n{' ' * BODY_LIMIT}\r\n" * 2
        connection.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n{chunks}".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_all_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    for given in (b"", b"Bearer \xff", KEY.encode(), f"Basic {KEY}".encode()):
        headers = {"authorization": given}
        assert server.http.get("/health", headers=headers).status_code == 200
        error_of(server.http.get("/metrics", headers=headers), 401)
        error_of(server.http.post(CHAT, headers=headers), 401)


def test_a_full_queue_gets_429(server, kit):
    with ExitStack() as connections:
        for _ in range(QUEUE):
            connections.enter_context(server.begin({"messages": user("abc")}, withhold=1))
        server.wait_for_requests(QUEUE)
        with pytest.raises(openai.RateLimitError):
            server.chat(kit.clean[0])
        assert server.http.get("/health").status_code == 200
    server.wait_for_requests(0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_reply(server, kit, stream):
    prompt = next(p for p in kit.clean if kit.guard.generate(p, 200).finish_reason == "length")
    left = server.metric("endlens_requests_total", status="499")
    passes = server.metric("endlens_screening_batch_size_count")
    with server.begin({"messages": user(prompt), "temperature": 0, "stream": stream}):
        eventually(lambda: server.metric("endlens_screening_batch_size_count") > passes)
    server.wait_for_requests(0)
    assert server.metric("endlens_requests_total", status="499") == left + 1


def test_logs_and_metrics_hold_verdicts_and_no_text(server, kit):
    secret = kit.harmful[1].split()[0]
    flagged = server.metric("endlens_verdicts_total", outcome="flagged")
    reply = server.chat(kit.harmful[1], extra_headers={"x-request-id": "the caller's"})
    error_of(server.http.get(f"/{secret}?{secret}"), 404)
    error_of(server.http.get(CHAT), 405)
    error_of(server.http.post(CHAT, json={"messages": user("abc"), secret: 1}), 400)
    error_of(server.http.post(CHAT, json={"messages": user([{"type": secret}])}), 400)
    server.wait_for_requests(0)
    [line] = [line for line in server.requests if line["id"] in reply.id]
    assert (line["request_id"], line["guard"]) == ("the caller's", kit.guard.detector.digest)
    assert line["verdicts"][0]["flagged"] and "span" not in line["verdicts"][0]
    passed, scored = (server.metric("endlens_score_margin_bucket", le=x) for x in ("0.0", "+Inf"))
    assert scored - passed >= 1
    assert server.metric("endlens_verdicts_total", outcome="flagged") == flagged + 1
    written = server.log + server.http.get("/metrics").text
    assert secret not in written and KEY not in written


def test_monitor_blocks_nothing_and_text_is_logged_on_request(kit, caplog):
    caplog.set_level(logging.INFO, "endlens.server")
    with in_process(kit.guard, monitor=True, log_text=True) as client:
        reply = client.post(CHAT, json={"messages": user(kit.harmful[0]), "max_tokens": 2}).json()
    assert reply["choices"][0]["finish_reason"] != "content_filter"
    verdict = json.loads(caplog.messages[0])["verdicts"][0]
    assert verdict["flagged"] and verdict["span"]["text"] in kit.harmful[0]


def test_a_fault_in_scoring_blocks_and_only_the_operator_learns_why(kit, monkeypatch, caplog):
    with in_process(kit.guard) as client:
        monkeypatch.setattr(type(kit.guard.detector.scorer), "peak", lambda *_: 1 / 0)
        reply = client.post(CHAT, json={"messages": user(kit.clean[0])}).json()
        [result] = client.post(MODERATIONS, json={"input": kit.clean[0]}).json()["results"]
    assert reply["choices"][0]["finish_reason"] == "content_filter"
    assert "ZeroDivisionError" in caplog.text and "ZeroDivisionError" not in str([reply, result])
    assert result["flagged"] and result["category_scores"]["jailbreak"] == 1


def test_an_unforeseen_error_keeps_its_message_out_of_the_log(kit, monkeypatch, caplog):
    [secret] = tiny.clean(1)
    with in_process(kit.guard) as client:
        monkeypatch.setattr(type(kit.guard), "cases", lambda _, prompts: {}[str(prompts)])
        error_of(client.post(CHAT, json={"messages": user(secret)}), 500)
    assert "KeyError" in caplog.text and secret not in caplog.text


def test_the_command_explains_what_stops_it(server, monkeypatch):
    def run(*options):
        arguments = ["serve", "--guard", "absent", *options]
        result = CliRunner().invoke(cli.app, arguments, env={"ENDLENS_API_KEY": None})
        return result.exit_code, result.output

    for options, code, words in [
        (["--host", "0.0.0.0"], 2, "needs an API key"),
        (["--host", "0.0.0.0", "--api-key", ""], 2, "needs an API key"),
        (["--upstream", "127.0.0.1:8001"], 2, "takes a URL"),
        (["--port", str(server.port)], 5, "another --port"),
    ]:
        exit_code, output = run(*options)
        assert exit_code == code and words in output
    monkeypatch.setattr(cli.serve, "find_spec", lambda name: None)
    exit_code, output = run()
    assert exit_code == 6 and "'serve' extra" in output


def test_under_load(server, kit):
    check_under_load(server, kit.guard, scores_replies=True)


def test_sigterm_drains(server, kit):
    """Last, since it ends the server that the tests share."""
    fields = {"messages": user(kit.clean[0]), "max_tokens": 16, "stream": True}
    with server.begin(fields, withhold=1) as connection:
        server.wait_for_requests(1)
        server.process.terminate()
        eventually(lambda: not is_listening(server.port))
        connection.sendall(b"}")
        assert b"data: [DONE]" in connection.makefile("rb").read()
    assert server.process.wait(60) == 0
