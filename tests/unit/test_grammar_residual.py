"""TGI starts a grammar anew in each call, so a later call gets the grammar for the rest."""

import itertools
import json
import re

import pytest

from gateway.core.request import Format
from gateway.grammar.fields import for_tgi

FILES = {
    "type": "object",
    "properties": {
        "files": {"type": "array", "items": {"$ref": "#/$defs/file"}, "minItems": 1},
        "more": {"type": "array", "items": {"type": "null"}},
    },
    "required": ["files"],
    "additionalProperties": True,
    "$defs": {
        "file": {
            "properties": {"text": {"type": "string"}, "size": {"type": "number", "minimum": 0}},
            "required": ["text", "size"],
        }
    },
}


def rest(format, written):
    fields = for_tgi(format, written)
    return fields if fields is None else fields["grammar"]["value"] if fields else ""


@pytest.mark.parametrize(
    "pattern",
    [
        "(ab)*c",
        "a{2,3}b?",
        "(a|ab)(c|bc)",
        "(a?b?){2}c",
        "(a*)*b",
        "(a{2}|b){2,}",
        "[^b]+b|a",
        "a?b?",
    ],
)
def test_the_rest_matches_exactly_what_would_complete_the_text(pattern):
    texts = ["".join(one) for size in range(5) for one in itertools.product("abc", repeat=size)]
    for written in texts[1:40]:
        after = rest(Format(regex=pattern), written)
        for more in texts:
            allowed = after is not None and re.fullmatch(after, more)
            assert bool(allowed) == bool(re.fullmatch(pattern, written + more)), (written, more)


def test_json_can_be_resumed_at_every_character():
    value = {"files": [{"text": '中\n"\x01', "size": 1.5}], "more": [None], "x": [{}]}
    text, format = json.dumps(value, ensure_ascii=False), Format(schema=FILES)
    for end in range(1, len(text)):
        after = re.compile(rest(format, text[:end]))
        assert after.fullmatch(text[end:]), text[:end]
        assert not after.fullmatch(text[end:-1])
    assert for_tgi(format, text) == {}


def test_the_rest_does_not_grow_with_the_text():
    format, item = Format(schema=FILES), '{"text": "' + "中文" * 50 + '", "size": 1}, '
    short, long = ('{"files": [' + item * count + '{"text": "a' for count in (1, 1000))
    assert rest(format, long) == rest(format, short)
    assert len(rest(format, long)) < len(rest(format, "")) * 1.2


def test_text_that_has_left_the_grammar_has_no_rest():
    assert for_tgi(Format(schema=FILES), '{"files": 1') is None
    assert for_tgi(Format(regex="a+"), "ab") is None
