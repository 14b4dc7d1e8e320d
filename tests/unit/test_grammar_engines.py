"""Under the engines' own compilers, what fits can be written and what does not cannot."""

import json
import random
import re
from collections import Counter
from decimal import Decimal

import pytest

from benchmarks.grammars.engines import ENGINES
from benchmarks.grammars.measure import goes_as_any_object, measure
from gateway import grammar
from gateway.core.request import Format, Tools
from gateway.grammar import cost, fields, keys, regex, tgi
from gateway.grammar.automaton import Automaton
from gateway.pipeline.contract import Contract
from tests.support.shared_data import json_lines, shared_file

STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))
COLOUR = {"enum": ["red", "blue"]}
UUID = "123E4567-e89b-12d3-a456-426614174000"
TEXT = 'a\n\t"\\/\b\x01é中😀'


def holding(schema, **more):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]} | more


@pytest.fixture(params=["tgi", "interegular", "llguidance"])
def compiled(request):
    if request.param != "tgi":
        pytest.importorskip(request.param)
    return ENGINES[request.param]


CASES = {
    "escapes": (STRING, [TEXT, ""], [1, None]),
    "escapes in a length": (STRING | {"minLength": 2, "maxLength": 3}, ['\n"é'], ["\n", "\nabc"]),
    "escapes in a pattern": ({"pattern": '^a"\\s.+$'}, ['a"\n\\中'], ['a"b', "a b"]),
    "unanchored": ({"pattern": "b+", "minLength": 3}, ["a\nbc"], ["acd"]),
    "half anchored": ({"pattern": "^a|b$"}, ["ax", "xb"], ["xx"]),
    "negative": (INTEGER, [-12, 0, 2**63], [1.5, "1"]),
    "bounded": (INTEGER | {"minimum": -5, "maximum": 120}, [-5, 99, 120], [-6, 121, 1000]),
    "fraction": ({"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}, [1e-7, 1.5], [0, 1.51]),
    "date": (STRING | {"format": "date"}, ["2024-02-29"], ["2024-02-30", 2024]),
    "moment": (STRING | {"format": "date-time"}, ["2024-01-31T10:00:00.25+02:00"], ["2024-01-31"]),
    "uuid": (STRING | {"format": "uuid"}, [UUID], ["123"]),
    "email": (STRING | {"format": "email"}, ["a.b+c@example.com"], ["a.b"]),
    "const": ({"const": 'a^$."\n中'}, ['a^$."\n中'], ["a"]),
    "enum": ({"enum": ["a", None, 1, [1, {"b": 2}]]}, [None, 1, [1, {"b": 2}]], ["null", [1]]),
    "tuple": ({"prefixItems": [STRING, INTEGER], "items": NULL}, [[], ["a", 1, None]], [[1]]),
    "counted": ({"items": NULL, "minItems": 1, "maxItems": 2}, [[None]], [[], [None] * 3]),
    "other keys": (
        {"properties": {"name": INTEGER, "nick": NULL}, "additionalProperties": True},
        [{}, {"nick": None}, {"name": 1, "n": [{}], "names": "x"}],
        [{"name": "x"}, {"nick": 1}],
    ),
    "keyed": (
        {"patternProperties": {"^x-": INTEGER}, "additionalProperties": False},
        [{"x-a": 1, "x-": 2}],
        [{"y": 1}, {"x-a": None}],
    ),
    "a pattern for every key": ({"patternProperties": {"^.*$": INTEGER}}, [{"y": 1}], [{"y": ""}]),
    "deep and free": ({"type": "object"}, [{"a": [{"b": [[{"c": [TEXT]}]]}]}], [[]]),
    "rival branches": (
        {"anyOf": [holding(NULL), holding({"type": "object"})]},
        [{"a": None}, {"a": {"b": 1}}],
        [{"a": 1}],
    ),
    "Zod's optional": ({"anyOf": [{"not": {}}, COLOUR]}, ["red"], ["x", 1, {}]),
    "nested nothing": ({"anyOf": [{"anyOf": [{"not": True}, False]}, COLOUR]}, ["red"], [None]),
    "nothing by reference": ({"oneOf": [{"$ref": "#/$defs/no"}, COLOUR]}, ["red"], [1]),
    "endless recursion": ({"anyOf": [{"$ref": "#/$defs/loop"}, NULL]}, [None], [{"a": {}}]),
    "clashing types": ({"anyOf": [{"allOf": [STRING, INTEGER]}, NULL]}, [None], ["a", 1]),
    "clashing bounds": ({"anyOf": [INTEGER | {"minimum": 2, "maximum": 1}, NULL]}, [None], [1]),
    "impossible member": ({"anyOf": [holding({"not": {}}), NULL]}, [None], [{}, {"a": 1}]),
    "forbidden member": ({"properties": {"b": {"not": {}}}}, [{}], [{"b": 1}]),
    "not a type": ({"type": ["string", "null"], "not": NULL}, ["a"], [None]),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_exactly_what_fits_can_be_written(compiled, schema, good, bad):
    definitions = {"no": {"not": {}}, "loop": holding({"$ref": "#/$defs/loop"})}
    format = Format(schema=holding(schema, **{"$defs": definitions}))
    writable, check = compiled(format), grammar.compile_check(format)
    for value in good:
        for style in ({}, {"ensure_ascii": False, "separators": (",", ":")}):
            text = json.dumps({"a": value}, **style)
            assert check.complete(text) and writable(text), text
    for value in bad:
        text = json.dumps({"a": value})
        assert not check.complete(text) and not writable(text), text


@pytest.mark.parametrize(
    "text",
    [
        *(' {"a": 1}', '{ "a": 1}', '{"a":  1}', '{"a":\n1}', '{"a": 1 }', '{"a": 1} '),
        *('{"a": ' + "1" * 30 + "}", '{"a": 0.' + "3" * 30 + "}", '{"a": 1, "b": 2}'),
    ],
)
def test_a_model_cannot_run_on_in_blanks_digits_or_keys(compiled, text):
    writable = compiled(Format(schema=holding({"type": "number"})))
    assert writable('{"a": 1}') and not writable(text)


@pytest.mark.parametrize(
    ("count", "required", "published", "allowed"),
    [
        (2, 0, False, False),
        (2, 2, True, False),
        (9, 9, False, False),
        (2, 1, True, True),
        (9, 1, False, True),
        (9, 9, True, True),
    ],
)
def test_other_keys_are_allowed_where_they_are_likely_meant(count, required, published, allowed):
    schema = wide(count, NULL, required) | ({"$id": "urn:format"} if published else {})
    writable, value = ENGINES["tgi"](Format(schema=schema)), dict.fromkeys(schema["properties"])
    assert writable(json.dumps(value))
    assert writable(json.dumps(value | {"other": 1})) == allowed


def forced(**parameters):
    functions = [{"name": name, "parameters": one} for name, one in parameters.items()]
    return Contract(None, Tools(offered=functions, allowed=functions, required=True)).grammar


def call(name, arguments):
    return json.dumps({"name": name, "arguments": arguments})


@pytest.mark.parametrize(
    "parameters",
    [
        *(None, {}, {"type": "object"}, {"type": "object", "properties": {}}),
        {"type": "object", "properties": {}, "required": [], "title": "None"},
        {"$ref": "#/$defs/None", "$defs": {"None": {"type": "object", "properties": {}}}},
        {"type": "object", "properties": {"a": INTEGER}},
    ],
)
def test_a_forced_call_cannot_invent_an_argument(compiled, parameters):
    writable = compiled(forced(f=parameters))
    assert writable(call("f", {})) and not writable(call("f", {"b": 1}))


def test_a_forced_call_takes_the_free_arguments_that_it_asks_for(compiled):
    free = {"properties": {}, "additionalProperties": True}
    nested = holding({"type": "object", "properties": {}})
    writable = compiled(forced(none={}, free=free, nested=nested))
    assert writable(call("none", {})) and writable(call("free", {"b": [1]}))
    assert writable(call("nested", {"a": {"b": 1}})) and not writable(call("nested", {}))


def test_an_enum_value_that_looks_like_a_reference_stays_as_it_is(compiled):
    value = {"$ref": "#/$defs/d0"}
    assert compiled(forced(f=holding({"const": value})))(call("f", {"a": value}))


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_numbers_are_bounded_exactly(kind):
    rng = random.Random(0)

    def some():
        return Decimal(rng.randint(-1200, 1200)) / rng.choice([1, 1, 10, 100, 1000, 500])

    for _ in range(150):
        low, high = sorted([some(), rng.choice([some(), Decimal(0)])])
        names = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        bounds = dict(
            rng.sample(list(zip(names, map(float, (low, high)), strict=True)), rng.randint(1, 2))
        )
        format = Format(schema={"anyOf": [{"type": kind} | bounds, NULL]})
        pattern, check = re.compile(grammar.tgi_regex(format)), grammar.compile_check(format)
        near = [
            end + Decimal(step) for end in (low, high) for step in ("0", "1", "-1", ".001", "-.001")
        ]
        for value in [*near, *(some() for _ in range(20)), Decimal(0)]:
            text = str(int(value)) if kind == "integer" else f"{value:f}"
            assert bool(pattern.fullmatch(text)) == check.complete(text), (bounds, text)


def wide(count, value, required):
    names = [f"property_{number}" for number in range(count)]
    return {"properties": dict.fromkeys(names, value), "required": names[:required]}


@pytest.mark.parametrize("count", [30, 300, 3000])
@pytest.mark.parametrize("engine", ["tgi", "llguidance"])
def test_a_large_schema_still_binds_names_and_types(engine, count):
    if engine != "tgi":
        pytest.importorskip(engine)
    inner = {"$ref": "#/$defs/inner"}
    format = Format(schema=wide(count, inner, 1) | {"$defs": {"inner": wide(20, STRING, 0)}})
    writable = ENGINES[engine](format)
    assert writable(json.dumps({"property_0": {"property_3": TEXT}, f"property_{count - 1}": {}}))
    assert not writable("{}") and not writable('{"property_0": 1}')
    if count < 100 or engine != "tgi":
        assert not writable('{"property_0": {}, "property_1": "a"}')


def test_a_schema_that_is_slow_on_tgi_keeps_its_detail():
    def section(name):
        properties = {f"{word}_{name}": STRING for word in ("first", "second", "third")}
        properties |= {"id": {"pattern": "^[a-f]+$"}, "tags": {"items": INTEGER, "minItems": 1}}
        return {"properties": properties, "additionalProperties": True}

    format = Format(schema={"properties": {name: section(name) for name in "abf"}})
    outline = grammar.outline(format)
    assert not cost.is_quick(next(tgi._tries(outline))) and cost.is_quick(tgi.json_tree(outline))
    writable = ENGINES["tgi"](format)
    assert writable(json.dumps({"f": {"first_f": TEXT, "id": "ab", "tags": [1], "more": [{}]}}))
    for wrong in ({"first_f": 1}, {"id": "x"}, {"tags": []}, {"tags": ["a"]}):
        assert not writable(json.dumps({"f": wrong})), wrong


@pytest.mark.parametrize(
    "pattern", ["[ab]{6}a[ab]*", "(ab|cb)+d?", r'"([^"\\]|\\u[0-9]{4})*"x|y+x']
)
def test_the_states_that_tgi_scans_are_counted_as_its_parser_finds_them(pattern):
    minimal = pytest.importorskip("interegular").parse_pattern(pattern).to_fsm().reduce()
    reversal = cost.Reversal(Automaton(regex.parse(pattern), 10_000), cost.MAX_SECONDS)
    assert len(list(reversal.distinct())) == len(minimal.states)


def test_an_early_other_key_is_never_a_name():
    names = ["id", "ids", "name", "names", 'a"b', "long_name"]
    pattern = re.compile(regex.emit(keys.early_other_key(names, 3)))
    assert not any(pattern.fullmatch(json.dumps(name)) for name in names)
    for other in ("", "i", "idx", "nam", "nap", "name2", "names2", "long_name_2", "x"):
        assert pattern.fullmatch(json.dumps(other)), other


def test_many_tools_still_bind_their_names_on_tgi():
    tools = {f"tool_{number}": wide(number % 7 + 1, STRING, 1) for number in range(150)}
    writable = ENGINES["tgi"](forced(**tools))
    assert writable(call("tool_149", {"property_0": "a"}))
    assert not writable(call("other", {"property_0": "a"})) and not writable(call("tool_1", 1))


def test_the_measure_counts_each_way_to_fall_short():
    tests = [{"valid": True, "data": {"a": 2}}, {"valid": True, "data": {"a": 2, "b": 1}}]
    tests += [{"valid": False, "data": {"a": 1}}, {"valid": False, "data": {}}]
    case = {"schema": holding(INTEGER | {"multipleOf": 2}), "tests": tests}
    expected = Counter(schemas=1, accepted=1, valid=2, written=1, invalid=2, ruled_out=1)
    assert measure(ENGINES["tgi"], case) == expected
    assert measure(ENGINES["tgi"], {"schema": {"$ref": "other.json"}}) == Counter(schemas=1)
    assert goes_as_any_object(Format(schema={"type": "object"}))


def test_real_schemas_compile_and_steer():
    pytest.importorskip("llguidance")
    cases = random.Random(0).sample(json_lines(shared_file("schemas.jsonl")), 25)
    total = sum(
        (measure(ENGINES[e], case) for case in cases for e in ("tgi", "llguidance")), Counter()
    )
    assert total["accepted"] > 40 and not total["failed"] and total["any object"] <= 2


def test_an_engine_without_gbnf_gets_a_schema():
    format = Format(schema=holding(INTEGER))
    sent = holding(INTEGER, additionalProperties=False)
    assert fields.for_vllm(format, gbnf=False) == {"structured_outputs": {"json": sent}}
    assert json.loads(fields.for_sglang(format, gbnf=False)["json_schema"]) == sent
