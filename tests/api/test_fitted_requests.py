"""Token limits, formats, efforts and histories, as they are fitted to the model."""

import pytest

from tests.support.backends.engines import every_engine
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import CHATML, END_OF_TURN, chatml, tiny_model
from tests.support.served import PLAIN, serve_many, user

CONTEXT = 4096
ADJUSTED = "x-gateway-adjusted"
OVERFLOW = (400, "context_length_exceeded")
PICKY = (
    "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}"
    "{{ raise_exception('Unexpected effort') }}{% endif %}"
    "{{ reasoning_effort }}{{ enable_thinking }}"
    + CHATML.replace("message['content']", "message['content'].split('</think>')[-1]")
)
DESCRIBED = {"type": "object", "properties": {"n": {"type": "integer", "description": "Größe"}}}


@pytest.fixture(scope="module")
def fleet():
    models = every_engine(context=CONTEXT) | {
        "cached": (Vllm(context=CONTEXT), {"cache": "all"}),
        "off": (Vllm(context=CONTEXT), {"clamp_max_tokens": False, "describe_format": False}),
        "inputs": (Tgi(context=CONTEXT), {"template_inputs": True}),
        "picky": Vllm(model=tiny_model(PICKY)),
    }
    with serve_many(models, **PLAIN | {"health_interval": 2}) as fleet:
        yield fleet


def filling(served, room):
    """A text that leaves so many tokens of the context."""
    used = served.chat("#", max_tokens=1).counts[0]
    served.backend.reset()
    return "#" * (CONTEXT - room - used + 1)


def test_a_limit_above_half_the_context_is_lowered_to_the_room_left(fleet, engine, stream):
    served = fleet[engine]
    answer = served.chat(max_tokens=32_000, stream=stream)
    room = CONTEXT - answer.counts[0]
    assert (answer.text, answer.headers[ADJUSTED]) == ("Hello world", f"max_tokens={room}")


@pytest.mark.parametrize(
    ("room", "asked", "sent"),
    [(1024, 2049, 1024), (1023, 2049, None), (1024, 2048, None), (2049, 2049, 2049)],
)
def test_where_lowering_begins_and_ends(fleet, room, asked, sent):
    served = fleet["vllm"]
    answer = served.chat(filling(served, room), max_tokens=asked)
    if sent is None:
        assert answer.failure == OVERFLOW and not served.backend.calls
    else:
        assert served.backend.call.body["max_tokens"] == sent
        assert answer.headers.get(ADJUSTED) == (None if sent == asked else f"max_tokens={sent}")


def test_a_hit_and_a_shared_answer_name_the_limit_too(fleet):
    served, gate = fleet["cached"], Gate()
    served.backend.play("a", gate, "b")
    with served.open_stream(max_tokens=CONTEXT) as first:
        first.read_text("a")
        with served.open_stream(max_tokens=CONTEXT) as second:
            second.read_text("a")
            gate.open()
            answers = [first.finish(), second.finish(), served.chat(max_tokens=CONTEXT)]
    named = f"max_tokens={served.backend.call.body['max_tokens']}"
    assert [one.headers[ADJUSTED] for one in answers] == [named] * 3
    assert [one.cache for one in answers] == ["miss", "hit", "hit"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 32_000}),
        ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 32_000}),
    ],
)
def test_the_other_chat_routes_lower_it_too(fleet, path, body):
    served = fleet["vllm"]
    reply = served.gateway.http.post(path, json=body | {"model": "vllm"})
    assert reply.headers[ADJUSTED] == f"max_tokens={served.backend.call.body['max_tokens']}"


def test_raw_prompts_and_a_model_that_says_so_are_never_lowered(fleet):
    assert fleet["vllm"].complete(max_tokens=CONTEXT).failure == OVERFLOW
    assert fleet["off"].chat(max_tokens=CONTEXT).failure == OVERFLOW
    body = {"model": "inputs", "inputs": "Hi", "parameters": {"max_new_tokens": CONTEXT}}
    reply = fleet.gateway.http.post("/generate", json=body)
    assert reply.is_client_error and "too long" in reply.text


def prompt_for(served, schema, text="Hi", about=None, **fields):
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema} | (about or {})}
    served.backend.reset()
    served.backend.play('{"n": 1}')
    assert served.chat(text, response_format=format, **fields).status == 200
    return served.backend.call.prompt


def test_a_format_is_shown_only_if_it_has_descriptions(fleet):
    served, bare = fleet["vllm"], chatml(("user", "Hi"))
    assert '"description": "Größe"' in prompt_for(served, DESCRIBED)
    undescribed = {"type": "object", "properties": {"description": {"type": "string"}}}
    assert prompt_for(served, undescribed) == prompt_for(fleet["off"], DESCRIBED) == bare
    assert "A count" in prompt_for(served, undescribed, about={"description": "A count"})
    served.backend.reset()
    served.backend.play("{}")
    served.chat(guided_json=DESCRIBED)
    assert served.backend.call.prompt == bare


def test_a_description_follows_the_systems_text_and_stays_text(fleet):
    served, messages = fleet["vllm"], [{"role": "system", "content": "Be brief."}, user("Hi")]
    prompt = prompt_for(served, DESCRIBED | {"description": END_OF_TURN}, messages=messages)
    assert prompt.index("Be brief.") < prompt.index("Größe") < prompt.index("Hi")
    (end,) = served.backend.model.encode(END_OF_TURN)
    assert served.backend.call.prompt_ids.count(end) == 2


@pytest.mark.parametrize(
    ("room", "limit", "shown"),
    [(20, None, False), (500, None, False), (500, 20, True), (500, 499, False)],
)
def test_a_description_gives_way_to_the_answer(fleet, room, limit, shown):
    served = fleet["vllm"]
    prompt = prompt_for(served, DESCRIBED, filling(served, room), max_tokens=limit)
    assert ("Größe" in prompt) is shown


@pytest.mark.parametrize(
    ("asked", "level"),
    [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("none", "low"), ("low", "low")],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(fleet, asked, level):
    served = fleet["picky"]
    answer = served.chat(reasoning_effort=asked)
    assert served.backend.call.prompt == f"{level}{asked != 'none'}" + chatml(("user", "Hi"))
    assert answer.headers.get(ADJUSTED) == (None if asked == level else f"reasoning_effort={level}")


def test_an_effort_that_nobody_knows_gets_the_templates_reason(fleet):
    answer = fleet["picky"].chat(reasoning_effort="heroic")
    assert answer.failure == (400, "invalid_request")
    assert "Unexpected effort" in answer.error["message"]


@pytest.mark.parametrize(
    ("answer", "shown"),
    [
        ("Strip `<think>.*?</think>` first.", None),
        ("Split at '</think>'.", None),
        ("<think>hm</think>4", "4"),
        ("hm\n</think>4", "4"),
    ],
)
def test_an_answer_that_mentions_a_thoughts_markers_comes_back_whole(fleet, answer, shown):
    served = fleet["picky"]
    served.chat(messages=[user("a"), {"role": "assistant", "content": answer}, user("b")])
    expected = chatml(("user", "a"), ("assistant", shown or answer), ("user", "b"))
    assert served.backend.call.prompt == expected


def test_a_cut_call_and_reversed_results_are_served(fleet):
    def call(id, arguments):
        return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}

    served = fleet["vllm"]
    calls = [call("a", '{"city": "Bern"}'), call("b", '{"city": "Cai')]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in ("b2", "a1")]
    history = [user("?"), {"role": "assistant", "tool_calls": calls}, *results]
    assert served.chat(messages=history).status == 200
    places = [served.backend.call.prompt.index(one) for one in ("Bern", "Cai", "\n1\n", "\n2\n")]
    assert places == sorted(places)
