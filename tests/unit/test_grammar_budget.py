"""A request's schemas have one budget, and no schema, regex or answer takes unbounded work."""

import json
import random
import re
import threading

import pytest

from gateway import grammar
from gateway.core.checkpoint import Abandoned, run_until
from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Finish, ToolCallPart
from gateway.core.messages import Text
from gateway.core.request import Format, Tools
from gateway.grammar import check, coarse, cost, fields, memory, patterns, regex, relax
from gateway.grammar.work import Meter
from gateway.pipeline.contract import Contract
from tests.unit.test_grammar_json import random_schema

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def offering(schemas, strict=True, forced=True):
    functions = [
        {"name": f"t{place}", "parameters": schema, "strict": strict}
        for place, schema in enumerate(schemas)
    ]
    return Contract(None, Tools(functions, functions, forced))


def calling(arguments, name="t0"):
    return Delta(0, [ToolCallPart(0, name, json.dumps(arguments))], finish=Finish("eos", 1, 1))


def saying(text):
    return Delta(0, [Text(text)], finish=Finish("eos", 1, 1))


def dear(tool):
    return holding(**{f"p{n}": {"pattern": rf"^{tool}x{n}\p{{L}}{{1,30}}$"} for n in range(8)})


def ordinary(tool):
    mail, code = {"pattern": r"^[^@\s]+@[^@\s]+$"}, {"pattern": r"^[A-Z]{3}-\d{4}$"}
    return holding(mail=mail, code=code, **{f"n{tool}": INTEGER}, unit={"enum": ["a", "b"]})


@pytest.fixture
def compiled(monkeypatch):
    """The schemas that are compiled from now on, with a cold cache."""
    texts, compile_one = [], check.Validator.__init__

    def counted(self, text):
        texts.append(text)
        compile_one(self, text)

    monkeypatch.setattr(check.Validator, "__init__", counted)
    memory.MEMORY.clear()
    return texts


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        dear,
        lambda tool: holding(a={"enum": list(range(tool, tool + 1000))}),
        lambda tool: {"description": f"{tool}" * 30_000},
    ],
    ids=["patterns", "values", "characters"],
)
def test_tools_that_are_too_much_together_are_refused_before_any_is_compiled(
    compiled, schema, forced
):
    with pytest.raises(GatewayError, match=r"together.*fewer strict tools") as refusal:
        offering(map(schema, range(200)), forced=forced)
    assert (refusal.value.status, refusal.value.param, compiled) == (400, "tools", [])
    assert offering([schema(0)], forced=forced).held_bytes > 50_000


def test_a_format_shares_the_budget_with_the_tools():
    functions = [{"name": f"t{n}", "parameters": dear(n), "strict": True} for n in range(2)]
    with pytest.raises(GatewayError, match="together"):
        Contract(Format(schema=dear(2)), Tools(functions, functions))


def test_500_ordinary_tools_are_enforced_steer_and_are_compiled_once(compiled):
    contract = offering(map(ordinary, range(500)))
    good = {"mail": "a@b", "code": "ABC-1234", "n499": 1, "unit": "a"}
    assert contract.judge(calling(good, "t499")) is None
    assert "'pattern' at '/code'" in contract.judge(calling(good | {"code": "x"}, "t499")).problem
    assert contract.is_quick(calling(good, "t499")) and contract.held_bytes < 8 << 20
    written = grammar.to_gbnf(contract.grammar)
    assert '\\"t499\\"' in written and '\\"n499\\"' in written and "[A-Z]{3}" in written
    assert '"t499"' in json.dumps(fields.for_ollama(contract.grammar))
    offering(map(ordinary, range(500)))
    assert len(compiled) == 500


def test_the_cache_is_bounded_by_bytes_and_has_no_cliff(compiled, monkeypatch):
    schemas = [ordinary(tool) for tool in range(60)]
    offering(schemas, forced=False)
    limit = memory.MEMORY.held_bytes * 9 // 10
    monkeypatch.setattr(memory, "MEMORY", memory.Memory(limit))
    for _ in range(4):
        compiled.clear()
        offering(schemas, forced=False)
        assert memory.MEMORY.held_bytes <= limit
    assert 0 < len(compiled) < 30
    memory.MEMORY.clear()
    assert memory.MEMORY.held_bytes == 0


def test_steps_are_the_same_with_a_warm_cache():
    def steps():
        schema = ordinary(0) | {"additionalProperties": {"format": "date", "type": "string"}}
        with Meter() as meter:
            fields.for_llamacpp(offering([schema, holding(a={"pattern": DECIMAL})], False).grammar)
        return meter.spent

    memory.MEMORY.clear()
    assert steps() == steps() > 500


@pytest.mark.parametrize(
    "work",
    [
        lambda: offering(map(ordinary, range(3))),
        lambda: offering([holding(a={"type": "text"})], strict=False),
        lambda: fields.for_tgi(Format(schema=ordinary(1))),
        lambda: fields.for_llamacpp(Format(schema=ordinary(1))),
        lambda: fields.for_ollama(Format(schema=ordinary(1))),
        lambda: fields.for_tgi(Format(regex="[ab]{1,99}"), "ab"),
    ],
)
def test_work_stops_when_its_caller_leaves(work):
    def leaves_and_works():
        left.set()
        work()

    memory.MEMORY.clear()
    try:
        with pytest.raises(Abandoned):
            run_until(left := threading.Event(), leaves_and_works)
    finally:
        left.clear()
    work()


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"pattern": "(?i)" + r"\p{Any}" * 100}, "too large"),
        ({"pattern": "(?i)" + r"[\x00-\x{10ffff}]" * 100}, "too large"),
        ({"properties": {"a" * 100_000: {"anyOf": [{"minimum": 1}] * 1000}}}, "shorter names"),
        ({"patternProperties": {rf"{n}\p{{L}}{{30}}": {} for n in range(8)}}, "patternProperties"),
    ],
)
def test_one_schema_that_would_be_slow_to_compile_is_refused(schema, named):
    with pytest.raises(GatewayError, match=f"schema of t0 .*{named}"):
        offering([schema])


def test_a_pattern_that_never_applies_costs_nothing():
    unused = {"pattern": r"x\p{L}{1000}"}
    schema = {"pattern": "a", "contentSchema": unused, "$defs": {"unused": unused}}
    assert grammar.compile_check(Format(schema=schema)).complete('"a"')


def test_a_regex_that_would_be_slow_to_compile_is_refused():
    with pytest.raises(GatewayError, match="too large"):
        grammar.compile_check(Format(regex="[a-z]{0,1000}" * 19))
    with pytest.raises(GatewayError, match=re.escape("remove (?i)")):
        grammar.compile_check(Format(regex="(?i)" + r"[\s\S]" * 1500))


@pytest.mark.parametrize(
    ("pattern", "width"),
    [("^a{900}", 2), ("a{900}", 900), ("^a*a{900}", 902), ("^b|a{900}", 902), ("^(a?){900}", 901)],
)
def test_a_count_widens_a_pattern_only_where_it_can_overlap(pattern, width):
    assert patterns.estimate(pattern)[1] == width


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"items": {"enum": [[n] for n in range(5000)]}}, [[4999]] * 2000),
        ({"items": {"anyOf": [{"minimum": 5}] * 1000 + [{}]}}, [1] * 5000),
        ({"items": {"multipleOf": 1e-300}}, [1.5e300] * 2000),
        ({"items": {"dependentRequired": {str(n): ["x"] for n in range(5000)}}}, [{}] * 2000),
        ({"pattern": "1[01]{900}x"}, "10" * 10_000),
        ({"patternProperties": {"1[01]{900}x": {}}}, {"10" * 10_000: 1}),
        ({"propertyNames": {"pattern": "1[01]{900}x"}}, {"10" * 10_000: 1}),
    ],
    ids=["enum", "branches", "division", "dependencies", "pattern", "keys", "names"],
)
def test_an_answer_that_would_be_slow_to_check_is_not_checked(schema, value):
    contract = Contract(Format(schema=schema), None)
    assert "too long to check" in contract.judge(saying(json.dumps(value))).problem
    assert not contract.is_quick(saying("1" * 1000))


def test_a_failure_in_very_many_branches_is_not_described():
    wide = grammar.compile_check(Format(schema={"items": {"anyOf": [{"minimum": 5}] * 100}}))
    assert wide.problem("[1]", False) == "it breaks the schema's 'anyOf' at '/0'"
    assert wide.problem(json.dumps([1] * 400), False) == "it breaks the schema"


def test_a_long_ordinary_answer_is_checked():
    schema = {"items": ordinary(0), "uniqueItems": True}
    rows = [{"mail": "a@b", "code": "ABC-1234", "n0": n, "unit": "a"} for n in range(3000)]
    contract = Contract(Format(schema=schema), None, choices=128)
    assert contract.judge(saying(json.dumps(rows))) is None
    assert "breaks" in contract.judge(saying(json.dumps([*rows, rows[0]]))).problem


def test_choices_share_the_allowance_for_checks():
    format = Format(schema={"anyOf": [{"const": n} for n in range(3000)]})
    assert Contract(format, None, choices=8).judge(saying("7")) is None
    assert "too long to check" in Contract(format, None, choices=128).judge(saying("7")).problem


@pytest.mark.parametrize(
    "part",
    [
        {"type": "string", "pattern": DECIMAL},
        {"pattern": r"(a)\1"},
        {"pattern": r"x\p{L}{1000}"},
        {"not": {"pattern": "b(?=c)"}},
        {"oneOf": [{"pattern": "1(?=.)"}, {"pattern": "b(?=c)"}]},
        {"if": {"pattern": "b(?=c)"}, "then": False},
        {"$ref": "other.json"},
        {"$ref": "#/properties/part"},
        {"$dynamicRef": "#a"},
        {"type": "str"},
        {"type": "string", "required": True},
        {"anyOf": [{"minLength": "3"}]},
        "string",
    ],
    ids=str,
)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(part):
    schema = holding(part=part, code={"pattern": "^[a-z]+$", "not": {"const": "no"}})
    with pytest.raises(GatewayError, match="schema of t0"):
        offering([schema])
    contract = offering([schema], strict=False)
    assert contract.judge(calling({"part": "1.5", "code": "a"})) is None
    for wrong in ({"part": "1.5", "code": "1"}, {"part": "1.5", "code": "no"}, {"code": "a"}):
        assert contract.judge(calling(wrong)), wrong
    call = {"name": "t0", "arguments": {"part": "1.5", "code": "a"}}
    assert re.fullmatch(grammar.tgi_regex(contract.grammar), json.dumps(call))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "other.json"},
        {"patternProperties": {"a(?=b)": {}}, "additionalProperties": False},
        {"type": "dict", "properties": {"ab": INTEGER}},
        {"properties": {"ab": {"enum": list(range(60_000))}}},
    ],
    ids=["reference", "keys", "type", "long"],
)
def test_what_is_left_of_a_schema_still_lets_arguments_be_written(schema):
    contract = offering([schema], strict=False)
    assert contract.judge(calling({"ab": 1})) is None
    assert re.fullmatch(grammar.tgi_regex(contract.grammar), '{"name":"t0","arguments":{"ab":1}}')


def test_tools_that_are_not_strict_lose_their_patterns_past_the_budget():
    contract = offering(map(dear, range(20)), strict=False)
    arguments = {f"p{n}": "x" for n in range(8)}
    assert contract.judge(calling(arguments)) and contract.judge(calling({}, "t19"))
    assert contract.judge(calling(arguments, "t19")) is None


def test_a_grammar_that_takes_too_many_steps_keeps_names_and_types(monkeypatch):
    monkeypatch.setattr(coarse, "_STEPS", 100)
    format = Format(schema=holding(coarse={"type": "integer", "maximum": 5}))
    pattern = re.compile(grammar.tgi_regex(format))
    assert pattern.fullmatch('{"coarse":6}') and not pattern.fullmatch('{"coarse":"6"}')
    assert not grammar.compile_check(format).complete('{"coarse":6}')


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("[^:]{1,500}:", "Name:", "Name"),
        ("|".join(f"{n:02}{n**9}" for n in range(10, 100)).replace("|", ".{2}|"), f"99{99**9}", ""),
    ],
    ids=["counts", "alternatives"],
)
def test_a_regex_that_would_stall_tgi_goes_looser(pattern, good, bad):
    assert not cost.is_quick(regex.parse(pattern), cost.MAX_SECONDS_FOR_A_REGEX)
    sent = grammar.tgi_regex(Format(regex=pattern))
    assert cost.is_quick(regex.parse(sent), cost.MAX_SECONDS_FOR_A_REGEX)
    assert re.fullmatch(sent, good) and not re.fullmatch(sent, bad)


def test_a_looser_regex_matches_all_that_the_callers_does():
    rng, matched = random.Random(0), 0
    pieces = ["a", "b", "(ab|ba|a)", "a{2,3}", "(ab){2}", "b?", "(a(b|aa))", "[ab]{0,2}"]
    for _ in range(100):
        pattern = "".join(rng.choices(pieces, k=3))
        tree = regex.parse(pattern)
        looser = [regex.emit(one) for one in (*relax.looser_and_looser(tree), relax.loosest(tree))]
        for text in ("".join(rng.choices("ab", k=rng.randint(1, 7))) for _ in range(40)):
            if re.fullmatch(pattern, text):
                matched += 1
                assert all(re.fullmatch(one, text) for one in looser), (pattern, text)
    assert matched > 100


def test_any_schema_is_served_for_a_tool_that_is_not_strict():
    rng = random.Random(0)
    for _ in range(80):
        contract = offering([holding(a=random_schema(rng, 2, junk=0.2))], strict=False)
        assert '\\"t0\\"' in grammar.to_gbnf(contract.grammar)
        assert contract.judge(calling([]))
