"""Schemas, regexes and forced calls, under the engine's own grammar compiler."""

import json
import re

import jsonschema_rs
import pytest


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def forced(name, parameters):
    function = {"name": name} | ({"parameters": parameters} if parameters else {})
    choice = {"type": "function", "function": {"name": name}}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": choice}


SCHEMAS = {
    "negative": closed(n={"type": "integer", "minimum": -9, "maximum": -1}),
    "pattern": closed(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}),
    "date": closed(day={"type": "string", "format": "date"}),
    "constants": closed(a={"const": 'x\ny\t"z"'}, b={"enum": [None]}, c={"const": "größer"}),
    "optional": closed(unit={"anyOf": [{"not": {}}, {"enum": ["metric", "imperial"]}]}),
    "array": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_answer_fits_its_schema(engine, name):
    reply = engine.chat("Answer in JSON.", max_tokens=80, response_format=format_of(SCHEMAS[name]))
    assert reply.finish == "stop"
    jsonschema_rs.validate(SCHEMAS[name], json.loads(reply.text))


def test_any_json_object(chat_model, stream):
    question = 'Write this JSON and nothing else: {"city": "Oslo"}'
    reply = chat_model.chat(question, stream, response_format={"type": "json_object"})
    assert reply.finish == "stop" and type(json.loads(reply.text)) is dict


@pytest.mark.parametrize("pattern", [r"^(yes|no), \d{3}$", "你好🎲", "a\ufffd"])
def test_the_answer_matches_its_regex(engine, pattern):
    engine.needs("regex")
    reply = engine.chat("Answer.", response_format={"type": "regex", "value": pattern})
    assert re.fullmatch(pattern, reply.text) and reply.finish == "stop"


def test_vllms_own_field_works(engine):
    engine.needs("regex")
    reply = engine.chat("Is the sky blue?", extra_body={"guided_choice": ["yes", "no"]})
    assert reply.text in ("yes", "no")


@pytest.mark.parametrize("given", ["absent", "empty"])
def test_a_forced_call_with_no_parameters(engine, stream, given):
    parameters = {"type": "object", "properties": {}} if given == "empty" else None
    reply = engine.chat("What time is it?", stream, **forced("now", parameters))
    assert (json.loads(reply.calls["now"]), reply.finish) == ({}, "tool_calls")


def test_a_forced_call_writes_newlines_and_tabs(engine, stream):
    """The model is shown the call, and its strings are free: only the grammar could stop it."""
    arguments = {"text": "all:\n\tmake"}
    function = {"name": "write_file", "arguments": json.dumps(arguments)}
    asked = {"role": "user", "content": "Write the Makefile."}
    shown = [
        asked,
        {
            "role": "assistant",
            "tool_calls": [{"id": "call_1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "The disk was full. Call it again."},
    ]
    tool = forced("write_file", closed(text={"type": "string"}))
    reply = engine.chat([*shown, *shown, asked], stream, max_tokens=80, **tool)
    assert (json.loads(reply.calls["write_file"]), reply.finish) == (arguments, "tool_calls")


@pytest.mark.unrecorded(but_on="tgi-probe")
def test_json_longer_than_one_of_tgis_calls(probe):
    if probe.dialect.name == "ollama":
        pytest.skip("with the blanks that Ollama's grammar allows, this outgrows the context")
    rows = [f"{number:03}" * 10 for number in range(36)]
    schema = closed(**{f"r{place}": {"const": row} for place, row in enumerate(rows)})
    reply = probe.chat("Answer.", max_tokens=2000, response_format=format_of(schema))
    assert list(json.loads(reply.text).values()) == rows
    assert reply.finish == "stop" and reply.usage.completion_tokens > 1024
