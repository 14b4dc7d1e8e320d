"""Examples of what the parser does, and properties that hold for every family and split."""

import json
import random
from dataclasses import dataclass, field

import pytest

from gateway.raw.parsing import FAMILIES, Parser, detect_family
from gateway.raw.parsing.syntax import CONTROL

TYPES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "either": {"type": ["string", "number"]},
    "code": {"$ref": "#/$defs/code"},
    "loop": {"$ref": "#/properties/loop"},
    "data": {"type": "object"},
}
TOOLS = [
    {"name": "add", "parameters": {"properties": TYPES, "$defs": {"code": {"enum": ["1", "2"]}}}},
    {"name": "now"},
]
THINKING = "<|im_start|>assistant\n<think>\n"
HEADER = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
ADD = '{"name": "add", "arguments": {"a": 1}}'
ADDED = [["add", '{"a": 1}']]
every_family = pytest.mark.parametrize("family", FAMILIES)


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    problem: bool = False


def run(family, chunks, tools, prompt, constraint, cut, shortcut=False):
    parser, pieces = Parser(FAMILIES[family], tools, prompt, constraint), []
    for chunk in chunks:
        if shortcut and parser.idle_unless is not None and parser.idle_unless.isdisjoint(chunk):
            pieces.append(("content", chunk))
            parser.content.add(chunk)
        else:
            pieces += parser.feed(chunk)
        assert parser.held >= 0
    pieces += parser.finish(cut)
    parsed = Parsed(problem=parser.problem is not None)
    for kind, text in pieces:
        if kind == "call":
            parsed.calls.append([text, ""])
        elif kind == "arguments":
            parsed.calls[-1][1] += text
        else:
            setattr(parsed, kind, getattr(parsed, kind) + text)
    return parsed


def parse(text, family="hermes", tools=TOOLS, prompt="", constraint=None, cut=False):
    """The parse, after checking that splitting and the fast path make no difference to it."""
    rng, setting = random.Random(ascii(text)), (tools, prompt, constraint, cut)
    places = sorted(rng.choices(range(len(text) + 1), k=len(text) // 4))
    chunks = [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
    whole = run(family, [text], *setting)
    assert run(family, text, *setting) == whole, text
    assert run(family, text, *setting, shortcut=True) == whole, text
    assert run(family, chunks, *setting, shortcut=True) == whole, text
    return whole


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(name="add", **values):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return tagged(f"<function={name}>\n{tags}</function>")


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        (ADD, ADDED),
        ('{"name": "add", "parameters": {"a": 1}}', ADDED),
        ('{"arguments": {"a": 1}, "name": "add"}', ADDED),
        ('{"type": "function", "name": "add", "arguments": "{\\"a\\": 1}"}', ADDED),
        ('{"name": "add", "arguments": {"a": "x\ny"}}', [["add", '{"a": "x\\ny"}']]),
        ('{"name": "now"}', [["now", "{}"]]),
        ('{"name": "now", "arguments": null}', [["now", "{}"]]),
        ('{"name": "now", "arguments": ""}', [["now", "{}"]]),
        (f"[{ADD}, {ADD}]", ADDED * 2),
        (f"{ADD}\n{ADD}", ADDED * 2),
    ],
)
def test_forms_of_a_json_call(body, calls):
    assert parse(tagged(body) + "\n" + tagged(ADD)) == Parsed(calls=calls + ADDED)


@pytest.mark.parametrize(
    "body",
    [
        "add(a=1)",
        '{"name": "other", "arguments": {}}',
        '{"name": ["add"]}',
        '{"arguments": {}}',
        '{"name": "add", "arguments": [1]}',
        '{"name": "add", "arguments": "a=1"}',
        '{"name": "add", "arguments": {"a": 1,}}',
        '{"name": "add", "arguments": {"a": NaN}}',
        '{"name": "add", "arguments": {"a": 1}',
        '{"name": "add", "arguments": {"a": 1}, "b": 2}',
        '{"name": "add", "arguments": {}, "parameters": {}}',
    ],
)
def test_an_unusable_call_is_a_problem_and_not_content(body):
    parsed = parse(tagged(body))
    assert parsed.problem
    assert parsed.content == ""


def test_a_cut_call_is_not_repaired():
    text = '<tool_call>{"name": "add", "arguments": {"a":'
    assert parse(text, cut=True) == Parsed(calls=[["add", '{"a":']])
    assert parse(text).problem
    assert parse("[TOOL_CALLS]now[ARGS]", "mistral", cut=True) == Parsed()
    assert parse("[TOOL_CALLS]now[ARGS]", "mistral") == Parsed(calls=[["now", "{}"]])


def test_text_around_calls_stays():
    assert parse(f"Checking.\n\n{tagged(ADD)}\nDone.") == Parsed("Checking.\nDone.", "", ADDED)
    assert parse(f"\n {tagged(ADD)} \n") == Parsed(calls=ADDED)
    assert parse("<think>\nhm\n</think>\n\n    x = 1\n") == Parsed("    x = 1\n", "hm")


@pytest.mark.parametrize("tools", [TOOLS, []])
def test_a_mentioned_marker_costs_no_other_text(tools):
    text = "Use `<tool_call>` or <think>."
    assert parse(text, tools=tools) == Parsed(text)
    assert parse("<tool</think>_call>", tools=tools) == Parsed("<tool _call>")


def test_without_tools_nothing_is_a_call():
    assert parse(f"A {tagged(ADD)} B", tools=[]) == Parsed("A  B")
    assert parse(tagged("some words"), tools=[]) == Parsed(tagged("some words"))
    assert parse(ADD, "llama3", tools=[]) == Parsed(ADD)


@every_family
@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize(
    "text",
    [
        "  a < b [1]\n\n",
        "\n",
        "<a><parameter>1</parameter></a> <",
        '{"name":"Rex","age":3}',
        '{"name": "add", "description": "Adds.", "parameters": {}}',
        '{"name": "ad',
        f"```json\n{ADD}\n```\nThat is a call.",
        "[1, 2] and [add](url)",
    ],
)
def test_plain_text_is_untouched(family, tools, text):
    assert parse(text, family, tools) == parse(text, family, tools, cut=True) == Parsed(text)


@every_family
def test_plain_text_is_not_delayed(family):
    parser = Parser(FAMILIES[family], [], "")
    for text in (" Hello", " ", "there\n", "\n"):
        assert parser.feed(text) == [("content", text)]
        assert parser.held == 0
        assert parser.idle_unless <= set("<[]｜AH")


def test_held_and_thinking_follow_the_text():
    parser = Parser(FAMILIES["hermes"], TOOLS, "")
    seen = [
        (parser.feed(text), parser.thinking, parser.held, parser.idle_unless)
        for text in ("<thi", "nk>hm</th", "ink>4", " <to", "p")
    ]
    assert seen == [
        ([], False, 4, None),
        ([("reasoning", "hm")], True, 4, None),
        ([("content", "4")], False, 0, {"<", "\n"}),
        ([("content", " ")], False, 3, None),
        ([("content", "<top")], False, 0, {"<", "\n"}),
    ]


@pytest.mark.parametrize(
    ("family", "start", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "add", "arguments": {"text": "ab', '{"text": "ab'),
        ("llama3", '{"name": "add", "parameters": {"text": "ab', '{"text": "ab'),
        ("qwen-xml", "<tool_call>\n<function=add>\n<parameter=text>\nab", '{"text": "ab'),
        ("qwen-xml", "<tool_call>\n<function=add>\n<parameter=maybe>\nab", '{"maybe": "ab'),
    ],
)
def test_arguments_stream(family, start, arguments):
    parser = Parser(FAMILIES[family], TOOLS, "")
    assert parser.feed(start) == [("call", "add"), ("arguments", arguments)]
    assert parser.feed("c") == [("arguments", "c")]


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("count", "42", 42),
        ("count", "many", "many"),
        ("text", "42", "42"),
        ("text", "null", "null"),
        ("text", "", ""),
        ("maybe", "null", None),
        ("maybe", "42", "42"),
        ("flag", "True", True),
        ("either", "42", 42),
        ("either", "true", "true"),
        ("code", "1", "1"),
        ("loop", "1", 1),
        ("undeclared", "[1]", [1]),
        ("data", "{'k': [None, True, 'a\\d']}", {"k": [None, True, "a\\d"]}),
        ("data", "{'k': f()}", "{'k': f()}"),
        ("data", "{'k': {1}}", {"k": [1]}),
        ("data", "{'k': 1e999}", "{'k': 1e999}"),
        ("undeclared", "['a']", "['a']"),
    ],
)
def test_tagged_values_take_their_type_from_the_schema(key, raw, value):
    assert parse(xml(**{key: raw}), "qwen-xml").calls == [["add", json.dumps({key: value})]]


def test_a_forgotten_closing_tag_does_not_swallow_what_follows():
    text = (xml(text="a", count=1) + "\n" + xml(text="b")).replace("</parameter>\n", "")
    calls = [["add", '{"text": "a", "count": 1}'], ["add", '{"text": "b"}']]
    assert parse(text, "qwen-xml") == Parsed(calls=calls)


@pytest.mark.parametrize(
    ("prompt", "thinking"),
    [
        (THINKING, True),
        (THINKING + "So far", True),
        ("<｜User｜>Hi<｜Assistant｜><think>So far", True),
        (THINKING + "\n</think>\n\n", False),
        ("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n", False),
        ("<start_of_turn>user\nassistant <think><end_of_turn>\n<start_of_turn>model\n", False),
        ("User: what is <think>\nAssistant:", False),
        ("<|im_start|>assistant\nThe tag <think> is", False),
    ],
)
def test_the_prompt_says_whether_a_thought_is_open(prompt, thinking):
    assert Parser(FAMILIES["hermes"], [], prompt).thinking == thinking
    assert parse("hm</think>4", prompt=prompt) == (Parsed("4", "hm") if thinking else Parsed("hm4"))


def test_a_broken_header_keeps_its_answer_and_a_cut_one_has_none():
    assert parse('<|channel|>final {"n": 1}', "gpt-oss") == Parsed('{"n": 1}')
    assert parse("<|channel|>final <|constrain|>json", "gpt-oss", cut=True) == Parsed()


def test_seed_spells_the_outer_markers_its_own_way():
    text = "<think>hm</think>" + xml(count=1)
    text = text.replace("think>", "seed:think>").replace("tool_call>", "seed:tool_call>")
    assert parse(text, "qwen-xml") == Parsed("", "hm", [["add", '{"count": 1}']])


def test_a_continued_message_keeps_its_first_space():
    assert parse(" b</think>c", prompt=THINKING + "a") == Parsed("c", " b")
    final, analysis = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
    assert parse(" to=python", "gpt-oss", prompt=HEADER + final + "a") == Parsed(" to=python")
    text = f" b<|end|><|start|>assistant{final}c"
    assert parse(text, "gpt-oss", prompt=HEADER + analysis + "a") == Parsed("c", " b")


@pytest.mark.parametrize(
    ("family", "prompt"),
    [("hermes", ""), ("hermes", THINKING), ("mistral", "[/INST][THINK]"), ("gpt-oss", HEADER)],
)
@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ("json", ' {"n": "</think><tool_call>[/THINK]<|end|>"}\n'),
        ("json", "[1]"),
        ("json", "42"),
        ("json", '"a"'),
        ("json", "null"),
        ("text", " 12 <tool_call> \n"),
        ("text", "<think> and no more"),
    ],
)
def test_a_constrained_answer_is_verbatim(family, prompt, tools, constraint, text):
    assert parse(text, family, tools, prompt, constraint) == Parsed(text)


@pytest.mark.parametrize("constraint", ["json", "text"])
@pytest.mark.parametrize("thought", ["hm", "1. hm", "nullify"])
def test_a_constrained_answer_may_follow_a_thought(constraint, thought):
    answer, how = '"<think>" ', {"constraint": constraint}
    expected = Parsed(answer, thought)
    assert parse(f"{thought}\n</think>\n\n{answer}", prompt=THINKING, **how) == expected
    assert parse(f"<think>{thought}</think>{answer}", **how) == expected
    text = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final"
    assert parse(f"{text} <|constrain|>json<|message|>{answer}", "gpt-oss", [], **how) == expected


@every_family
@pytest.mark.parametrize("prompt", ["", THINKING, HEADER])
def test_a_forced_call_may_be_bare(family, prompt):
    how = {"prompt": prompt, "constraint": "call"}
    assert parse(ADD, family, **how) == Parsed(calls=ADDED)
    assert parse(ADD[:11], family, cut=True, **how) == Parsed()
    assert parse('{"n": 1}', family, **how) == Parsed('{"n": 1}')


@pytest.mark.parametrize("constraint", ["json", "text", "call"])
@pytest.mark.parametrize("prompt", ["", THINKING])
def test_native_markup_works_under_a_constraint(constraint, prompt):
    thought = "hm</think>" if prompt else "<think>hm</think>"
    parsed = parse(thought + tagged(ADD), prompt=prompt, constraint=constraint)
    assert parsed == Parsed("", "hm", ADDED)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{{ '<tool_call>' + call | tojson }}", "hermes"),
        ("<tool_call><function={{ name }}><parameter={{ key }}>", "qwen-xml"),
        ("<tool_call>{{ name }}<arg_key>{{ key }}", "glm"),
        ("<|start_header_id|>ipython<|end_header_id|>", "llama3"),
        ("<|start_header_id|>ipython<|end_header_id|><tool_call>", "hermes"),
        ("[INST]{{ text }}[/INST][TOOL_CALLS]", "mistral"),
        ("<｜User｜>{{ text }}<｜Assistant｜>", "deepseek"),
        ("<|start|>assistant<|channel|>final<|message|>", "gpt-oss"),
        ("<|tool_calls_section_begin|>", "kimi"),
        ("<|im_start|>{{ role }}", None),
    ],
)
def test_detection(template, name):
    assert detect_family(template) is FAMILIES.get(name)


def raw(value):
    return value if isinstance(value, str) else json.dumps(value)


def dsml(name, values):
    tags = "".join(
        f'<｜DSML｜parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{raw(value)}</｜DSML｜parameter>\n"
        for key, value in values.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{tags}</｜DSML｜invoke>'


def glm(name, values):
    tags = [f"<arg_key>{k}</arg_key>\n<arg_value>{raw(v)}</arg_value>" for k, v in values.items()]
    return f"<tool_call>{name}\n{''.join(tags)}</tool_call>"


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def whole(name, values):
    return dump({"name": name, "arguments": values})


SECTION = "<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>"
CALL = "<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>"
# Each form: its family, what surrounds its calls, what parts them, and how it writes one.
FORMS = {
    "hermes": ("hermes", "\n{}", "\n", lambda n, v: tagged(whole(n, v))),
    "qwen-xml": ("qwen-xml", "\n\n{}", "\n", lambda n, v: xml(n, **{k: raw(v[k]) for k in v})),
    "llama3": ("llama3", "<|python_tag|>{}", "; ", whole),
    "llama3 tags": ("llama3", "{}", "", lambda n, v: f"<function={n}>{dump(v)}</function>"),
    "mistral list": ("mistral", "[TOOL_CALLS] [{}]", ", ", whole),
    "mistral": ("mistral", "{}", "", lambda n, v: f"[TOOL_CALLS]{n}[ARGS]{dump(v)}"),
    "deepseek v3": (
        *("deepseek", SECTION, "\n"),
        lambda n, v: CALL.format(f"function<｜tool▁sep｜>{n}\n```json\n{dump(v)}\n```"),
    ),
    "deepseek v3.1": (
        *("deepseek", SECTION, ""),
        lambda n, v: CALL.format(f"{n}<｜tool▁sep｜>{dump(v)}"),
    ),
    "deepseek v4": ("deepseek", "\n\n<｜DSML｜tool_calls>\n{}\n</｜DSML｜tool_calls>", "\n", dsml),
    "glm": ("glm", "\n{}", "\n", glm),
    "kimi": (
        *("kimi", "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>", ""),
        lambda n, v: (
            f"<|tool_call_begin|>functions.{n}:0"
            f"<|tool_call_argument_begin|>{dump(v)}<|tool_call_end|>"
        ),
    ),
    "gpt-oss": (
        *("gpt-oss", "{}", ""),
        lambda n, v: (
            f"<|end|><|start|>assistant<|channel|>commentary to=functions.{n} "
            f"<|constrain|>json<|message|>{dump(v)}"
        ),
    ),
}
BITS = [*'{}[]<>"\\:,;/ \n\tx1é😀', "```", "null", "\\u00", '"name"', '"arguments"', "add"]


def noise(rng, family, most, extra=()):
    markers = sorted(FAMILIES[family].markers)
    bits = [*BITS, *extra, *markers, *[marker[: len(marker) // 2] for marker in markers]]
    return "".join(rng.choices(bits, k=rng.randint(0, most)))


def ambiguous(family, text):
    """Whether a raw value holds the very tags that would end it and go on with the call."""
    text = "".join(text.split())
    for _, closer in FAMILIES[family].sections:
        text = text.replace(closer, "")
    return any(
        "".join((first + second).split()) in text
        for syntax in FAMILIES[family].syntaxes
        if syntax.tags
        for first, seconds in [
            (syntax.tags.closes, (syntax.tags.opens, syntax.closes)),
            (syntax.closes, FAMILIES[family].openers),
        ]
        for second in seconds
    )


def turn(rng, form):
    """A well-formed turn with hostile arguments, and what it means."""
    family, around, between, write = FORMS[form]
    calls = []
    while not calls or ambiguous(family, json.dumps(calls, ensure_ascii=False).replace("\\n", "")):
        values = {"text": noise(rng, family, 8), "count": 7, "data": {"k": [noise(rng, family, 4)]}}
        calls = rng.choices([["add", values], ["now", {}]], k=rng.randint(1, 3))
    thought = rng.choice(["", "a < b\n\nso [c]"]) if family != "llama3" else ""
    content = rng.choice(["", "One {moment} <b>."])
    text = (f"<think>\n{thought}\n</think>\n\n" if thought else "") + content
    if family == "gpt-oss":
        text = f"<|channel|>analysis<|message|>{thought}<|end|>"
        text += f"<|start|>assistant<|channel|>commentary<|message|>{content}"
    text += around.format(between.join(write(*call) for call in calls))
    return text, Parsed(content, thought, calls)


@pytest.mark.parametrize("form", FORMS)
def test_any_split_of_a_turn_gives_back_what_was_written(form):
    rng, family = random.Random(form), FORMS[form][0]
    for _ in range(60):
        text, meant = turn(rng, form)
        parsed = parse(text, family)
        calls = [[name, json.loads(arguments)] for name, arguments in parsed.calls]
        assert Parsed(parsed.content, parsed.reasoning, calls, parsed.problem) == meant, text

        toolless = parse(text, family, tools=[])
        assert (toolless.content.strip(), toolless.calls) == (meant.content, []), text

        cut = parse(text[: rng.randrange(len(text))], family, cut=True)
        assert not cut.problem, text
        for (name, begun), (full_name, full) in zip(cut.calls, parsed.calls, strict=False):
            assert name == full_name and full.startswith(begun), text


@pytest.mark.parametrize("form", FORMS)
def test_garbage_leaks_no_marker_and_passes_no_broken_call(form):
    rng, family = random.Random(form), FORMS[form][0]
    for _ in range(150):
        text = turn(rng, form)[0] if rng.random() < 0.6 else ""
        for _ in range(rng.randint(1, 3)):
            at = rng.randint(0, len(text))
            junk = noise(rng, family, 6, [ADD, "\ud800", "to=functions.add", "final"])
            text = text[:at] + junk + text[at + rng.randint(0, 12) :]
        constraint = rng.choice([None, None, None, "call", "json", "text"])
        tools, prompt, cut = rng.choice([TOOLS, []]), rng.choice(["", THINKING]), rng.random() < 0.3
        parsed = parse(text, family, tools, prompt, constraint, cut)
        assert tools or not (parsed.calls or parsed.problem), text
        if constraint in (None, "call"):
            prose = parsed.content.partition("`")[0]
            assert not [m for m in filter(CONTROL.search, FAMILIES[family].reserved) if m in prose]
        finished = parsed.calls[:-1] if cut or parsed.problem else parsed.calls
        for name, arguments in finished:
            assert name in ("add", "now") and isinstance(json.loads(arguments), dict), text
