"""Syntaxes that are not JSON, calls without markers, and markers that an answer only mentions."""

import json
import random

import pytest

from gateway.raw.parsing import FAMILIES, Parser
from tests.unit.test_parsing import ADD, ADDED, FORMS, THINKING, TOOLS, Parsed, dsml, parse, tagged

MM = "]<]minimax[>["


def calls_of(text, family, **options):
    parsed = parse(text, family, **options)
    assert not parsed.problem and not parsed.content, parsed
    return [[name, json.loads(arguments)] for name, arguments in parsed.calls]


def value(rng, depth=0):
    text = "".join(rng.choices([*"ab'\"\\\n ,:=()[]{}é😀\0", "'''", "x="], k=rng.randint(0, 6)))
    choices = [text, text, rng.randint(-9, 99), 1.5e-7, True, None]
    if depth < 3:
        items = [value(rng, depth + 2) for _ in range(rng.randint(0, 2))]
        choices += [items, {f"{text}{at}": item for at, item in enumerate(items)}]
    return rng.choice(choices)


@pytest.mark.parametrize("spell", [repr, ascii, json.dumps])
def test_any_value_in_pythons_spelling_comes_back(spell):
    rng = random.Random(1)
    for _ in range(40):
        values = {key: value(rng) for key in "pq"}
        written = ", ".join(f"{key}={spell(one)}" for key, one in values.items())
        assert calls_of(f"[add({written}), now()]", "llama4") == [["add", values], ["now", {}]]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('count="1", data="{\'k\': None}"', {"count": 1, "data": {"k": None}}),
        ("text=12, maybe=None,", {"text": "12", "maybe": None}),
        (
            "text=Paris, a=07, b=(1, .5), c={'x'}",
            {"text": "Paris", "a": 7, "b": [1, 0.5], "c": ["x"]},
        ),
        ("text='print('a', 'b')'", {"text": "print('a', 'b')"}),
        ('text="""a\n"b" c""", a=r"\\d\\n"', {"text": 'a\n"b" c', "a": "\\d\\n"}),
    ],
)
def test_python_as_models_really_write_it(written, arguments):
    text = f"<|tool_call_start|>[add({written})]<|tool_call_end|>"
    assert calls_of(text, "lfm2") == [["add", arguments]]


@pytest.mark.parametrize("written", ["1", "a=", "a=f(1)", "a='x", "a=[x]", "a=" + "[" * 500])
def test_python_that_is_no_call_with_named_values_is_a_problem(written):
    assert parse(f"<|tool_call_start|>[add({written})]<|tool_call_end|>", "lfm2").problem


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", '<|tool_call>call:add{text:<|"|>1<|"|>,count:2,data:{k:[true]}}<tool_call|>'),
        (
            "functiongemma",
            "<start_function_call>call:add{text:<escape>1<escape>,count:<escape>2<escape>,"
            "data:<escape>{'k': [True]}<escape>}<end_function_call>",
        ),
        (
            "minimax",
            '<minimax:tool_call>\n<invoke name="add">\n<parameter name="text">1</parameter>\n'
            "<parameter name='count'>2</parameter><parameter name=data>{\"k\": [true]}</parameter>"
            "</invoke>\n</minimax:tool_call>",
        ),
        ("minimax-m1", '<tool_calls>\n{"name": "add", "arguments": VALUES}\n</tool_calls>'),
        ("granite", '<|tool_call|>[{"name": "add", "arguments": VALUES}]'),
        (
            "command",
            '<|START_ACTION|>[\n{"tool_call_id": "0", "tool_name": "add", "parameters": VALUES}\n]'
            "<|END_ACTION|>",
        ),
        ("command-r", 'Action: ```json\n[{"tool_name": "add", "parameters": VALUES}]\n```'),
        ("pythonic", "<function_calls>add(text='1', count=2, data={'k': [True]})</function_calls>"),
        ("llama3", "<|python_tag|>[add(text='1', count=2, data={'k': [True]})]"),
        ("deepseek", dsml("add", {"text": 1, "count": "2", "data": '{"k": [true]}'})),
        ("deepseek", dsml("add", {"arguments": {"text": "1", "count": 2, "data": {"k": [True]}}})),
    ],
)
def test_each_syntax_gives_the_schemas_types(family, text):
    values = {"text": "1", "count": 2, "data": {"k": [True]}}
    text = text.replace("VALUES", json.dumps(values))
    assert calls_of(text, family) == [["add", values]]
    assert parse(f"So.\n{text}", family).content == "So."
    for end in range(1, len(text), 7):
        assert not parse(text[:end], family, cut=True).problem


def test_nested_elements_follow_nested_schemas():
    point = {"properties": {"x": {"type": "integer"}, "tags": {"items": {"type": "string"}}}}
    points = {"type": "array", "items": {"$ref": "#/$defs/a~1b"}}
    parameters = {"properties": {"all": points, "none": points}, "$defs": {"a/b": point}}
    body = (
        "<all><item><x>1</x><tags><item>2</item></tags><y>a</y><y>b</y></item></all><none></none>"
    )
    text = f'<tool_call><invoke name="f">{body}</invoke></tool_call>'.replace("<", MM + "<")
    assert calls_of(text, "minimax-m3", tools=[{"name": "f", "parameters": parameters}]) == [
        ["f", {"all": [{"x": 1, "tags": ["2"], "y": ["a", "b"]}], "none": []}]
    ]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gemma4", "<|channel>thought\nhm\n<channel|>4"),
        ("minimax-m3", "<mm:think>hm</mm:think>4"),
        ("command", "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>4<|END_RESPONSE|>"),
        ("granite", "<think>hm</think><response>4</response>"),
        ("granite", "Here is my thought process:\nhm\nHere is my response:\n4"),
    ],
)
def test_thoughts_and_what_wraps_an_answer(family, text):
    assert parse(text, family) == parse(text, family, tools=[]) == Parsed("4", "hm")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["maps:look", "a/b.c:1", "get_{id}", "größe(x)", "functions.f"])
def test_any_name_that_a_request_may_give(form, name):
    family, around, _, write = FORMS[form]
    text = around.format(write(name, {"a": 1}))
    assert calls_of(text, family, tools=[{"name": name}]) == [[name, {"a": 1}]]


@pytest.mark.parametrize("form", [form for form in FORMS if form != "gpt-oss"])
def test_a_call_ends_a_thought_that_is_never_closed(form):
    family, around, _, write = FORMS[form]
    text = "hm" + around.format(write("add", {"a": 1}))
    assert parse(text, family, prompt=THINKING) == Parsed("", "hm", ADDED)
    if not FAMILIES[family].interrupts:
        assert parse(text + "</think>4", family, prompt=THINKING) == Parsed("4", text)


@pytest.mark.parametrize("family", ["hermes", "glm", "gemma4", "llama3"])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f" {ADD}\n", 1),
        (f"```json\n{ADD}\n```\n", 1),
        (f"```\n[{ADD}, {ADD}]\n```", 2),
        (f"{ADD}\n{ADD}", 2),
        (f'{{"type": "function", "function": {ADD}}}', 1),
    ],
)
def test_a_whole_answer_that_calls_an_offered_tool_is_a_call(family, text, count):
    assert parse(text, family) == Parsed(calls=ADDED * count)
    assert parse("<think>hm</think>" + text, "hermes") == Parsed("", "hm", ADDED * count)
    assert parse(text, family, tools=[{"name": "other"}]) == Parsed(text)


@pytest.mark.parametrize(
    "text", [f"{ADD} is how.", f"Like so: {ADD}", '{"name": "add"}', ADD[:-1], f"```py\n{ADD}\n```"]
)
def test_other_json_stays_content(text):
    assert parse(text) == Parsed(text)


def test_python_calls_may_end_a_text_but_not_stand_in_one():
    assert parse("So.\n[add(a=1)]", "llama4") == Parsed("So.", "", ADDED)
    for text in ("See [add(a=1)] here.", "Use `[add(a=1)]`", "[add(x)](url)", "[other(a=1)]"):
        assert parse(text, "llama4") == Parsed(text)


@pytest.mark.parametrize(
    ("family", "text"),
    [("hermes", tagged(ADD)), ("llama3", ADD), ("llama4", "[add(a=1)]")],
)
def test_an_unknown_tool_may_pass_in_the_familys_own_syntax(family, text):
    parser = Parser(FAMILIES[family], TOOLS[1:], "", forbidden=())
    assert parser.feed(text) + parser.finish(False) == [("call", "add"), ("arguments", '{"a": 1}')]


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize(
    "text",
    [
        'Use re.sub(r"<think>.*?</think>", "", text).',
        '```python\nanswer = text.split("x</think>")[-1]\n```\n',
        "The </think> tag closes it, and ``a`</think>`` too.",
        f"An example:\n```\n{tagged(ADD)}\n```\nSee?",
        f"Write `<tool_call>{ADD}</tool_call>`.",
        "`" + "x" * 2000 + "</think>`",
    ],
)
def test_an_answer_that_mentions_markers_stays_byte_for_byte(text, tools):
    assert parse(text, tools=tools) == Parsed(text)
    assert parse(f"<think>hm</think>{text}", tools=tools) == Parsed(text, "hm")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_marker_is_text_in_code(family):
    markers = [one for one in FAMILIES[family].reserved if "`" not in one]
    text = "So:\n```\n" + "\n".join(markers) + "\n```"
    assert parse(text, family) == Parsed(text)


def test_ordinary_words_and_tags_are_no_markers():
    for text in ("<response>1</response>", "Here is my response: 4"):
        assert parse(text, "granite") == Parsed(text)
    text = f"Action: ```json\n{ADD}\n```"
    assert parse(text, "command-r", tools=[]) == Parsed(text)


@pytest.mark.parametrize("before", ["It`s so.", "So:\n```\nx", "```md\n```py\nx\n```\n```"])
def test_code_that_is_closed_or_never_will_be_hides_no_call(before):
    assert parse(f"{before}\n{tagged(ADD)}") == Parsed(before, "", ADDED)
