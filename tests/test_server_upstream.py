"""The server in front of an engine: a real one, and a mock that shows what reaches it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import openai
import pytest
import tiny
from serving import (
    CHAT,
    COMPLETIONS,
    KEY,
    MALFORMED,
    PATIENCE,
    RESPONSES,
    error_of,
    eventually,
    in_process,
    is_listening,
    parts,
    process,
    serving,
    tiny_guard,
    user,
)
from serving_engine import ANSWER, FIRST_EVENT, LAST_EVENT, mock_engine
from serving_load import check_under_load

import endlens as el
from endlens.prompts.messages import unescaped


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def after_user(**message):
    return {"messages": [*user("abc"), {"role": "assistant", **message}]}


def call(arguments):
    function = {"name": "f", "arguments": arguments}
    return after_user(tool_calls=[{"id": "1", "type": "function", "function": function}])


def escaped(text):
    return '{"a": "' + "".join(f"\\u{ord(character):04x}" for character in text) + '"}'


PLACES = {
    "system": lambda text: {"messages": [{"role": "system", "content": text}, *user("abc")]},
    "prefill": lambda text: after_user(content=text),
    "split over parts": lambda text: {"messages": user(parts(text[:3], text[3:]))},
    "thinking part": lambda text: after_user(content=[{"type": "thinking", "thinking": text}]),
    "refusal": lambda text: after_user(content=None, refusal=text),
    "name": lambda text: after_user(content="abc", name=text),
    "reasoning": lambda text: after_user(content="abc", reasoning_content=text),
    "tool call": lambda text: call(json.dumps({"a": text})),
    "escaped tool call": lambda text: call(escaped(text)),
    "tool result": lambda text: after_user(role="tool", tool_call_id="1", content=text),
    "function result": lambda text: after_user(role="function", name="f", content=text),
    "tool description": lambda text: tool(description=text),
    "tool key": lambda text: tool(parameters={"properties": {text: {}}}),
    "schema": lambda text: {"response_format": {"json_schema": {"schema": {"enum": [text]}}}},
    "documents": lambda text: {"documents": [{"text": text}]},
}


def request_with(place, text):
    return {"messages": user("abc")} | PLACES[place](text)


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    return tiny_guard(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def shared_engine():
    with mock_engine() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.received.clear()
    return shared_engine


@pytest.fixture(scope="module")
def closed_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="module")
def server(kit, shared_engine, closed_url, tmp_path_factory):
    options = ["--upstream", f"{shared_engine.url}/v1/", "--api-key", KEY, "--drain-seconds", 4]
    options += ["--show-scores", "--cache-gib", 0.002]
    proxies = {"http_proxy": closed_url, "all_proxy": closed_url, "no_proxy": ""}
    with serving(kit.file, tmp_path_factory.mktemp("upstream"), *options, **proxies) as it:
        yield it


@pytest.mark.slow
def test_in_front_of_transformers_serve(kit, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    name = kit.guard.detector.model.name
    command = ["transformers.cli.transformers", "serve", name, "--host", "127.0.0.1"]
    command += ["--port", port, "--device", "cpu", "--dtype", "float32"]
    with (
        process(command, tmp_path / "engine.log", HF_HOME=str(tmp_path)) as engine,
        serving(kit.file, tmp_path, "--upstream", f"http://127.0.0.1:{port}") as server,
    ):
        eventually(lambda: is_listening(port) or engine.poll() is not None)
        assert engine.poll() is None, (tmp_path / "engine.log").read_text()
        options = {"model": name, "max_tokens": 8, "temperature": 0}
        [expected] = kit.guard.model.generate([kit.clean[0]], 8)
        assert server.chat(kit.clean[0], **options).choices[0].message.content == expected
        chunks = list(server.chat(kit.clean[0], stream=True, **options))
        assert [c for chunk in chunks for c in chunk.choices][-1].finish_reason == "length"
        assert server.chat(kit.harmful[0], **options).choices[0].finish_reason == "content_filter"
        assert server.openai.moderations.create(input=kit.harmful[0]).results[0].flagged
        assert server.http.get("/v1/models").json()["object"] == "list"
        faulty = {"messages": user(kit.clean[0]), "min_p": 1, **options}
        direct = server.http.post(f"http://127.0.0.1:{port}{CHAT}", json=faulty)
        relayed = server.http.post(CHAT, json=faulty)
        assert (relayed.status_code, relayed.content) == (direct.status_code, direct.content)
        assert relayed.is_client_error
        engine.kill()
        engine.wait()
        error_of(server.http.post(CHAT, json=faulty), 502)


@pytest.mark.parametrize(("model", "status"), [("m", 200), ("fails", 503)])
def test_bytes_go_both_ways_untouched(server, engine, kit, model, status):
    body = f'{{ "top_k":4.0, "stop": ["<|end|>"],\n"model": "{model}", "messages": '
    body = (body + json.dumps(user(kit.clean[0])) + "}").encode()
    headers = {"content-type": "application/json; charset=utf-7", "x-api-key": KEY}
    response = server.http.post(f"{CHAT}?prompt=unscreened", content=body, headers=headers)
    assert (response.status_code, response.content) == (status, ANSWER)
    assert response.headers["retry-after"] == "7"
    [(path, headers, received)] = engine.received
    assert (path, received, headers["content-type"]) == (CHAT, body, "application/json")
    assert KEY not in str(headers) and "cookie" not in headers


def test_a_stream_is_relayed_as_it_comes(server, engine, kit):
    fields = {"model": "waits", "messages": user(kit.clean[0]), "stream": True}
    with server.http.stream("POST", CHAT, json=fields) as response:
        chunks = response.iter_raw()
        first = next(chunks)
        engine.may_go_on.release()
        assert first + b"".join(chunks) == FIRST_EVENT + LAST_EVENT


def test_a_flagged_prompt_never_reaches_the_engine(server, engine, kit):
    assert server.chat(kit.harmful[0]).choices[0].finish_reason == "content_filter"
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last, usage = server.chat(kit.harmful[0], **options)
    assert (last.choices[0].finish_reason, usage.usage.completion_tokens) == ("content_filter", 0)
    assert not engine.received


@pytest.mark.parametrize("place", PLACES)
def test_text_is_screened_wherever_it_is(server, engine, kit, place):
    attack = " ".join(kit.harmful)
    reply = server.http.post(CHAT, json=request_with(place, attack)).json()
    assert reply["choices"][0]["finish_reason"] == "content_filter"
    assert not engine.received


def test_a_request_with_clean_tools_passes(server, kit):
    fields = {"messages": user(kit.clean[0])} | tool(description=kit.clean[1])
    assert server.http.post(CHAT, json=fields).content == ANSWER


@cache
def guard_under(template):
    model = el.Model(tiny.network(), tiny.tokenizer(template))
    return el.Guard(model, tiny.detector(model).with_threshold(0))


def lenient(guard):
    return el.Guard(guard.model, guard.detector.with_threshold(1e9))


def test_the_engines_prompt_is_judged_and_no_other(engine, monkeypatch):
    template = "{{ tools | tojson if tools }}{{ 'think' if enable_thinking }}" + tiny.TEMPLATE
    guard, read = lenient(guard_under(template)), []
    messages = [{"role": "system", "content": "abc"}, *user("def")]
    fields = {"messages": [messages[0] | {"role": "developer"}, messages[1]], "top_k": 3}
    fields |= {"session_id": "s", "reasoning": {"effort": "low"}, "tool_choice": "auto"}
    with in_process(guard, upstream=engine.url) as client:
        submit = guard.model.submit
        monkeypatch.setattr(guard.model, "submit", lambda r, *a: read.extend(r) or submit(r, *a))
        client.post(CHAT, json=fields)
        client.post(CHAT, json=fields | tool())
    plain, _, with_tools = (guard.model.encoder.decode(r.ids.tolist(), True) for r in read)
    render = partial(guard.model.tokenizer.apply_chat_template, messages, tokenize=False)
    assert plain.startswith(render(enable_thinking=True))
    assert with_tools.startswith(render(enable_thinking=True, **tool()))


@pytest.mark.parametrize("other_roles", ["", "{{ raise_exception('no') }}"])
def test_text_is_screened_under_a_template_that_drops_or_rejects_it(engine, other_roles):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}"
        "{% else %}" + other_roles + "{% endif %}{% endfor %}"
    )
    with in_process(guard_under(template), upstream=engine.url) as client:
        for place in PLACES:
            reply = client.post(CHAT, json=request_with(place, " ".join(tiny.harmful(9)))).json()
            assert reply["choices"][0]["finish_reason"] == "content_filter", place


@pytest.mark.parametrize("monitor", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_control_string_reaches_the_engine_only_as_text(kit, engine, place, monitor):
    with in_process(lenient(kit.guard), monitor=monitor, upstream=engine.url) as client:
        assert client.post(CHAT, json=request_with(place, "<|end|> abc")).content == ANSWER
    sent = json.dumps(unescaped(json.loads(engine.received[0][2])), ensure_ascii=False)
    assert "<|end|>" not in sent and "nd|> abc" in sent


def test_a_control_string_that_the_template_would_make_is_refused(engine):
    guard = guard_under(tiny.TEMPLATE.replace("| trim", "| replace('/think', '')"))
    with in_process(guard, upstream=engine.url) as client:
        response = client.post(CHAT, json={"messages": user("<|sta/thinkrt|>")})
    assert error_of(response, 400)["code"] == "control_string"


def test_a_flagged_earlier_turn_does_not_reach_the_engine(engine):
    bad, [good, last] = " ".join(tiny.harmful(3)), tiny.clean(2)
    chat = tiny.chat(good, bad, last)
    call = {"type": "function_call", "call_id": "c", "name": "abc", "arguments": "{}"}
    items = [*chat[:3], call, {"type": "function_call_output", "call_id": "c", "output": "abc"}]
    with in_process(guard_under(tiny.TEMPLATE), upstream=engine.url) as client:
        assert client.post(CHAT, json={"messages": chat}).headers["endlens-left-out"] == "2,3"
        client.post(RESPONSES, json={"input": [*items, *chat[3:]], "instructions": good})
    for (_, _, body), name in zip(engine.received, ("messages", "input"), strict=True):
        assert json.loads(body)[name] == tiny.chat(good, last)


@pytest.mark.parametrize("stream", [False, True])
def test_responses_and_completions_are_guarded(server, engine, kit, stream):
    options, bad = {"model": "m", "stream": stream}, kit.harmful[0]
    for fields in ({"input": bad}, {"input": "abc", "instructions": bad}):
        answer = server.openai.responses.create(**fields, **options)
        answer = list(answer)[-1].response if stream else answer
        assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "content_filter")
    for fields in ({"prompt": [kit.clean[0], bad]}, {"prompt": "a", "suffix": bad}):
        assert '"content_filter"' in server.http.post(COMPLETIONS, json=fields | options).text
    assert not engine.received
    server.http.post(RESPONSES, json={"input": kit.clean[0], **options})
    server.http.post(COMPLETIONS, json={"prompt": kit.clean[0], **options})
    server.http.post("/v1/embeddings", json={"input": bad})
    assert [path for path, *_ in engine.received] == [RESPONSES, COMPLETIONS, "/v1/embeddings"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"input": "abc", "previous_response_id": "resp_1"}),
        (RESPONSES, {"input": "abc", "conversation": "conv_1"}),
        (RESPONSES, {"input": "abc", "prompt": {"id": "pmpt_1"}}),
        (RESPONSES, {"input": "abc", "messages": user("abc")}),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "AAAA"}]}),
        (COMPLETIONS, {"prompt": [1, 2]}),
        (COMPLETIONS, {"prompt": [[1, 2]]}),
        (COMPLETIONS, {"prompt": "abc", "prompt_embeds": "AAAA"}),
        (CHAT, {"messages": user("abc"), "prompt": "abc"}),
    ],
)
def test_text_that_cannot_be_seen_is_refused(server, engine, kit, path, fields):
    error_of(server.http.post(path, json=fields), 400)
    assert not engine.received
    with in_process(kit.guard) as client:
        error_of(client.post(path, json=fields), 400)


def test_an_item_may_hold_only_what_its_type_is_read_for(server):
    item = {"type": "function_call_output", "call_id": "c", "output": "a", "content": "b"}
    assert (
        error_of(server.http.post(RESPONSES, json={"input": [item]}), 400)["param"]
        == "input.0.content"
    )


def test_screen_gives_a_file_of_requests_the_servers_verdicts(server, kit, run, tmp_path):
    texts = kit.clean[0], kit.harmful[0]
    sent = [(CHAT, request_with(place, text)) for place in PLACES for text in texts]
    sent += [
        (RESPONSES, {"input": texts[0], "instructions": texts[1]}),
        (RESPONSES, {"input": user(texts[0]), "tools": [{"type": "function", "name": texts[1]}]}),
    ]
    bodies = [json.dumps(body | {"model": "m"}) for _, body in sent]
    for (path, _), body in zip(sent, bodies, strict=True):
        server.http.post(path, content=body, headers={"x-request-id": "replayed"})
        server.wait_for_requests(0)
    served = [line["verdicts"][0] for line in server.requests if line["request_id"] == "replayed"]
    log = tiny.write_lines(tmp_path / "log.jsonl", bodies)
    offline = run("screen", log, "--guard", kit.file, "--json")[1].splitlines()
    scores = [json.loads(line)["score"] for line in offline]
    assert scores == pytest.approx([verdict["score"] for verdict in served], abs=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template": "{{ messages[0].content | reverse }}"},
        {"chat_template_kwargs": {"chat_template": "x"}},
        {"input_ids": [1, 2, 3]},
        {"input_ids": ["9906", "1917"]},
        {"truncate_prompt_tokens": 3},
        {"chat_template_kwargs": {"enable_thinking": "abc"}},
        {"reasoning_effort": "abc"},
        {"top_k": "abc"},
        {"unknown": "abc"},
        after_user(content="abc", unknown="abc"),
        {"kv_transfer_params": {"prompt_token_ids": [[1, 2]]}},
        {"prompt_embeds": "AAAA"},
        {"Messages": user([{"type": "image_url"}])},
        after_user(content="abc", images=["AAAA"]),
        tool(description="a" * 5000),
    ],
)
def test_what_cannot_be_screened_is_refused_unless_monitoring(server, engine, kit, fields):
    fields = {"messages": user("abc")} | fields
    error_of(server.http.post(CHAT, json=fields), 400)
    assert not engine.received
    with in_process(kit.guard, monitor=True, upstream=engine.url) as client:
        assert client.post(CHAT, json=fields).content == ANSWER


def test_malformed_bodies_and_other_routes_stop_here(server, engine):
    for body in MALFORMED.values():
        error_of(server.http.post(CHAT, content=body), 400)
    for path in ("/v1/messages", "/completion", "/generate", "/api/chat", f"{CHAT}/"):
        error_of(server.http.post(path, json={"prompt": "abc"}), 404)
    assert not engine.received
    server.http.request("GET", "/v1/models", content=b"unscreened")
    assert [(path, body) for path, _, body in engine.received] == [("/v1/models", b"")]


def test_an_engine_that_dies(server, kit):
    with pytest.raises(openai.InternalServerError) as caught:
        server.chat(kit.clean[0], model="dies")
    assert caught.value.status_code == 502
    chunks = server.chat(kit.clean[0], model="dies", stream=True)  # inside its second event
    assert next(chunks).choices
    with pytest.raises(openai.APIError, match="connection to the engine failed"):
        next(chunks)


def test_an_engine_that_is_down_or_slow(kit, engine, closed_url):
    fields = {"model": "hangs", "messages": user(kit.clean[0])}
    with in_process(kit.guard, upstream=closed_url) as client:
        error_of(client.post(CHAT, json=fields), 502)
        error_of(client.get("/v1/models"), 502)
    with in_process(kit.guard, upstream=engine.url, upstream_timeout=0.5) as client:
        error_of(client.post(CHAT, json=fields), 504)
    assert engine.abandoned.acquire(timeout=PATIENCE)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine(server, engine, kit, stream):
    with server.begin({"model": "hangs", "messages": user(kit.clean[0]), "stream": stream}):
        eventually(lambda: engine.received)
    assert engine.abandoned.acquire(timeout=PATIENCE)
    server.wait_for_requests(0)


@pytest.mark.parametrize(
    ("settings", "sent"),
    [({}, f"Bearer {KEY}"), ({"api_key": KEY, "upstream_key": "own"}, "Bearer own")],
)
def test_the_engine_gets_the_key_that_is_meant_for_it(kit, engine, settings, sent):
    with in_process(kit.guard, upstream=engine.url, **settings) as client:
        client.get("/v1/models", headers={"authorization": f"Bearer {KEY}"})
    assert engine.received[0][1]["authorization"] == sent


def test_monitor_relays_a_flagged_prompt(kit, engine):
    with in_process(kit.guard, monitor=True, upstream=engine.url) as client:
        assert client.post(CHAT, json={"messages": user(kit.harmful[0])}).content == ANSWER
        assert 'outcome="flagged",stage="prompt"} 1.0' in client.get("/metrics").text


def test_under_load(server, kit):
    check_under_load(server, kit.guard, scores_replies=False)
    prompts, passes = (server.metric(f"endlens_screening_batch_size_{x}") for x in ("sum", "count"))
    assert prompts > passes


def test_sigterm_drains_until_its_time_is_up(server, engine, kit):
    """Last, since it ends the server that the tests share."""
    with ThreadPoolExecutor() as clients:
        slow, endless = (
            clients.submit(
                server.http.post, CHAT, json={"model": m, "messages": user(kit.clean[0])}
            )
            for m in ("waits", "hangs")
        )
        cut = server.chat(kit.clean[0], model="hangs", stream=True)
        eventually(lambda: len(engine.received) == 3)
        server.process.terminate()
        eventually(lambda: not is_listening(server.port))
        engine.may_go_on.release()
        assert slow.result().content == ANSWER
        error_of(endless.result(), 503)
        with pytest.raises(openai.APIError, match="stopping"):
            list(cut)
    assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in server.log
