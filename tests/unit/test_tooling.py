"""Templates differ in what they can do with tools. The gateway finds out by trying them."""

from gateway.core.events import Step, Token
from gateway.core.request import Chat
from gateway.models.template import ChatTemplate
from gateway.models.tooling import Tooling
from gateway.output.cleaner import Cleaner
from gateway.output.markers import Markers
from gateway.output.splitter import Splitter
from gateway.parsing import FAMILIES, Parser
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


def test_a_template_that_takes_only_nine_character_ids():
    short = tooling(
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
        "[TOOL_CALLS]{{ c.function | tojson }}#{{ c.id }}#{% endfor %}"
        "{{ m.tool_call_id }}#{{ m.content }}{% endfor %}"
    )
    *_, in_call, _, in_result, result = short.render(Chat(HISTORY), [ADD]).split("#")
    assert (short.call_family.name, len(in_call), in_result, result) == ("mistral", 9, in_call, "2")


def test_a_template_that_writes_calls_but_lists_no_tools_is_shown_its_own_syntax():
    unlisted = tooling(
        "{% for m in messages %}{% if m.content is none %}<｜tool▁calls▁begin｜>"
        "{% for c in m.tool_calls %}{{ '<｜tool▁call▁begin｜>' + c.function.name + '<｜tool▁sep｜>'"
        " + c.function.arguments + '<｜tool▁call▁end｜>' }}{% endfor %}<｜tool▁calls▁end｜>"
        "{% else %}{{ m.content }}{% endif %};{% endfor %}"
    )
    system, _, past_call, result, _ = unlisted.render(Chat(HISTORY), [ADD]).split(";")
    opening, closing = (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    )
    assert system.endswith(
        f'{opening}function_name<｜tool▁sep｜>{{"parameter_name": "value"}}{closing}'
    )
    assert (past_call, result) == (f'{opening}add<｜tool▁sep｜>{{"a": 1}}{closing}', "2")


def test_a_template_without_a_system_role_gets_the_tools_in_the_first_turn():
    strict = tooling(
        "{% for m in messages %}{% if (m.role == 'user') != loop.index0 is even %}"
        "{{ raise_exception('alternate') }}{% endif %}{{ m.content }};{% endfor %}"
    )
    follow_up = {"role": "user", "content": "And?"}
    first, _, last, _ = strict.render(Chat([*HISTORY, follow_up]), [ADD]).split(";")
    assert '"name": "add"' in first and first.endswith("\n\nAdd")
    assert last == "<tool_response>\n2\n</tool_response>\nAnd?"


def test_a_template_of_no_known_family_is_not_given_the_tools():
    unknown = tooling("{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}")
    assert unknown.render(Chat(HISTORY[:1]), [ADD]).startswith("nullYou can call")
    assert unknown.call_family.name == "hermes"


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
    text = cleaner.feed(
        Step([Token("", one) if type(one) is int else Token(one) for one in script])
    )
    reasoning, (made,) = splitter.take()
    assert (text, reasoning, made.name, made.arguments, cleaner.cause) == (
        "",
        "hm",
        "add",
        "{}",
        "eos",
    )
