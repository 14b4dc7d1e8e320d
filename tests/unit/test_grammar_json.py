"""JSON answers are checked against the caller's schema, and engines get one that they survive."""

import json
import random
import re

import jsonschema_rs
import pytest

from gateway.core.errors import GatewayError
from gateway.core.request import Format
from gateway.grammar import backend_schema, compile_check, tgi_regex

ROOT = {"$ref": "#"}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
OBJECT = {"type": "object"}
INTEGER = {"type": "integer"}
COUNTED = {"type": "object", "properties": {"n": INTEGER}, "required": ["n"]}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": ROOT}}}


def problem(schema, text, cut=False):
    return compile_check(Format(schema=schema)).problem(text, cut)


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def closed(schema):
    return schema | {"additionalProperties": False}


def doubling(levels):
    refs = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(levels)}
    return {"$defs": refs | {f"d{levels}": INTEGER}, "$ref": "#/$defs/d0"}


def nested(levels, wrap, inner):
    for _ in range(levels):
        inner = wrap(inner)
    return inner


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        *(
            "Sure!",
            '{"n":"x"}',
            "{}",
            '{"n":1} ok',
            '{"n":1}{',
            '{"n":1},',
            '{"n":NaN}',
            "[1",
            "12",
        ),
        *('"abc', '{"n":01', '{"n":1,}', "{n", '{"n" 1', '{"n":tx', '{"n":"\\x', '{"n":"a\nb'),
        *('{"n":[1}', "```json\n{", '{"n":1.e', "\u2003{", '{"n":1,t', '{"n":1,"a":"\\ud800"}'),
    ],
)
def test_wrong_answers_fail_cut_or_not(text, cut):
    assert problem(COUNTED, text, cut)


def test_the_reason_says_where_and_does_not_quote_the_answer():
    assert problem(COUNTED, '{"n":"secret"}') == "it breaks the schema's 'type' at '/n'"


def random_value(rng, depth=3):
    if depth and rng.random() < 0.6:
        items = [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
        return rng.choice([items, {f'k"{i}': item for i, item in enumerate(items)}])
    return rng.choice([None, True, False, 0, -12, 1.5e-9, 2.25, "", "a", 'é\n"\\😀', "}]"])


def test_every_prefix_of_a_document_passes_only_when_cut():
    rng = random.Random(0)
    for _ in range(200):
        style = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
        text = " \n" + json.dumps({"a": random_value(rng)}, **style)
        assert problem(OBJECT, text + "\n") is None
        for end in range(len(text)):
            assert problem(OBJECT, text[:end], cut=True) is None, text[:end]
            assert problem(OBJECT, text[:end])


def test_a_cut_text_passes_exactly_when_some_ending_makes_it_json():
    def parses(text):
        try:
            return json.loads(text) is not ...
        except ValueError:
            return False

    rng = random.Random(0)
    closers = ["".join(rng.choices("]}", k=k)) for k in range(4) for _ in range(60)]
    tails = ["", "0", '"', '":0', ":0", '"":0', "rue"]
    endings = {tail + closer for tail in tails for closer in closers}
    pieces = [*'[]{},:"1-. t', '"a"', '{"a":']
    for _ in range(600):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 3)))
        text = text if len(re.findall(r"[\[{]", text)) == 3 else rng.choice(["[", '{"a":']) + text
        possible = any(parses(text + ending) for ending in endings)
        assert (problem({}, text, cut=True) is None) == possible, text


def test_a_cut_number_may_have_had_more_digits():
    schema = {"type": "integer", "minimum": 100}
    assert problem(schema, "12", cut=True) is None
    assert problem(schema, "12 ", cut=True)
    assert problem(schema, "12")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^(?!\.)(?!.*\.\.)(?=.*@)[a-z.@]+$"}, "a.b@c", [".a@c", "a..b@c", "a", "A@"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}, 5, ["-", "1x"]),
        ({"pattern": r"^\p{L}{1,30}$"}, "é", ["1"]),
        ({"pattern": "^.{1,1000}$"}, "é", [""]),
        ({"format": "date"}, "2024-02-29", ["2023-02-29"]),
        ({"items": [INTEGER]}, [1, "a"], [["a"]]),
        ({"$schema": "https://json-schema.org/draft-07/schema", "const": 1}, 1, [2]),
        ({"$schema": "draft-04", "minimum": 1, "exclusiveMinimum": True}, 2, [1]),
        ({"$schema": "urn:mine", "const": {"id": "x"}}, {"id": "x"}, [{}]),
        (TREE, {"kids": [{"kids": []}]}, [{"kids": [{"kids": [1]}]}]),
    ],
)
def test_the_original_schema_is_enforced(schema, good, bad):
    assert problem(schema, json.dumps(good)) is None
    assert all(problem(schema, json.dumps(value)) for value in bad)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "urn:example:other"}, "never fetched"),
        (holding({"$ref": "other.json#/a"}), "never fetched"),
        ({"$ref": "#/$defs/missing"}, "points to no schema"),
        (ROOT, "back to itself"),
        (holding({"anyOf": [INTEGER, {"$ref": "#/properties/a"}]}), "back to itself"),
        ({"$dynamicRef": "#a"}, "$dynamicRef"),
        ({"type": "text"}, "/type, expected object"),
        (holding({"pattern": "(a"}), "/properties/a/pattern"),
        ({"pattern": r"(a)\1"}, "backreference"),
        ({"pattern": "^(?=a)a|b"}, "lookaround"),
        ({"pattern": "(a{1000}){1000}"}, "too large"),
        ({"anyOf": [{"pattern": f"a{i}"} for i in range(101)]}, "different patterns"),
        ({"description": "a" * 300_000}, "longer"),
        ({"$schema": DRAFT_7, "type": "array", "prefixItems": 5}, "wrong type"),
        (doubling(40), "written out"),
        (nested(30, lambda s: {"allOf": [s], "unevaluatedProperties": False}, {}), "written out"),
        (nested(110, lambda s: {"items": s}, {}), "nest"),
        (nested(5000, lambda s: {"items": s}, {}), "nest"),
    ],
)
def test_a_refusal_names_the_construct(schema, named):
    with pytest.raises(GatewayError, match=re.escape(named)) as refusal:
        compile_check(Format(schema=schema, param="grammar"))
    assert (refusal.value.status, refusal.value.param) == (400, "grammar")


def test_an_id_cannot_hide_a_definition_from_the_limits():
    inner = doubling(40) | {"$id": "urn:inner", "not": {"$ref": "#/$defs/d0"}}
    schema = {"$defs": {"inner": inner, "d0": INTEGER}, "$ref": "#/$defs/inner/not"}
    assert problem(schema, "1") is None


@pytest.mark.parametrize(
    ("schema", "fits"),
    [
        ({"type": "array", "anyOf": [{"items": ROOT}, {"items": ROOT, "minItems": 1}]}, False),
        ({"allOf": [{"items": ROOT}, {"contains": ROOT}], "unevaluatedItems": ROOT}, True),
    ],
)
def test_branching_recursion_does_not_take_exponential_time(schema, fits):
    assert (problem(schema, "[" * 200 + "1" + "]" * 200) is None) == fits


def test_deep_answers_do_not_reach_the_validator():
    assert "too deep" in problem({"items": ROOT}, "[" * 1000 + "]" * 1000)
    assert problem({"items": ROOT}, "[" * 100_000 + "]" * 100_000)


def test_the_work_of_one_check_is_bounded():
    wide = {"anyOf": [{"pattern": f"1[01]{{900}}x{i}"} for i in range(50)]}
    assert "too long to check" in problem(wide, json.dumps("10" * 50_000))
    ordinary = {"properties": {str(i): {"pattern": "^.{1,1000}$"} for i in range(50)}}
    assert problem(ordinary, json.dumps({str(i): "a" * 1000 for i in range(50)})) is None


def test_a_shared_part_is_not_copied_without_bound():
    schema = holding({"const": "a" * 100_000}) | {"anyOf": [{"required": ["a"]}] * 5000}
    assert len(json.dumps(backend_schema(Format(schema=schema)))) < 2_000_000


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (INTEGER | {"minimum": -(2**53) + 1, "maximum": 2**53 - 1}, INTEGER),
        (INTEGER | {"exclusiveMinimum": 0, "maximum": 9.5}, INTEGER | {"minimum": 1, "maximum": 9}),
        ({"pattern": r"^\d{3}$"}, {"type": "string", "pattern": "^[0-9]{3}$"}),
        (
            {"pattern": "^(?!ab)[ab]+$", "maxLength": 3},
            {"type": "string", "pattern": "^[a-b]{1,3}$"},
        ),
        ({"pattern": "^(a*)*$"}, {"type": "string"}),
        ({"pattern": r"^\p{L}$"}, {"type": "string"}),
        ({"pattern": '^"$'}, {"type": "string", "pattern": r"^[\x5C][\x22]$"}),
        ({"type": "string", "maxLength": 2000, "format": "iri"}, {"type": "string"}),
        ({"type": ["integer", "null"]}, {"anyOf": [INTEGER, {"type": "null"}]}),
        ({"type": "null", "enum": ["a", None]}, {"enum": [None]}),
        ({"oneOf": [INTEGER, False]}, INTEGER),
        ({"allOf": [COUNTED, {"required": ["n"]}]}, closed(COUNTED)),
        ({"properties": {"no": False}}, OBJECT),
    ],
)
def test_ollama_gets_only_what_it_survives(given, sent):
    assert backend_schema(Format(schema=holding(given))) == closed(holding(sent))


def test_order_and_references_reach_ollama():
    properties = {"why": {"$ref": "#/definitions/Why"}, "answer": INTEGER}
    schema = {"$schema": DRAFT_7, "definitions": {"Why": COUNTED}, "properties": properties}
    sent = backend_schema(Format(schema=schema))
    assert list(sent["properties"].items()) == [
        ("why", {"$ref": "#/$defs/d0"}),
        ("answer", INTEGER),
    ]
    assert sent["$defs"] == {"d0": closed(COUNTED)}


@pytest.mark.parametrize("draft", ["draft-04", "draft-06", "draft-07", "2019-09", "2020-12"])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
        ("duration", "P1D", "a day"),
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "10:00:00Z", "ten"),
        ("uri-reference", "../a", "a b"),
        ("uri-template", "/{a}", "/{a"),
        ("json-pointer", "/a", "a"),
        ("relative-json-pointer", "1/a", "/a"),
        ("regex", "a+", "(a"),
        ("iri", "urn:é", "é"),
        ("iri-reference", "é", "a b"),
        ("idn-email", "é@example.com", "é"),
        ("idn-hostname", "é.example", "-a"),
    ],
)
def test_a_format_is_checked_under_every_draft(draft, name, good, bad):
    schema = {"$schema": draft, "format": name}
    assert problem(schema, json.dumps(good)) is None
    assert problem(schema, "1") is None
    assert "'format'" in problem(schema, json.dumps(bad))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (OBJECT, {"a": [1.5, None, 'x"\n'], "b": {"c": True}}, ["[]", "1", "{  }", '{"a":}']),
        (OBJECT | {"properties": {}}, {"a": 1}, ["[]"]),
        ({"type": "array", "items": INTEGER, "maxItems": 2}, [1, -2], ['["a"]', "[1,2,3]", "[1,]"]),
        ({"enum": ["a.b", 1, None]}, "a.b", ['"axb"', "2"]),
        ({"anyOf": [{"const": [1]}, COUNTED]}, {"n": 1}, ["{}", "[2]"]),
        ({"$defs": {"L": {"items": INTEGER}}, "$ref": "#/$defs/L"}, [1], ["{}", "[null]"]),
        (TREE, {"kids": [{"kids": [{}]}]}, ['{"kids":[1]}']),
        (holding({"type": "string", "maxLength": 400}), {"a": "x"}, ['{"a":1}']),
        (holding({"format": "time", "type": "string"}), {"a": "10:00:00Z"}, ['{"a":"10:00:00"}']),
        (holding(nested(40, lambda s: {"items": s}, INTEGER)), {"a": []}, ["[]"]),
    ],
)
def test_a_schema_goes_to_tgi_as_a_regex(schema, good, bad):
    pattern = tgi_regex(Format(schema=schema))
    assert re.fullmatch(pattern, json.dumps(good))
    assert not any(re.fullmatch(pattern, text) for text in bad)


@pytest.mark.parametrize("required", ["", "a", "b", "c", "ac", "abc"])
def test_the_regex_takes_each_choice_of_optional_properties(required):
    schema = {"properties": dict.fromkeys("abc", INTEGER), "required": list(required)}
    pattern = tgi_regex(Format(schema=schema))
    for names in ("", "a", "b", "c", "ab", "ac", "bc", "abc"):
        text = json.dumps(dict.fromkeys(names, 1))
        assert bool(re.fullmatch(pattern, text)) == (set(required) <= set(names))


def random_schema(rng, depth=3, junk=0.0):
    def child():
        return random_schema(rng, depth - 1, junk) if rng.random() < 0.9 else rng.random() < 0.7

    def count():
        return rng.choice([0, 1, 2, 3, 2.0, 499, 2000])

    types = ["string", "integer", "number", "boolean", "null", "array", "object"]
    names = ["a", "b", "", "root", "space", 'q"\\', "é]", "$ref", "a_b", "a-b"]
    patterns = [r"^\d+$", "a|b", r"^(\w+ ?)*$", "^(?!a).{2}$", "^$", r"^[\]\-.]\.x{2,}(y|)$"]
    makers = {
        "type": lambda: rng.choice([rng.choice(types), rng.sample(types, 2)]),
        "enum": lambda: [random_value(rng, 1) for _ in range(2)],
        "const": lambda: random_value(rng, 1),
        "pattern": lambda: rng.choice(patterns),
        "format": lambda: rng.choice(["date", "date-time", "uuid", "email", "mine"]),
        "required": lambda: rng.sample(names, 2),
        "$ref": lambda: rng.choice(["#", "#/properties/a"]),
    }
    makers |= dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], count)
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers |= dict.fromkeys(bounds, lambda: rng.choice([0, -7, 1.5, 120, 2**31 - 2, 1e300]))
    if depth:
        makers |= dict.fromkeys(["items", "additionalProperties", "not"], child)
        lists = ["anyOf", "oneOf", "allOf", "prefixItems"]
        makers |= dict.fromkeys(lists, lambda: [child(), child()])
        makers["properties"] = lambda: {name: child() for name in rng.sample(names, 3)}
    keys = rng.sample(list(makers), rng.randint(0, 4))
    keys += [key for key in ("type", "properties") if key in makers and rng.random() < 0.4]
    return {key: random_value(rng) if rng.random() < junk else makers[key]() for key in keys}


@pytest.mark.parametrize("draft", [{}, {"$schema": DRAFT_7}])
def test_any_schema_is_refused_or_gives_usable_forms(draft):
    rng = random.Random(0)
    compiled = 0
    for _ in range(150):
        format = Format(schema=draft | random_schema(rng, junk=0.03))
        try:
            check = compile_check(format)
        except GatewayError as error:
            assert error.status == 400
            continue
        compiled += 1
        jsonschema_rs.Draft202012Validator(backend_schema(format), offline=True)
        assert tgi_regex(format)
        assert not re.fullmatch(tgi_regex(format), "")
        assert check.problem("Sure!", cut=True)
        check.problem(json.dumps(random_value(rng)), cut=False)
    assert compiled > 45
