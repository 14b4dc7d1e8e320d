"""Families through the whole gateway, where markers are special tokens and templates end turns."""

import re

import pytest

from tests.support.agents import ADD, THINKER, call, tools, turn
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import special
from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command
from tests.support.model import CHATML, END_OF_TURN, tiny_model
from tests.support.served import PLAIN, serve_many, user

LISTS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"


def template(opens, closes, call):
    """Lists tools, puts each turn between two texts, and writes `call` for each call `f`."""
    return (
        f"{LISTS}{{% for m in messages %}}{opens}{{{{ m.content }}}}"
        f"{{% for f in m.tool_calls | map(attribute='function') %}}{call}{{% endfor %}}{closes}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{opens}{{% endif %}}"
    )


EACH = "{% for key, value in f.arguments.items() %}"
TEMPLATES = {
    "gemma4": template(
        "<|turn>",
        "<turn|>",
        "<|tool_call>call:{{ f.name }}{{ '{' }}"
        + EACH
        + '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>',
    ),
    "kimi-k3": template(
        "<|open|>message<|sep|>",
        "<|close|>message<|sep|><|end_of_msg|>",
        '<|open|>tools<|sep|><|open|>call tool="{{ f.name }}"<|sep|>'
        + EACH
        + '<|open|>argument key="{{ key }}"<|sep|>{{ value }}<|close|>argument<|sep|>'
        "{% endfor %}<|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    "lfm2": "{% if tools %}List of tools: [" + LISTS + "]{% endif %}" + CHATML,
    "strange": template("<|im_start|>", END_OF_TURN, "@{{ f.name }}{{ f.arguments | tojson }}"),
}
WRITTEN = {
    "gemma4": "<|channel>thought\nhm\n<channel|>So<|tool_call>call:add{a:1}<tool_call|>"
    "<|tool_response>never",
    "kimi-k3": "<|open|>think<|sep|>hm<|close|>think<|sep|><|open|>response<|sep|>So"
    '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="add" index="1"<|sep|>'
    '<|open|>argument key="a" type="number"<|sep|>1<|close|>argument<|sep|><|close|>call<|sep|>'
    "<|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>never",
    "lfm2": "<think>hm</think>So<|tool_call_start|>[add(a=1)]<|tool_call_end|>",
}


def tokens(text):
    pieces = filter(None, re.split(r"(<[^<>]+>)", text))
    return [special(piece) if "|" in piece else piece for piece in pieces]


class SentencePiece(LlamaCpp):
    """Its tokenizer puts a space before a text."""

    def routes(self):
        routes = super().routes()
        tokenize = routes["POST /tokenize"]

        def marked(body):
            return tokenize(body | {"content": re.sub("^a", " a", body["content"])})

        return routes | {"POST /tokenize": marked}


@pytest.fixture(scope="module")
def fleet():
    thinker = tiny_model(THINKER)
    models = {name: Tgi(model=tiny_model(source)) for name, source in TEMPLATES.items()} | {
        "plain": Tgi(model=thinker),
        "passes": (Tgi(model=thinker), {"on_unknown_tool": "pass"}),
        "sentencepiece": SentencePiece(),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize("family", WRITTEN)
def test_a_turn_of_special_tokens(fleet, family, stream):
    served = fleet[family]
    served.backend.play(*tokens(WRITTEN[family]))
    answer = turn(served, stream, tools=tools(), logprobs=True)
    assert (answer.reasoning, answer.outcome) == ("hm", ("So", [("add", {"a": 1})], "tool_calls"))
    assert [one["token"] for one in answer.logprobs] == ["So"]


def test_a_template_that_omits_past_calls_gets_them_in_its_models_syntax(fleet):
    function = {"name": "add", "arguments": '{"a": true, "b": "x"}'}
    past = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "function", "function": function}],
    }
    messages = [user("Add"), past, {"role": "tool", "tool_call_id": "1", "content": "2"}]
    served = fleet["lfm2"]
    assert turn(served, False, tools=tools(), messages=messages).status == 200
    written = '<|tool_call_start|>[add(a=True, b="x")]<|tool_call_end|>'
    assert f"{written}{END_OF_TURN}\n<|im_start|>tool\n2" in served.backend.call.prompt


def test_only_an_unknown_call_syntax_is_a_warning(fleet):
    served = fleet["strange"]
    warnings = re.findall(r"(\S+): The chat template \w+ .*does not know", served.gateway.output)
    assert warnings == ["strange"]
    done = run_command("doctor", served.backend.url)
    assert "Warning: The chat template writes tool calls in a syntax" in done.stdout


def test_markers_in_code_keep_their_text_and_logprobs(fleet, stream):
    served = fleet["plain"]
    script = ["Use", " `", "<think>", ".*?", special("</think>"), "`", "."]
    served.backend.play("<think>", "hm", "</think>", *script, special("</think>"))
    answer = turn(served, stream, tools=tools(), logprobs=True)
    assert (answer.reasoning, answer.content) == ("hm", "Use `<think>.*?</think>`.")
    assert "".join(one["token"] for one in answer.logprobs) == answer.content


def test_an_unknown_tool_is_an_error_unless_it_is_to_pass(fleet, stream):
    def outcome(model, name, **fields):
        served = fleet[model]
        served.backend.play(call(name, b=1))
        answer = turn(served, stream, tools=tools(), **fields)
        return answer.error["code"] if answer.error else answer.outcome[1]

    only_add = {"mode": "auto", "tools": tools({"name": ADD["name"]})}
    choice = {"type": "allowed_tools", "allowed_tools": only_add}
    assert outcome("passes", "other") == [("other", {"b": 1})]
    assert outcome("plain", "other") == outcome("passes", "no name") == "format_violation"
    assert outcome("passes", "now", tool_choice=choice) == "format_violation"
    assert outcome("passes", "other", tool_choice="required") == "format_violation"


def test_a_chat_answer_loses_sentencepieces_word_mark(fleet, stream):
    served, others = fleet["sentencepiece"], fleet["plain"]
    for one in (served, others):
        one.backend.play(" Good", " day")
    answer = turn(served, stream, logprobs=True)
    assert answer.content == "".join(bytes(one["bytes"]).decode() for one in answer.logprobs)
    assert answer.content == "Good day"
    assert served.complete(stream=stream).text == others.chat(stream=stream).text == " Good day"
    begun = {"messages": [user("Hi"), {"role": "assistant", "content": "A"}]}
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    assert turn(served, stream, **begun, **continued).content == " Good day"
    served.backend.play("    ", "x")
    assert turn(served, stream).content == "    x"


def test_one_token_with_logprobs_gives_the_distribution_even_of_an_end(served, stream):
    served.backend.play()
    count = min(20, served.backend.max_top_logprobs)
    answer = turn(served, stream, max_tokens=1, logprobs=True, top_logprobs=count)
    if not served.backend.scores_end_token:
        assert answer.error["code"] == "empty_output"
        return
    (entry,) = answer.logprobs
    assert (answer.outcome, len(entry["top_logprobs"])) == (("", [], "stop"), count)
    body = served.body({"prompt": "Hi", "max_tokens": 1, "logprobs": count})
    (choice,) = served.gateway.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], len(choice["logprobs"]["top_logprobs"][0])) == ("", count)
    longer = turn(served, stream, max_tokens=2, logprobs=True, top_logprobs=count)
    assert longer.error["code"] == "empty_output"
