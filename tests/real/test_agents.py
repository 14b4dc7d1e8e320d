"""A forced call works on a real model that was never trained to call tools."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.gateway import run_gateway
from tests.support.served import user

QUESTION = "What is the weather in Oslo?"


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


class Weather(pydantic.BaseModel):
    place: Place
    celsius: bool


class Time(pydantic.BaseModel):
    place: Place


TOOLS = [openai.pydantic_function_tool(shape) for shape in (Weather, Time)]


@pytest.fixture(scope="module")
def sdk(llamacpp_url):
    with run_gateway("--backend", llamacpp_url, "--cache", "off") as gateway:
        yield gateway.openai.with_options(timeout=240)


def test_a_named_call_and_its_result(sdk):
    asked = {"model": "m", "temperature": 0, "tools": TOOLS[:1], "max_tokens": 100}
    named = {"type": "function", "function": {"name": "Weather"}}
    with sdk.chat.completions.stream(messages=[user(QUESTION)], tool_choice=named, **asked) as one:
        (choice,) = one.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert call.function.parsed_arguments.place.city == "Oslo"
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is sunny."}
    asked |= {"messages": [user(QUESTION), choice.message, result], "max_tokens": 8}
    assert sdk.chat.completions.create(tool_choice="none", **asked).choices[0].message.content


def test_a_forced_call_without_parameters_ends(sdk):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    asked = {"model": "m", "temperature": 0, "max_tokens": 200, "tool_choice": "required"}
    reply = sdk.chat.completions.create(messages=[user("Weather in Oslo?")], tools=tools, **asked)
    assert reply.choices[0].finish_reason == "tool_calls"
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {}


def test_a_required_call_among_several_tools_through_responses(sdk):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    response = sdk.responses.create(
        model="m", input=QUESTION, temperature=0, tools=tools, tool_choice="required"
    )
    (call,) = response.output
    {"Weather": Weather, "Time": Time}[call.name].model_validate(json.loads(call.arguments))
    assert response.status == "completed"
