"""Any history comes through any template: our own awkward ones, and real ones."""

import gc
import os
import random
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from zlib import crc32

import pytest

from gateway.core.errors import GatewayError
from gateway.core.messages import Message, Text
from gateway.raw.fitting.tracer import abridged
from gateway.raw.history import template_messages
from gateway.raw.model.template import TemplateInput
from tests.support.histories import (
    TOOLS,
    Case,
    Conversation,
    Model,
    continues,
    conversations,
    fault,
    real_templates,
)
from tests.support.programs import unavailable
from tests.support.reference import run_reference

CALLS = "{% for c in CALLED %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
BEFORE = "loop.previtem.role if not loop.first"


def template(refuses="false", hides="false", text="m.content or ''", calls="m.tool_calls", top=""):
    return (
        "{{ tools | tojson if tools }}" + top + "{% for m in messages %}"
        "{% if " + refuses + " %}{{ raise_exception('no') }}{% elif not (" + hides + ") %}"
        "[{{ m.role }}]{{ " + text + " }}" + CALLS.replace("CALLED", calls) + "{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


# Each has a habit that some real template has, or a worse one.
OWN = {
    "takes anything": template(),
    "alternates": template("(m.role in ['user', 'tool']) != loop.index0 is even", calls="[]"),
    "no system": template("m.role == 'system'"),
    "drops system": template(hides="m.role == 'system'"),
    "one system": template("m.role == 'system' and not loop.first"),
    "drops later system": template(hides="m.role == 'system' and not loop.first"),
    "lifts system": template(
        hides="m.role == 'system'",
        top="{{ messages | selectattr('role', 'eq', 'system') | join(attribute='content') }}",
    ),
    "no role twice": template(f"m.role != 'tool' and m.role == ({BEFORE})"),
    "needs a user": template("not messages | selectattr('role', 'eq', 'user') | list"),
    "ends with a user": template("loop.last and m.role in ['assistant', 'system']"),
    "no user after a result": template(f"m.role == 'user' and ({BEFORE}) == 'tool'"),
    "no orphans": template(
        "m.role == 'tool' and (loop.first or loop.previtem.role != 'tool'"
        " and not loop.previtem.tool_calls)"
    ),
    "no open calls": template("m.tool_calls and (loop.last or loop.nextitem.role != 'tool')"),
    "no empty turns": template("not (m.tool_calls or m.content | trim)"),
    "one call": template(calls="(m.tool_calls or [])[:1]"),
    "text or calls": template(text="'' if m.tool_calls else m.content"),
    "objects only": template("m.tool_calls and m.tool_calls[-1].function.arguments is string"),
    "long ids": template("m.role == 'tool' and m.tool_call_id | default('') | length < 9"),
    "needs thoughts": template("m.role == 'assistant' and m.thinking is undefined"),
    "only the last turn": template(hides="not loop.last"),
}


def assert_takes_any_history(model, seed, number):
    steady = model.keeps_prefixes()
    for cases in conversations(seed, number):
        prompts = [model.fitted(case) for case in cases]
        for case, prompt in zip(cases, prompts, strict=True):
            assert fault(case, prompt) is None, (case.messages, prompt)
        if steady:  # except once, when the history first has something to be fitted
            assert sum(not continues(*pair) for pair in pairwise(prompts)) <= 1, prompts
        if not any(case.calls or case.tools for case in cases):
            assert_unchanged_if_whole(model, cases, prompts)
    *_, long = Conversation(random.Random(seed)).requests(tools=True, rounds=40)
    assert fault(long, model.fitted(long)) is None


def assert_unchanged_if_whole(model, cases, prompts):
    for case, prompt in zip(cases, prompts, strict=True):
        bare = model.bare(case)
        if case.messages[-1].role == "user" and bare and not fault(case, bare):
            assert prompt == bare


@pytest.mark.parametrize("name", OWN)
def test_our_own_templates(name):
    model = Model(OWN[name])
    assert_takes_any_history(model, seed=1, number=18)
    # The habit is a real one: without fitting, some history does not come through.
    cases = [case for cases in conversations(1, 40) for case in cases if case.messages[1:]]
    failures = sum(bool(fault(case, model.bare(case))) for case in cases)
    plain = Model(OWN["takes anything"])
    assert failures > sum(bool(fault(case, plain.bare(case))) for case in cases) or (
        name == "takes anything"
    )


def test_real_templates():
    """Those of trl, and any in the folders that CHAT_TEMPLATES lists."""
    folders = run_reference("""
        from importlib.util import find_spec
        found = find_spec("trl")
        result = found and list(found.submodule_search_locations)
    """)
    if not folders:
        unavailable("the reference environment has no trl; scripts/test --all installs it")
    folders += filter(None, os.environ.get("CHAT_TEMPLATES", "").split(os.pathsep))
    models = real_templates(map(Path, folders))
    assert len(models) >= 100
    for name, model in models.items():
        try:
            assert_takes_any_history(model, crc32(name.encode()), number=9)
            assert_shows_whole_schemas(model)
        except (AssertionError, GatewayError) as error:
            error.add_note(f"with {name}")
            raise


def chat(*turns, **options):
    messages = [Message(role, [Text(text)]) for role, text in turns]
    return TemplateInput(template_messages(messages), **options)


def test_a_later_system_turn_stays_in_its_place():
    turns = [("system", "a"), ("user", "b"), ("system", "c"), ("assistant", "d"), ("user", "e")]
    assert Model(OWN["lifts system"]).tooling.render(chat(*turns), ()) == (
        "a[user]b[user][System message]\nc[assistant]d[user]e[assistant]"
    )


def test_it_joins_a_result_where_a_user_would_change_the_turns_before():
    recent = "{% set ns = namespace(last=0) %}{% for m in messages if m.role == 'user' %}"
    recent += "{% set ns.last = ns.last + 1 %}{% endfor %}{{ ns.last }}"
    tooling = Model(template("m.role == 'system' and not loop.first", top=recent)).tooling
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    turns = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "b", "tool_call_id": "1"},
        {"role": "system", "content": "c"},
    ]
    assert tooling.render(TemplateInput(turns), TOOLS).endswith(
        "[tool]b\n\n[System message]\nc[assistant]"
    )


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize("begun", ["", "W3W"])
def test_a_continued_answer_stays_the_end_of_the_prompt(name, begun):
    turns = [("user", "W0W"), ("system", "W1W"), ("user", "W2W"), ("assistant", begun)]
    given = chat(*turns, add_generation_prompt=False, continue_final_message=True)
    prompt = Model(OWN[name]).tooling.render(given, ())
    assert fault(Case([], [], [], [text for _, text in turns if text], []), prompt) is None
    assert prompt.endswith(("[assistant]" + begun, "assistant: " + begun))


def test_a_turn_that_equals_the_last_is_not_taken_for_it():
    source = "{% for m in messages %}{{ '!' if m == messages[-1] }}{{ m.content }}{% endfor %}"
    turns = [("user", "a"), ("assistant", "b"), ("user", "a")]
    assert Model(source).tooling.render(chat(*turns), ()) == "ab!a"


def test_a_long_history_is_traced_by_its_shapes():
    usual, odd = [("assistant", "a"), ("user", "b")], [("assistant", "a"), ("system", "odd")]
    kept = abridged(chat(("user", "q"), *usual * 500, *odd, *usual * 500).messages)
    assert len(kept) < 24 and "odd" in [turn["content"] for turn in kept]


PLACE = {"type": "object", "properties": {"K1": {"type": "string", "description": "K2"}}}
RICH = {
    "type": "object",
    "properties": {
        "home": {"$ref": "#/$defs/Place", "description": "K3"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
        "mode": {"anyOf": [{"type": "string", "enum": ["K4"]}, {"type": "null"}], "default": None},
        "days": {"type": "integer", "minimum": 4711},
        "notes": {"type": "object", "additionalProperties": {"type": "string", "pattern": "K5"}},
    },
    "$defs": {"Place": PLACE},
}
TREE = {
    "type": "object",
    "properties": {"root": {"$ref": "#/$defs/Node"}},
    "$defs": {"Node": {"type": "object", "properties": {"K6": {"$ref": "#/$defs/Node"}}}},
}
SPELLS_OUT = (
    "<tool_call>{% for t in tools %}{{ t.function.name }}({{ t.function.description }})"
    "{% for name, p in (t.function.parameters or {}).get('properties', {}).items() %}"
    " {{ name }}:{{ p.type }}({{ SHOWN }}){% endfor %}{% endfor %}{{ messages[0].content }}"
)


def assert_shows_whole_schemas(model):
    tools = [{"name": "a", "parameters": RICH}, {"name": "b", "parameters": TREE}, {"name": "K7"}]
    prompt = model.tooling.render(chat(("user", "?")), tools)
    assert [one for one in ["4711", *(f"K{n}" for n in range(1, 8))] if one not in prompt] == []


@pytest.mark.parametrize("shown", ["p.description", "''", "p.description + '.'"])
def test_what_a_template_omits_of_a_schema_goes_into_a_description(shown):
    assert_shows_whole_schemas(Model(SPELLS_OUT.replace("SHOWN", shown)))


def test_a_schema_that_is_shown_whole_is_left_alone():
    tooling = Model(SPELLS_OUT.replace("SHOWN", "p.description")).tooling
    prompt = tooling.render(chat(("user", "?")), TOOLS[:1])
    assert prompt == "<tool_call>weather(Looks it up) city:string(Its name)?"


def test_references_that_multiply_are_not_expanded():
    levels = {
        f"d{level}": {"properties": {name: {"$ref": f"#/$defs/d{level + 1}"} for name in "abcd"}}
        for level in range(20)
    }
    schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": levels | {"d20": PLACE}}
    tooling = Model(SPELLS_OUT.replace("SHOWN", "p.description")).tooling
    prompt = tooling.render(chat(("user", "?")), [{"name": "f", "parameters": schema}])
    assert "K2" in prompt and len(prompt) < 10_000


def test_any_json_as_a_schema_is_rendered():
    chance = random.Random(1)
    names = ["properties", "items", "anyOf", "$ref", "$defs", "enum", "type", "description", "a"]

    def value(depth):
        if not depth or chance.random() < 0.25:
            return chance.choice([None, True, 1.5, "", "object", "#", "#/$defs", "#/properties/a"])
        if chance.random() < 0.2:
            return [value(depth - 1) for _ in range(chance.randrange(3))]
        return {name: value(depth - 1) for name in chance.sample(names, 3)}

    tooling = Model(
        SPELLS_OUT.replace("SHOWN", "p.description").replace(".items()", " | dictsort")
    ).tooling
    for _ in range(300):
        tool = {"name": "K1", "parameters": {"properties": {"a": value(3)}, "items": value(3)}}
        assert "K1" in tooling.render(chat(("user", "?")), [tool])


def test_fitting_leaves_no_reference_cycle():
    def work():
        for case in cases:
            refusing.fitted(case)
        assert_shows_whole_schemas(spelling)
        with suppress(GatewayError):
            refusing.tooling.render(chat(("user", "Boo")), TOOLS)

    cases = [case for cases in conversations(1, 6) for case in cases]
    refusing = Model(template("m.role == 'system' or 'Boo' in m.content"))
    spelling = Model(SPELLS_OUT.replace("SHOWN", "p.description"))
    work()
    gc.collect()
    gc.disable()
    try:
        # Other tests' servers make garbage in their threads now and then. A cycle would always.
        assert any(work() or gc.collect() == 0 for _ in range(20))
    finally:
        gc.enable()
