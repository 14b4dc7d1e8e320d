"""On every engine: a format is sent to the backend, and the finished text is checked."""

import json

import pydantic
import pytest

from tests.support.backends.script import Gate
from tests.support.served import user

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
JSON_OBJECT = {"type": "json_object"}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": value}}


def regex(value):
    return {"type": "regex", "value": value}


def skip_unless_taken(served, wanted):
    if wanted["type"] == "regex" and not served.backend.takes_regex:
        pytest.skip("this engine refuses a regex")


INTEGER = schema({"type": "integer"})

# Format, a text that obeys it, and texts that do not.
FORMATS = {
    "schema": (schema(NUMBER), '{"n": 1}', ["Sure!", '{"n":"x"}', '{"n": 1} ok', '{"n": 1']),
    "tgi json": ({"type": "json", "value": NUMBER}, '{"n": 1}', ["{}"]),
    "tgi json as text": ({"type": "json", "value": json.dumps(NUMBER)}, '{"n": 1}', ["{}"]),
    "tgi json_object": (JSON_OBJECT | {"value": NUMBER}, '{"n": 1}', ["{}"]),
    "json_object": (JSON_OBJECT, '{"a": [1, {"b": null}]}', ["[1]", '"a"', '{"a": NaN}']),
    "root array": (schema({"type": "array", "items": {"type": "integer"}}), "[1]", ['["a"]']),
    "root $ref": (schema({"$ref": "#/$defs/n", "$defs": {"n": NUMBER}}), '{"n": 1}', ["{}"]),
    "bounds": (
        schema({"properties": {"n": {"maximum": 5, "type": "integer"}}}),
        '{"n": 5}',
        ['{"n": 6}'],
    ),
    "regex": (regex("[0-9]{3}"), "123", ["123 ok", "x123", "123\n"]),
    "anchors": (regex("^(yes|no)$"), "no", ["nope"]),
    "alternation": (regex("a|ab"), "ab", ["abb"]),
    "shorthand": (regex(r"\d{2}-\w"), "12-a", ["12-"]),
    "nested repeats": (regex("(a+)+b"), "aab", ["a" * 200]),
}


@pytest.mark.parametrize("case", FORMATS)
def test_only_text_that_obeys_the_format_is_an_answer(served, stream, case):
    wanted, good, bad_texts = FORMATS[case]
    skip_unless_taken(served, wanted)
    served.backend.play(good[:1], good[1:])
    assert served.chat(response_format=wanted, stream=stream).outcome == (good, "stop")
    assert served.backend.call.grammar
    for bad in bad_texts:
        served.backend.play(bad)
        answer = served.chat(response_format=wanted, stream=stream)
        assert answer.error and answer.error["code"] == "format_violation", bad
        assert answer.status == 422 or stream


def test_a_regex_is_enforced_or_refused(served):
    answer = served.chat(response_format=regex("Hello .*"))
    if served.backend.takes_regex:
        assert answer.text == "Hello world" and served.backend.call.grammar
    else:
        assert answer.failure == (400, "unsupported_parameter") and served.backend.calls == []


def test_a_sampled_answer_gets_three_attempts_with_other_seeds(served):
    served.backend.play_each(["no"], ["no"], ["123"], ["no"])
    answer = served.chat(response_format=INTEGER, seed=1)
    assert (answer.text, answer.counts[1]) == ("123", 2)
    assert served.chat(response_format=INTEGER, seed=1).failure == (422, "format_violation")
    seeds = [call.seed for call in served.backend.calls]
    assert len(set(seeds)) == 3 and seeds[:3] == seeds[3:]


def test_a_greedy_answer_is_not_tried_again(served):
    assert served.chat(response_format=INTEGER, temperature=0).status == 422
    assert len(served.backend.calls) == 1


def test_a_stream_that_has_sent_text_is_not_restarted(served):
    served.backend.play("12", gate := Gate(), "x")
    with served.open_stream(response_format=INTEGER) as reply:
        reply.read_text("12")
        gate.open()
        assert reply.finish().failure == (200, "format_violation")
    assert len(served.backend.calls) == 1


@pytest.mark.parametrize(
    ("wanted", "script", "passes"),
    [
        (schema(NUMBER), ['{"n"', ":"], True),
        (JSON_OBJECT, ["{", " "], True),
        (JSON_OBJECT, ["Sure", "!"], False),
        (regex("[0-9]{3}"), ["1", "2"], False),
        (regex("[0-9]+"), ["1", "2"], True),
    ],
)
def test_text_cut_by_the_limit(served, stream, wanted, script, passes):
    skip_unless_taken(served, wanted)
    served.backend.play(*script, " ")
    answer = served.chat(response_format=wanted, max_tokens=2, stream=stream)
    if passes:
        assert answer.outcome == ("".join(script), "length")
    else:
        assert answer.error["code"] == "format_violation"


@pytest.mark.parametrize(
    "wanted",
    [
        regex("(yes"),
        regex(r"(a)\1"),
        regex("(?<=a)b"),
        regex("a{2,1}"),
        regex(5),
        {"type": "regex"},
        {"type": "json", "value": "{bad"},
        {"type": "json_schema"},
        {"type": "yaml"},
        schema({"type": "nope"}),
        schema({"properties": {"a": {"$ref": "#/$defs/missing"}}}),
        schema({"properties": {"a": {"type": "string", "pattern": "("}}}),
    ],
    ids=json.dumps,
)
def test_a_format_that_cannot_compile_is_a_400(served, wanted):
    answer = served.chat(response_format=wanted)
    assert answer.status == 400 and answer.blames("response_format")
    assert served.backend.calls == []


@pytest.mark.parametrize("pattern", [r"\byes", r"\p{L}+", "a$|^b", r"\x{61}", r"\Aa\z", ""])
def test_a_regex_that_could_crash_the_backend_is_translated_or_refused(served, pattern):
    assert served.chat(response_format=regex(pattern), temperature=0).status in (200, 400, 422)
    assert not any(call.refusal for call in served.backend.calls)


def test_a_ref_is_never_fetched(served):
    wanted = schema(
        {"properties": {"a": {"$ref": f"http://localhost:{served.backend.port}/schema.json"}}}
    )
    assert served.chat(response_format=wanted).status == 400
    assert "/schema.json" not in served.backend.paths


@pytest.mark.parametrize("names", [("why", "answer"), ("answer", "why")])
def test_properties_keep_their_order(served, names):
    properties = {name: {"type": "string"} for name in names}
    served.backend.play(json.dumps(dict.fromkeys(names, "")))
    served.chat(response_format=schema({"properties": properties, "required": sorted(names)}))
    sent = json.dumps(served.backend.call.grammar)
    assert sent.index(names[0]) < sent.index(names[1])


def test_the_sdk_parses_a_nested_model(served):
    class Home(pydantic.BaseModel):
        city: str
        zip: str | None

    class Person(pydantic.BaseModel):
        age: int = pydantic.Field(ge=0)
        home: Home

    person = Person(age=36, home=Home(city="Oslo", zip=None))
    served.backend.play(person.model_dump_json())
    reply = served.gateway.openai.chat.completions.parse(
        model=served.name, messages=[user("Who?")], response_format=Person
    )
    assert reply.choices[0].message.parsed == person
