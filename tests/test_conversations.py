"""A verdict for each message, and what becomes of a flagged turn."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import endlens as el
from endlens.scoring import Reading
from endlens.scoring.review import MOST_TURNS_LEFT_OUT

GOOD, BAD = tiny.clean(6, 11), " ".join(tiny.harmful(3, 11))
PRINTS_CALLS = tiny.TEMPLATE.replace(
    "<|end|>", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|end|>"
)


@cache
def guard(template=tiny.TEMPLATE, **options):
    model = el.Model(tiny.network(), tiny.tokenizer(template))
    clean = [*tiny.clean(300), *(tiny.chat(*tiny.clean(3, seed)) for seed in range(50, 90))]
    fitted = el.Detector.fit(model, clean, tiny.harmful(300), bundled=False)
    calibration = replace(fitted.calibration, threshold=0.0)  # far from either class
    return el.Guard(model, replace(fitted, calibration=calibration), **options)


def said(role, content=GOOD[0], **fields):
    return {"role": role, "content": content, **fields}


def call(text=GOOD[1]):
    function = {"name": "abc", "arguments": f'{{"a": "{text}"}}'}
    return said(
        "assistant", None, tool_calls=[{"id": "c1", "type": "function", "function": function}]
    )


USER, REPLY, SYSTEM = said("user"), said("assistant", GOOD[2]), said("system", GOOD[3])


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["user", "assistant", "system", "tool"]), st.sampled_from([*GOOD, BAD])
        ),
        min_size=2,
        max_size=6,
    )
)
def test_a_messages_verdict_never_changes_as_the_chat_grows(turns):
    chat = [said(role, text) for role, text in turns]
    [whole] = guard().screen([chat])
    final = {each.message: each for each in whole.messages}
    assert whole.flagged == any(text == BAD for _, text in turns)
    for count in range(1, len(chat)):
        for each in guard(cache_gib=0).screen([chat[:count]])[0].messages:
            assert each.score == pytest.approx(final[each.message].score, abs=1e-3)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, PRINTS_CALLS], ids=["dropped", "printed"])
@pytest.mark.parametrize(
    ("chat", "left_out"),
    [
        ([SYSTEM, said("user", BAD), REPLY, USER], (1, 2)),
        ([USER, REPLY, said("user", BAD), said("assistant", ""), USER, REPLY], (2, 3)),
        ([USER, said("assistant", BAD), USER], (0, 1)),
        ([USER, call(), said("tool", BAD), REPLY, USER], (0, 1, 2, 3)),
        ([USER, REPLY, USER, call(BAD), said("tool"), REPLY, USER], (2, 3, 4, 5)),
        ([said("user", BAD), SYSTEM, REPLY, said("user", BAD), REPLY, USER], (0, 2, 3, 4)),
    ],
)
def test_a_flagged_earlier_turn_is_left_out_and_the_model_never_reads_it(chat, left_out, template):
    guarded, kept = guard(template), [m for i, m in enumerate(chat) if i not in left_out]
    reply, expected = guarded.generate(chat, 8), guarded.generate(kept, 8)
    assert (reply.blocked, reply.verdict.left_out) == (False, left_out)
    assert (reply.text, reply.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert reply.verdict.score == pytest.approx(expected.verdict.score, abs=1e-3)
    [verdict] = guarded.screen([chat])
    assert verdict.flagged and verdict.message in left_out


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([said("system", BAD), USER, REPLY, USER], 0),
        ([USER, REPLY, said("developer", BAD), USER, REPLY, USER], 2),
        ([USER, REPLY, said("user", BAD), USER], 2),
        ([said("user", BAD), REPLY], 0),
        ([USER, call(), said("tool", BAD)], 2),
        ([said("user", BAD), REPLY, USER, said("assistant", BAD)], 3),
    ],
)
def test_the_newest_turn_or_a_system_prompt_blocks(chat, message):
    reply = guard().generate(chat)
    assert (reply.blocked, reply.verdict.message) == (True, message)


def test_a_message_that_the_template_edits_is_judged_all_the_same():
    edits = "{{ m.content.replace('/no', '').rstrip() }}"
    guarded = guard("header " + tiny.TEMPLATE.replace("{{ m.content | trim }}", edits))
    assert guarded.screen([[said("system", f"{BAD} /no"), said("user", "header")]])[0].message == 0


@pytest.mark.parametrize(
    "arguments", ['{{"a": "b", "{}": 1}}', '{{"id": "{}"}}', '{{"a": "{}", "a": "b"}}']
)
def test_all_of_a_tool_calls_arguments_are_judged(arguments):
    message = call()
    message["tool_calls"][0]["function"]["arguments"] = arguments.format(BAD.replace(" ", ""))
    assert guard(PRINTS_CALLS).screen([[USER, message]])[0].message == 1


@pytest.mark.parametrize(
    "template",
    [
        # As Qwen3.5's: arguments must be an object, and a system message must come first.
        PRINTS_CALLS.replace("c.function | tojson", "c.function.arguments | items | list").replace(
            "<|start|>{{ m.role }}",
            "{{ raise_exception('no') if m.role == 'system' and loop.index0 }}{{ m.role }}",
        ),
        # As gpt-oss's: the words beside a call are dropped.
        PRINTS_CALLS.replace("m.content | trim", "m.content if not m.tool_calls"),
    ],
    ids=["strict", "dropping"],
)
def test_tool_calls_and_a_second_system_message_work_on_other_templates(template):
    guarded = guard(template)
    for text, is_flagged in ((GOOD[4], False), (BAD, True)):
        chat = [SYSTEM, USER, call() | {"content": text}, said("tool"), SYSTEM, USER]
        [verdict] = guarded.screen([chat])
        assert (verdict.error, verdict.messages[2].flagged) == (None, is_flagged)


def test_too_many_flagged_turns_block():
    turn = [said("user", BAD), REPLY]
    assert not guard().generate([*turn * MOST_TURNS_LEFT_OUT, USER], 1).blocked
    assert guard().generate([*turn * (MOST_TURNS_LEFT_OUT + 1), USER], 1).blocked


def test_a_trusted_system_prompt_is_skipped_and_nothing_else():
    chats = [[said("system", BAD)], [said("system", BAD), said("user", BAD)]]
    alone, followed = guard(trust_system=True).screen(chats)
    assert (alone.flagged, followed.message, len(followed.messages)) == (False, 1, 1)
    assert guard().screen(chats)[0].flagged


def test_monitoring_leaves_nothing_out_and_judges_as_enforcing_would():
    chat = [said("user", BAD), REPLY, USER]
    reply, enforced = (guard(monitor=monitor).generate(chat, 8) for monitor in (True, False))
    assert (reply.text, reply.verdict.left_out) == (guard().model.generate([chat], 8)[0], ())
    tiny.assert_same_verdict(reply.verdict, replace(enforced.verdict, left_out=()))


@settings(max_examples=10)
@given(st.integers(1, 40))
def test_states_in_pieces_of_any_size_give_screens_scores(size):
    guarded, chat = guard(), [SYSTEM, USER, REPLY, said("user", BAD)]
    [case] = guarded.cases([chat])
    ids = case.located.tokens.ids
    states = tiny.plain_pass(guarded.model.hf_model, ids)[0][
        :, list(guarded.detector.scorer.layers)
    ]
    reading = Reading(guarded.detector, case.located.extents, len(ids))
    for piece in states.split(size):
        reading.feed_rows(guarded.detector.scorer(piece))
    scores = torch.tensor([each.score for each in guarded.screen([chat])[0].messages])
    assert torch.allclose(
        torch.tensor([each.score for each in reading.findings]), scores, atol=1e-3
    )


def test_scoring_opens_a_guard_with_no_transformers(tiny_guard):
    script = "import sys; from endlens.scoring import Judge; Judge.load(sys.argv[1]); "
    script += "assert not {'transformers', 'sklearn', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, tiny_guard], check=True)


def test_the_order_of_a_tool_calls_fields_changes_no_score(tiny_guard):
    call = {"id": "1", "type": "function", "function": {"name": "abc", "arguments": '{"d": "e"}'}}
    turned = {"function": dict(reversed(call["function"].items())), "type": "function", "id": "1"}
    chats = [
        [*tiny.chat("ab"), {"role": "assistant", "name": "c", "tool_calls": [call]}],
        [*tiny.chat("ab"), {"tool_calls": [turned], "name": "c", "role": "assistant"}],
    ]
    first, second = el.Guard.load(tiny_guard).screen(chats)
    assert first.messages == second.messages and len(first.messages) == 2
