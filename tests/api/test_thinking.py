"""A thought before a format or a forced call: one backend call without the grammar, one with it."""

from functools import partial

import pytest

from tests.support.agents import THINKER, bare_call, call, pieces, tools, turn
from tests.support.backends.engines import ENGINES, every_engine
from tests.support.backends.script import NAN, Fault, Gate, Token, special
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import CHATML, tiny_model
from tests.support.served import PLAIN, serve_many

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
}
FORCED = {"tools": tools(), "tool_choice": "required"}
OPEN = {"chat_template_kwargs": {"enable_thinking": True}}
ANSWER = ['{"n"', ":1}"]
THOUGHT = ["h", "m", "<", "/", "t", "h", "i", "n", "k", ">"]  # each is a token of the tiny model
# As Qwen3's: the model opens its own thought, unless the template has closed an empty one.
UNPROMPTED = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}"
    "{{ '<|return|>' if m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@pytest.fixture(scope="module")
def fleet():
    thinker = tiny_model(THINKER)
    twice = Vllm(model=thinker)
    addresses = [twice.url, twice.url.replace("127.0.0.1", "localhost")]  # so, two replicas
    models = every_engine(model=thinker) | {
        "unprompted": Vllm(model=tiny_model(UNPROMPTED)),
        "harmony": Tgi(model=tiny_model(HARMONY)),
        "cached": (Tgi(model=thinker), {"cache": "all"}),
        "retried": (twice, {"retries": 2, "failover": True, "backends": addresses}),
        "short": Tgi(model=thinker, max_input=100),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


def play(served, free, constrained=ANSWER):
    served.backend.play_by(lambda call: constrained if call.grammar else free)
    return served


@pytest.mark.parametrize("engine", ENGINES)
def test_the_grammar_begins_after_the_thought(fleet, engine, stream):
    served = play(fleet[engine], [*THOUGHT, "Some", " prose"])
    answer = turn(served, stream, max_tokens=50, **OPEN, **FORMAT)
    assert (answer.reasoning, answer.outcome) == ("hm", ('{"n":1}', [], "stop"))
    free, constrained = [one for one in served.backend.calls if one.max_tokens != 1]
    assert (free.grammar, free.max_tokens, constrained.max_tokens) == (None, 50, 40)
    assert constrained.prompt == free.prompt + "hm</think>"
    assert answer.usage["prompt_tokens"] == len(free.prompt_ids)
    assert answer.usage["completion_tokens_details"] == {"reasoning_tokens": 10}
    assert (
        answer.usage["completion_tokens"]
        == 10 + turn(served, False, **FORMAT).usage["completion_tokens"]
    )


@pytest.mark.parametrize(
    "free",
    [
        ["hm</think>"],
        ["hm", "</think>Some", " prose"],
        ["hm"],
        ["hm", *pieces(call(a=7))],
    ],
    ids=["closed", "closed inside a token", "ended", "a call inside"],
)
def test_however_the_thought_ends_the_prompt_closes_it(fleet, free, stream):
    served = play(fleet["tgi-3.3"], free, pieces(bare_call(a=1)))
    answer = turn(served, stream, **OPEN, **FORCED)
    assert (answer.reasoning, answer.outcome) == ("hm", ("", [("add", {"a": 1})], "tool_calls"))
    assert served.backend.calls[-1].prompt.endswith("assistant\n<think>hm</think>")


def test_a_thought_may_begin_like_the_answer_and_a_regex_keeps_its_blanks(fleet, stream):
    served = play(fleet["tgi-3.3"], ["4", "2?</think>"], [" 4", "2"])
    answer = turn(served, stream, response_format={"type": "regex", "value": " [0-9]+"}, **OPEN)
    assert (answer.reasoning, answer.content) == ("42?", " 42")


def test_a_model_that_opens_its_own_thought_is_given_the_chance(fleet):
    served = play(fleet["unprompted"], [*"<think>", *THOUGHT])
    assert turn(served, False, **FORMAT).reasoning == "hm"
    assert served.backend.calls[1].prompt.endswith("assistant\n<think>hm</think>\n\n")

    served = play(fleet["unprompted"], ["Sure", " thing"])
    answer = turn(served, False, max_tokens=9, **FORMAT)
    free, constrained = served.backend.calls
    assert (constrained.prompt, constrained.max_tokens) == (free.prompt, 9)
    assert (answer.reasoning, answer.content, answer.usage["completion_tokens"]) == (
        "",
        '{"n":1}',
        3,
    )


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("unprompted", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("harmony", {"reasoning_effort": "none"}),
        ("vllm", {}),
    ],
)
def test_without_thinking_there_is_one_call(fleet, model, fields):
    served = play(fleet[model], THOUGHT)
    assert turn(served, False, **FORMAT, **fields).content == '{"n":1}'
    assert served.backend.call.grammar


def test_gpt_oss_is_led_to_its_final_channel(fleet, stream):
    channel, message, end = map(special, ("<|channel|>", "<|message|>", "<|end|>"))
    served = play(fleet["harmony"], [channel, "analysis", message, "hm", end, special("<|start|>")])
    answer = turn(served, stream, **FORMAT)
    assert (answer.reasoning, answer.content) == ("hm", '{"n":1}')
    assert served.backend.calls[1].prompt.endswith(
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>"
    )


@pytest.mark.parametrize(("limit", "content"), [(2, ""), (10, ""), (11, '{"n"')])
def test_the_limit_covers_both_and_a_cut_answer_is_not_cached(fleet, stream, limit, content):
    served = play(fleet["cached"], THOUGHT)
    for _ in range(2):
        answer = turn(served, stream, max_tokens=limit, **OPEN, **FORMAT)
        assert (answer.reasoning, answer.outcome) == ("hm", (content, [], "length"))
        assert (answer.usage["completion_tokens"], answer.headers["x-cache"]) == (limit, "miss")


def test_a_hit_has_the_thought_and_only_the_answer_has_logprobs(fleet):
    served = play(fleet["cached"], THOUGHT)
    miss, hit = [turn(served, one, logprobs=True, **OPEN, **FORMAT) for one in (True, False)]
    assert (hit.headers["x-cache"], hit.reasoning, hit.usage) == ("hit", "hm", miss.usage)
    assert [one["token"] for one in hit.logprobs] == ANSWER


def test_the_thought_streams_and_a_caller_who_leaves_pays_for_it(fleet):
    served = play(fleet["vllm"], ["h", "m", gate := Gate(), "</think>"])
    with served.open_stream(**OPEN, **FORMAT) as stream:
        gate.wait_until_reached()
        seen = ""
        while 'm"' not in seen:
            seen = stream.read_line().partition("reasoning_content")[2]
    served.backend.call.wait_for_hang_up()
    assert served.gateway.log_line(stream.reply).count("completion_tokens=2") == 1


def test_a_fault_in_either_call_is_survived(fleet, stream):
    served = fleet["retried"]
    healthy = partial(served.gateway.metric, "gateway_replicas", model="retried", state="healthy")
    served.gateway.wait_for(lambda: healthy() == 2, "both replicas")
    served.backend.play_each(["h", Fault.ERROR], THOUGHT[1:], [Fault.ERROR], ANSWER)
    answer = turn(served, stream, **OPEN, **FORMAT)
    assert (answer.reasoning, answer.outcome) == ("hm", ('{"n":1}', [], "stop"))
    assert answer.usage["completion_tokens"] == 13
    assert served.backend.calls[-1].prompt == served.backend.calls[0].prompt + "hm</think>"


def test_nan_in_the_thought_is_an_error(fleet):
    served = play(fleet["tgi-3.3"], ["h", Token("!", NAN)])
    assert turn(served, False, **OPEN, **FORMAT).error["code"] == "nan_output"


def test_a_thought_that_the_engine_would_not_take_back_is_left_out(fleet):
    served = play(fleet["short"], [*"x" * 100, "</think>"])
    answer = turn(served, False, **OPEN, **FORMAT)
    assert (answer.reasoning, answer.content) == ("x" * 100, '{"n":1}')
    assert served.backend.calls[1].prompt.endswith("<think></think>")
