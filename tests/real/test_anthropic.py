"""Anthropic's SDK against a real model."""

import anthropic
import pytest

from tests.support.gateway import run_gateway
from tests.support.served import user

GREEDY = {"model": "m", "max_tokens": 40, "extra_body": {"temperature": 0}}
QUESTION = [user("What is the capital of France?")]
WEATHER = {
    "name": "weather",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


@pytest.fixture(scope="module")
def messages(real_model):
    with (
        run_gateway("--local", "--cache", "off") as gateway,
        anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client,
    ):
        yield client.messages


def test_text_a_stream_and_their_count(messages):
    whole = messages.create(messages=QUESTION, **GREEDY)
    assert "Paris" in whole.content[0].text
    with messages.stream(messages=QUESTION, stop_sequences=["Paris"], **GREEDY) as stream:
        text, last = "".join(stream.text_stream), stream.get_final_message()
    assert text == whole.content[0].text.partition("Paris")[0]
    assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", "Paris")
    counted = messages.count_tokens(model="m", messages=QUESTION).input_tokens
    assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens


def test_a_last_assistant_turn_is_continued(messages):
    begun = {"role": "assistant", "content": "The capital of France is"}
    assert messages.create(messages=[*QUESTION, begun], **GREEDY).content[0].text[:6] == " Paris"


def test_a_forced_call_and_its_result(messages):
    history, forced = [user("What is the weather in Oslo?")], {"type": "tool", "name": "weather"}
    asked = messages.create(messages=history, tools=[WEATHER], tool_choice=forced, **GREEDY)
    (call,) = asked.content
    assert (asked.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is raining."}
    history += [asked.to_param(), user([result])]
    answer = messages.create(
        messages=history, tools=[WEATHER], tool_choice={"type": "none"}, **GREEDY
    )
    assert [block.type for block in answer.content] == ["text"]
