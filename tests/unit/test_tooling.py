"""Templates differ in what they can do with tools. The gateway finds out by trying them."""

import pytest

from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Step, Token
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.model.tooling import Tooling
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.markers import Markers
from gateway.raw.output.splitter import Splitter
from gateway.raw.parsing import FAMILIES, Parser
from tests.support.agents import ADD

CALL = {
    "id": "call_123456789012",
    "type": "function",
    "function": {"name": "add", "arguments": {"a": 1}},
}
HISTORY = [
    {"role": "user", "content": "Add"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "2"},
]


def tooling(source):
    return Tooling(ChatTemplate(source, {}), None)


def turns(calls="m.tool_calls", refuses="false"):
    """A template that lists tools and writes each turn as its role, text and called names."""
    return tooling(
        "{{ tools | tojson }}{% for m in messages %}{% if " + refuses + " %}"
        "{{ raise_exception('no') }}{% endif %};{{ m.role[0] }}:{{ m.content or '' }}"
        "{{ m.thinking }}{% for c in " + calls + " %}"
        "<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
        "{% endfor %}"
    )


def shown(tooling, messages):
    prompt = tooling.render(TemplateInput(messages), [ADD])
    return prompt.replace("<tool_call>", "@").replace("{}", "").split(";")[1:]


def calling(*names, id=None, **more):
    calls = [
        CALL | {"id": name if id is None else id, "function": {"name": name, "arguments": {}}}
        for name in names
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def test_a_template_that_takes_only_nine_character_ids():
    short = tooling(
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
        "[TOOL_CALLS]{{ c.function | tojson }}#{{ c.id }}#{% endfor %}"
        "{{ m.tool_call_id }}#{{ m.content }}{% endfor %}"
    )
    *_, in_call, _, in_result, text = short.render(TemplateInput(HISTORY), [ADD]).split("#")
    assert (short.call_family.name, len(in_call), in_result, text) == ("mistral", 9, in_call, "2")


def test_a_template_that_writes_calls_but_lists_no_tools_is_shown_its_own_syntax():
    unlisted = tooling(
        "{% for m in messages %}{% if m.content is none %}<｜tool▁calls▁begin｜>"
        "{% for c in m.tool_calls %}{{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>'"
        " + c.function.arguments + '<｜tool▁call▁end｜>' }}{% endfor %}<｜tool▁calls▁end｜>"
        "{% else %}{{ m.content }}{% endif %};{% endfor %}"
    )
    system, _, past_call, text, _ = unlisted.render(TemplateInput(HISTORY), [ADD]).split(";")
    opening, closing = (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    )
    assert system.endswith(
        f'{opening}function_name<｜tool▁sep｜>{{"parameter_name": "value"}}{closing}'
    )
    assert (past_call, text) == (f'{opening}add<｜tool▁sep｜>{{"a": 1}}{closing}', "2")


def test_a_template_without_a_system_role_gets_the_tools_in_the_first_turn():
    strict = tooling(
        "{% for m in messages %}{% if (m.role == 'user') != loop.index0 is even %}"
        "{{ raise_exception('alternate') }}{% endif %}{{ m.content }};{% endfor %}"
    )
    follow_up = {"role": "user", "content": "And?"}
    first, _, last, _ = strict.render(TemplateInput([*HISTORY, follow_up]), [ADD]).split(";")
    assert '"name": "add"' in first and first.endswith("\n\nAdd")
    assert last == "<tool_response>\n2\n</tool_response>\nAnd?"


def test_a_template_of_no_known_family_is_not_given_the_tools():
    unknown = tooling("{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert unknown.render(TemplateInput(HISTORY[:1]), [ADD]).startswith("nullYou can call")
    assert unknown.call_family.name == "hermes"


def test_a_template_that_takes_any_history_gets_it_unchanged():
    turn = calling("f", "g", content="So", thinking="hm")
    history = [turn, result("f", "1"), result("g", "2"), HISTORY[0]]
    assert shown(turns(), history) == ["a:Sohm@f@g", "t:1", "t:2", "u:Add"]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([result("g", "2"), result("f", "1")], ["t:1", "t:2"]),
        ([result("g", "2")], ["t:(no result)", "t:2"]),
        ([result("f", "1")], ["t:1"]),
        ([result("lost", "3"), result("f", "1")], ["t:1", "t:(no result)", "t:3"]),
        ([result("own", "1"), result("ids", "2")], ["t:1", "t:2"]),
        ([result("g", "2"), HISTORY[0], result("f", "1")], ["t:1", "t:2", "u:Add"]),
        ([calling("f"), result("f", "1")], ["a:@f", "t:1"]),
    ],
)
def test_each_result_stands_in_its_calls_place(after, expected):
    assert shown(turns(), [calling("f", "g"), *after]) == ["a:@f@g", *expected]


@pytest.mark.parametrize(
    "habit", [{"refuses": "m.tool_calls | length > 1"}, {"calls": "(m.tool_calls or [])[:1]"}]
)
def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result(habit):
    single, expected = turns(**habit), ["a:So@f", "t:1", "a:@g", "t:2"]
    reordered = [calling("f", "g", content="So"), result("g", "2"), result("f", "1")]
    assert shown(single, reordered) == expected
    assert shown(single, [*reordered, result("unknown", "3")]) == [*expected, "t:3"]
    without_ids = [calling("f", "g", id="", content="So"), result("", "1"), result("", "2")]
    assert shown(single, without_ids) == expected


def test_text_that_would_hide_its_calls_gets_a_turn_of_its_own():
    either = turns(calls="(m.tool_calls if m.content is none else [])")
    assert shown(either, [calling("f", content="So")]) == ["a:So", "a:@f"]


def test_text_joins_a_thought_only_where_both_are_refused():
    either = turns(refuses="m.content and m.thinking")
    history = [calling("f", content="So", thinking="hm"), calling("g", content="So")]
    assert shown(either, history) == ["a:hm\n\nSo@f", "a:So@g"]


def test_a_template_that_wants_results_answered_before_the_user_speaks():
    strict = turns(refuses="m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    history = [calling("f"), result("f", "1"), HISTORY[0]]
    assert shown(strict, history) == ["a:@f", "t:1", "a:OK.", "u:Add"]


def test_a_template_that_writes_the_id_in_place_of_the_name():
    kimi = tooling(
        "{{ tools | tojson }}{% for m in messages %};{% for c in m.tool_calls %}"
        "<|tool_calls_section_begin|>{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
        "{{ m.tool_call_id }}={{ m.content }}{% endfor %}"
    )
    history = [calling("f", id="x"), result("x", "1"), calling("g", id="x"), result("x", "2")]
    assert [turn.removeprefix("<|tool_calls_section_begin|>") for turn in shown(kimi, history)] == [
        "functions.f:0=",
        "functions.f:0=1",
        "functions.g:1=",
        "functions.g:1=2",
    ]


SPELLS_OUT = (
    "<tool_call>{% for t in tools %}{{ t.function.name + '|' + t.function.description }}"
    "{% for name, p in t.function.parameters.properties.items() %}"
    "{{ '|' + name + ':' + p.type | default('any') }} {{ p.description }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (None, ""),
        ({"type": "object"}, ""),
        ({"properties": {"a": {"type": "string", "minLength": 1}}}, '|a:string {"minLength": 1}'),
        (
            {"properties": {"a": {"type": ["string", "null"], "description": "A"}, "b": True}},
            '|a:any A {"type": ["string", "null"]}|b:any ',
        ),
    ],
)
def test_a_tool_that_the_template_fails_on_is_given_in_a_simpler_form(parameters, expected):
    tool = {"name": "f"} | ({"parameters": parameters} if parameters else {})
    assert (
        tooling(SPELLS_OUT).render(TemplateInput(HISTORY[:1]), [tool]) == "<tool_call>f|" + expected
    )


def test_a_refusal_that_is_not_about_the_tools_stands():
    with pytest.raises(GatewayError, match="refused the messages: no"):
        shown(turns(refuses="m.content == 'Add'"), HISTORY)


@pytest.mark.parametrize(("sign", "tools"), [("<tool_call>", []), ("Action:", [ADD])])
def test_the_default_template_stands_in_for_one_that_cannot_do_without_tools(sign, tools):
    for_tools = ChatTemplate(sign + "{% for t in tools %}{{ t.function.name }}{% endfor %}", {})
    default = ChatTemplate("{% for m in messages %}{{ m.content }};{% endfor %}", {})
    prompt = Tooling(for_tools, None, default).render(TemplateInput(HISTORY), tools)
    assert prompt.endswith("</tool_call>;<tool_response>\n2\n</tool_response>;")
    assert prompt.startswith("You can call") == bool(tools)


def test_a_sign_does_not_count_if_calls_are_written_another_way():
    other = tooling(
        "{# <tool_call> #}{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}<calls>{{ c.function | tojson }}{% endfor %}{% endfor %}"
    )
    prompt = other.render(TemplateInput(HISTORY), [ADD])
    assert prompt.startswith("nullYou can call") and "<calls>" not in prompt


def test_markers_that_are_special_tokens_reach_the_parser_and_not_the_content():
    family = FAMILIES["gpt-oss"]
    spellings = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>"]
    markers = Markers(family.ends, spellings, dict(enumerate(spellings)), family.markers)
    splitter = Splitter(Parser(family, [ADD], "<|start|>assistant"), parallel=True)
    cleaner = Cleaner(markers, (), None, False, splitter)
    script = [
        0,
        "analysis",
        1,
        "hm",
        2,
        3,
        "assistant",
        0,
        "commentary to=functions.add",
        1,
        "{}",
        4,
    ]
    parts = cleaner.feed(
        Step([Token("", one) if type(one) is int else Token(one) for one in script])
    )
    delta = Delta(0, parts)
    text, reasoning, (made,) = delta.text, delta.reasoning, delta.calls
    assert (text, reasoning, made.name, made.arguments, cleaner.cause) == (
        "",
        "hm",
        "add",
        "{}",
        "eos",
    )
