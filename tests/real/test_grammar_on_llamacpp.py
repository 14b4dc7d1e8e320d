"""llama.cpp really enforces what the gateway sends. It answers 200 even when it does not."""

import json

import httpx
import pytest

from gateway.core.request import Format
from gateway.grammar import compile_check
from gateway.upstream.dialects.base import Facts
from gateway.upstream.dialects.llamacpp import LlamaCpp
from tests.support.shared_data import json_lines, shared_file

# Left alone the model continues this in prose, which fails every check below.
PROMPT = "Once upon a time, there"


def generate(url, format, tokens):
    body = {"prompt": PROMPT, "n_predict": tokens, "temperature": 0}
    body |= LlamaCpp(Facts("m", "unknown")).constraint(format)
    reply = httpx.post(f"{url}/completion", json=body, timeout=240, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()["content"], reply.json()["stop_type"] == "limit"


def holding(schema):
    return {"properties": {"a": schema}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\d{3}$",
        "(?i)yes|no",
        ".{1,3}?\n\nCode:",
        r'"\]\\-\^ ::= #',
        "[中-丰]😀",
        "7((a?){2}|b{0,2}){0,2}c{0}",
    ],
)
def test_a_regex_is_enforced(llamacpp_url, pattern):
    format = Format(regex=pattern)
    text, cut = generate(llamacpp_url, format, 16)
    assert compile_check(format).problem(text, cut) is None, text


def test_a_regex_past_the_repetition_limit_is_enforced(llamacpp_url):
    text, cut = generate(llamacpp_url, Format(regex="[0-9]{900}" * 3 + "(a*)*"), 4)
    assert cut and text.isdigit(), text


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^\d{3}$"},
        {"type": "string", "pattern": r"^(?!0)[\]\-]\.é(x|)$"},
        {"type": "integer", "exclusiveMinimum": 40, "maximum": 42.5},
        {"type": "array", "prefixItems": [{"const": 'a"\\'}, {"type": "null"}], "items": False},
        {"oneOf": [{"type": "boolean"}, False]},
    ],
)
def test_a_schema_is_enforced(llamacpp_url, schema):
    format = Format(schema=schema)
    text, _ = generate(llamacpp_url, format, 24)
    assert compile_check(format).problem(text, cut=False) is None, text


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        holding(True),
        holding({"$ref": "#"}) | {"required": []},
        holding({"type": "string", "pattern": r"\w@"}),
        holding({"type": "string", "pattern": r"^(\d*)*$"}),
        holding({"type": "string", "pattern": r"^([a-z]{1,15}\.){1,30}$"}),
        holding({"type": "string", "minLength": 2500, "maxLength": 5000}),
        holding({"type": "array", "items": {"type": "integer"}, "maxItems": 500}),
        holding({"type": "integer", "minimum": -(2**53) + 1, "maximum": 1e300}),
        {"properties": {"é]\\": {"format": "uri"}}, "additionalProperties": {"type": "null"}},
        {"properties": {"": {"type": "integer"}}},
        {"properties": {"$ref": {"type": "integer"}}},
    ],
)
def test_an_awkward_schema_is_not_dropped(llamacpp_url, schema):
    assert_begins_an_object(llamacpp_url, schema)


def test_the_schemas_that_real_clients_send_are_not_dropped(llamacpp_url):
    schemas = {}
    for request in json_lines(shared_file("client-requests.jsonl")):
        given = (request["body"] or {}).get("response_format") or {}
        schema = given.get("json_schema", {}).get("schema", given.get("value"))
        if isinstance(schema, dict):
            schemas[json.dumps(schema)] = schema
    assert len(schemas) >= 4
    for schema in schemas.values():
        assert_begins_an_object(llamacpp_url, schema)


def assert_begins_an_object(url, schema):
    format = Format(schema=schema)
    text, cut = generate(url, format, 4)
    assert text.lstrip().startswith("{"), text
    assert compile_check(format).problem(text, cut) is None, text


def test_a_very_wide_object_is_not_dropped(llamacpp_url):
    names = [f"{number * 7919:x}_property" for number in range(2500)]
    schema = {"properties": {name: {"type": "null"} for name in names}}
    assert_begins_an_object(llamacpp_url, schema)
