"""Tool calls and reasoning on chat, over every engine."""

import json

import pytest

from tests.support.agents import ADD, NOW, THINKER, bare_call, call, pieces, tools, turn
from tests.support.backends.engines import ENGINES, every_engine
from tests.support.backends.script import Gate, Token, special
from tests.support.backends.tgi import Tgi
from tests.support.model import END_OF_TURN, FILENAME, START_OF_TURN, tiny_model
from tests.support.served import PLAIN, serve_many, user

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
NAMED = {"type": "function", "function": {"name": "add"}}
OPEN = {"chat_template_kwargs": {"enable_thinking": True}}
PAST_CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
HISTORY = [
    user("Add"),
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [PAST_CALL] * 2},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
    {"role": "tool", "tool_call_id": "1", "content": f"3{END_OF_TURN}"},
]


@pytest.fixture(scope="module")
def fleet():
    thinker = tiny_model(THINKER)
    models = every_engine(model=thinker) | {"cached": (Tgi(model=thinker), {"cache": "all"})}
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.fixture(params=ENGINES)
def thinker(fleet, request):
    return fleet[request.param]


@pytest.mark.parametrize(
    ("text", "fields", "outcome"),
    [
        (call(a=1), {}, ("", [("add", {"a": 1})], "tool_calls")),
        (
            '<tool_call>{"name":"now"}</tool_call>\n' + call(a=2),
            {},
            ("", [("now", {}), ("add", {"a": 2})], "tool_calls"),
        ),
        (f"Checking.{call(a=1)}Done.", {}, ("Checking.Done.", [("add", {"a": 1})], "tool_calls")),
        ('{"name":"Rex","age":3}', {}, ('{"name":"Rex","age":3}', [], "stop")),
        (
            call(a=1) + call(a=2),
            {"parallel_tool_calls": False},
            ("", [("add", {"a": 1})], "tool_calls"),
        ),
        (call(a="x END"), {"stop": "END"}, ("", [("add", {"a": "x END"})], "tool_calls")),
        (f"So END{call(a=1)}", {"stop": "END"}, ("So ", [], "stop")),
        (f"Well.{call(a=1)}", {"tool_choice": "none"}, ("Well.", [], "stop")),
        (bare_call(a=1), {"tool_choice": NAMED}, ("", [("add", {"a": 1})], "tool_calls")),
        (bare_call("now"), {"tool_choice": "required"}, ("", [("now", {})], "tool_calls")),
        (call(a=1), {"tool_choice": "required"}, ("", [("add", {"a": 1})], "tool_calls")),
        (f"Hm.{call(a=1)}", {"response_format": FORMAT}, ("", [("add", {"a": 1})], "tool_calls")),
        ('{"n": 1}', {"response_format": FORMAT}, ('{"n": 1}', [], "stop")),
    ],
)
def test_calls_come_out_of_the_text(thinker, stream, text, fields, outcome):
    for size in (1, 1000):
        thinker.backend.play(*pieces(text, size))
        answer = turn(thinker, stream, tools=tools(), **fields)
        assert answer.outcome == outcome
        assert len(set(answer.ids)) == len(answer.calls)
    forced = fields.get("tool_choice") in (NAMED, "required")
    assert [bool(one.grammar) for one in thinker.backend.calls] == [forced] * 2


@pytest.mark.parametrize(
    "choice", [{"function": {"name": "add"}}, {"type": "function", "name": "add"}, {"name": "add"}]
)
def test_other_clients_ways_to_name_a_tool(fleet, choice):
    served = fleet["tgi-3.3"]
    served.backend.play(*pieces(bare_call(a=1)))
    answer = turn(served, False, tools=tools(), tool_choice=choice)
    assert answer.outcome == ("", [("add", {"a": 1})], "tool_calls")
    assert "now" not in json.dumps(served.backend.call.grammar)


def test_a_call_cut_by_the_limit_is_not_repaired(thinker, stream):
    thinker.backend.play('<tool_call>{"name":"add",', '"arguments":{"a":', "1}}")
    answer = turn(thinker, stream, tools=tools(), max_tokens=2)
    assert (answer.calls, answer.finish) == ([["add", '{"a":']], "length")


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("I will not.", {"tool_choice": "required"}),
        (bare_call("now"), {"tool_choice": NAMED}),
        (bare_call(a="x"), {"tool_choice": NAMED}),
        (call(a="x"), {"tools": tools(ADD | {"strict": True})}),
        (call("invented"), {}),
        ('<tool_call>{"name":"add","arguments":{"a":', {}),
        ("Prose.", {"response_format": FORMAT}),
    ],
)
def test_a_call_that_breaks_its_contract_is_an_error(thinker, stream, text, fields):
    thinker.backend.play(*pieces(text))
    answer = turn(thinker, stream, **{"tools": tools()} | fields)
    assert answer.error["code"] == "format_violation"
    assert answer.finish is None
    assert stream or answer.status == 422


def test_a_bad_call_is_tried_again(thinker):
    thinker.backend.play_each([bare_call(a="x")], [bare_call(a=1)])
    assert turn(thinker, False, tools=tools(), tool_choice=NAMED).outcome[1] == [("add", {"a": 1})]


def test_with_tools_a_format_is_enforced_on_the_second_try(thinker, stream):
    thinker.backend.play_by(lambda call: ['{"n": 1}'] if call.grammar else ["It", " is 1."])
    answer = turn(thinker, stream, tools=tools(), response_format=FORMAT, temperature=0)
    assert answer.outcome == ('{"n": 1}', [], "stop")
    assert len(thinker.backend.calls) == 2


def test_arguments_are_streamed_as_they_arrive(thinker):
    gate = Gate()
    thinker.backend.play('<tool_call>{"name":"add","arguments":{"a":', gate, "1}}</tool_call>")
    with thinker.open_stream(tools=tools()) as opened:
        while '{\\"a\\":' not in opened.read_line():
            pass
        assert not gate.opened.is_set()
        gate.open()


@pytest.mark.parametrize(
    ("script", "fields", "reasoning", "content", "finish"),
    [
        (["<thi", "nk>hm</th", "ink>4"], {}, "hm", "4", "stop"),
        (["hm</think>4"], OPEN, "hm", "4", "stop"),
        (["hm</think>4"], {"reasoning_effort": "high"}, "hm", "4", "stop"),
        (["4"], {"reasoning_effort": "none"}, "", "4", "stop"),
        (["hm", " so", "</think>4"], OPEN | {"max_tokens": 2}, "hm so", "", "length"),
        (
            ["Next:", " add</think>5 ", "Next:", " x"],
            OPEN | {"stop": "Next:"},
            "Next: add",
            "5 ",
            "stop",
        ),
        (['{"n"', ":1}"], OPEN | {"response_format": FORMAT}, "", '{"n":1}', "stop"),
        (["h", special(FILENAME), "m</think>4"], OPEN, "hm", "4", "stop"),
    ],
)
def test_reasoning_is_kept_apart(thinker, stream, script, fields, reasoning, content, finish):
    thinker.backend.play(*script)
    answer = turn(thinker, stream, **fields)
    assert (answer.reasoning, answer.outcome) == (reasoning, (content, [], finish))
    assert "x-gateway-ignored" not in answer.headers


def test_a_regex_that_describes_the_thought_gets_all_the_text(fleet, stream):
    served = fleet["tgi-3.3"]
    served.backend.play("<think>", "hm", "</think>", "4")
    format = {"type": "regex", "value": r"<think>[a-z]+<\/think>[0-9]"}
    assert served.chat(response_format=format, stream=stream).text == "<think>hm</think>4"


def test_reasoning_tokens_are_counted_and_have_no_logprobs(thinker, stream):
    thinker.backend.play("<think>", "hm", "</think>", "4")
    answer = turn(thinker, stream, logprobs=True)
    assert answer.usage["completion_tokens"] == 5
    assert answer.usage["completion_tokens_details"] == {"reasoning_tokens": 3}
    assert [entry["token"] for entry in answer.logprobs] == ["4"]


def test_an_end_inside_the_thought_is_empty_and_never_cached(fleet, stream):
    served = fleet["cached"]
    served.backend.play("hm", " so")
    assert [turn(served, stream, **OPEN).error["code"] for _ in "12"] == ["empty_output"] * 2
    assert len(served.backend.calls) == 2


def test_a_hit_replays_calls_and_reasoning_with_fresh_ids(fleet, stream):
    served = fleet["cached"]
    served.backend.play(*pieces(f"<think>hm</think>So.{call(a=1)}{call('now')}"))
    miss = turn(served, stream, tools=tools(), seed=int(stream))
    for form in (False, True):
        hit = turn(served, form, tools=tools(), seed=int(stream))
        assert hit.headers["x-cache"] == "hit"
        assert (hit.calls, hit.reasoning, hit.usage) == (miss.calls, "hm", miss.usage)
        assert hit.outcome == miss.outcome
        assert not set(hit.ids) & set(miss.ids)


def test_the_template_gets_tools_and_history(thinker):
    turn(thinker, False, tools=tools(), messages=HISTORY)
    prompt = thinker.backend.call.prompt
    assert json.dumps(tools(ADD)[0], ensure_ascii=False) in prompt
    assert f"<think>hm</think>{call(a=1) * 2}" in prompt
    assert thinker.backend.call.prompt_ids.count(Token(END_OF_TURN, special=True).id) == 5


def test_a_template_that_knows_no_tools_gets_them_in_words(served, stream):
    served.backend.play(*pieces(call(a=3)))
    answer = turn(served, stream, tools=tools(), messages=HISTORY, reasoning_effort="low")
    assert answer.outcome == ("", [("add", {"a": 3})], "tool_calls")
    assert answer.headers["x-gateway-ignored"] == "reasoning_effort"
    _, system, _, assistant, results, _ = served.backend.call.prompt.split(START_OF_TURN)
    assert json.dumps(ADD, ensure_ascii=False) in system and json.dumps(NOW) in system
    assert assistant.count(f"<tool_call>\n{bare_call(a=1)}\n</tool_call>") == 2
    assert results.startswith("user\n<tool_response>\n2\n</tool_response>\n<tool_response>\n3")


def test_without_tools_or_a_family_markers_are_real_text(served, stream):
    served.backend.play(*pieces(text := f"Write {call(a=1)} or <think>."))
    assert turn(served, stream).outcome == (text, [], "stop")


def test_a_backend_that_stops_inside_an_unexpected_thought_is_sent_on(engines, stream):
    served = engines["tgi-3.3"]
    served.backend.play_each(["<think>", "Next:"], [" add</think>5 ", "Next:", " x"])
    answer = turn(served, stream, stop="Next:")
    assert (answer.reasoning, answer.outcome) == ("Next: add", ("5 ", [], "stop"))
    first, second = served.backend.calls
    assert (second.prompt, second.stops) == (first.prompt + "<think>Next:", [])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tools": tools(ADD, ADD)}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": tools({"name": "a b"})}, "tools[0].function.name"),
        ({"tools": tools({"name": "a", "parameters": []})}, "tools[0].function.parameters"),
        ({"tools": tools(NOW | {"strict": True, "parameters": {"type": "nope"}})}, "tools"),
    ],
)
def test_bad_tools_are_a_400(engines, fields, param):
    served = engines["tgi-3.3"]
    answer = turn(served, False, **{"tools": tools()} | fields)
    assert (answer.status, answer.error["param"], served.backend.calls) == (400, param, [])


def test_allowed_tools_narrows_the_grammar_and_not_the_prompt(fleet):
    served = fleet["llamacpp"]
    served.backend.play(bare_call("now"))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools(NOW)}}
    assert turn(served, False, tools=tools(), tool_choice=choice).outcome[1] == [("now", {})]
    assert "add" in served.backend.call.prompt
    assert "now" in served.backend.call.grammar and "add" not in served.backend.call.grammar
