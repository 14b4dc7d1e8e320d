"""What only Ollama does."""

import json

import pytest

from gateway.upstream.dialects import DIALECTS
from gateway.upstream.dialects.base import Wanted
from tests.support.agents import THINKER, bare_call, tools, turn
from tests.support.backends.ollama import Ollama
from tests.support.backends.script import EOS, NAN, Token, special
from tests.support.model import CHATML, END_OF_TURN, FILENAME, SPECIAL_TOKENS, tiny_model
from tests.support.served import PLAIN, serve_many
from tests.support.waiting import eventually

SEVERAL = ("tiny:latest", "other:7b")
CALL_MARKERS = ("<tool_call>", "</tool_call>")
THOUGHT_MARKERS = ("<think>", "</think>")
FILES = {"tokenizer": str(tiny_model().folder)}


@pytest.fixture(scope="module")
def fleet():
    def large(**shown):
        return Ollama(context=32768, shown=shown)

    thinker = FILES | {"chat_template": THINKER}
    models = {
        "plain": (Ollama(), FILES | {"retries": 2}),
        "no-files": (Ollama(), {"chat_template": CHATML}),
        "other:7b": Ollama(names=SEVERAL),
        "chosen": (Ollama(names=SEVERAL), {"backend_model": "tiny:latest"}),
        "default-context": large(),
        "stored-context": large(parameters="num_thread   1\nnum_ctx      8192"),
        "set-context": (large(parameters="num_ctx 8192"), {"context_length": 16384}),
        "excess-context": (large(), {"context_length": 10**6}),
        "vision": (Ollama(shown={"capabilities": ["completion", "vision"]}), FILES),
        "new": (Ollama("0.30.0"), FILES),
        "old": (Ollama("0.20.0"), FILES),
        "calls-dropped": (Ollama("0.30.0", controls=CALL_MARKERS), thinker),
        "calls-kept": (Ollama("0.24.0", controls=CALL_MARKERS), thinker),
        "calls-ordinary": (Ollama("0.30.0"), thinker),
        "thoughts-dropped": (Ollama("0.30.0", controls=THOUGHT_MARKERS), thinker),
        "thoughts-unused": (Ollama("0.30.0", controls=THOUGHT_MARKERS), FILES),
        "cached": (Ollama(), {"cache": "all"}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize(("name", "sent"), [("other:7b", "other:7b"), ("chosen", "tiny")])
def test_which_of_its_models_is_asked(fleet, name, sent):
    served = fleet[name]
    assert served.complete().text == "Hello world"
    assert served.backend.call.body["model"] == sent


@pytest.mark.parametrize(
    ("name", "size"), [("default", 4096), ("stored", 8192), ("set", 16384), ("excess", 32768)]
)
def test_the_context_is_always_sent(fleet, name, size):
    served = fleet[f"{name}-context"]
    served.complete()
    assert served.backend.call.body["options"]["num_ctx"] == size


def test_without_files_a_long_prompt_is_refused_and_not_cut(fleet, stream):
    answer = fleet["no-files"].complete(" la" * 5000, stream=stream)
    assert answer.failure == (400, "context_length_exceeded") and answer.blames("4096")


def test_without_files_special_tokens_are_learnt_from_the_server(fleet, stream):
    served = fleet["no-files"]
    served.backend.play("a", special(FILENAME), "b", "7", "c")
    answer = served.chat(" ".join(SPECIAL_TOKENS), stop="7", stream=stream)
    seen = served.backend.calls[0].prompt_ids
    assert (answer.text, answer.counts) == ("ab", (len(seen), 4))
    assert sum(index < len(SPECIAL_TOKENS) for index in seen) == 3
    served.backend.play(EOS)
    assert served.chat(stop=END_OF_TURN, stream=stream).outcome == ("", "stop")


@pytest.mark.parametrize("script", [["0"] * 40, [" ", "\n"] * 20], ids=["digits", "blanks"])
def test_an_answer_that_it_drops_for_repeating_is_not_the_replicas_fault(fleet, stream, script):
    served = fleet["plain"]
    served.backend.play(*script)
    for _ in range(8):
        assert "repeating itself" in served.chat(stream=stream).error["message"]
    assert len(served.backend.calls) == 8
    served.backend.play(*script[:30])
    assert served.chat(stream=stream).text == "".join(script[:30])


def test_an_image_tag_is_not_looked_up(fleet):
    served = fleet["vision"]
    served.chat("see [img-0]")
    assert "[img-" not in served.backend.call.prompt
    assert served.complete("[img-0]").status == 400


def test_a_long_grammar_gets_room_or_is_loosened(fleet):
    def ask(count):
        fields = {
            f"n{n}": {"type": "integer", "minimum": 1, "maximum": 10**9} for n in range(count)
        }
        served = fleet["plain"]
        served.backend.play("{}")
        return served.chat(
            response_format={"type": "json", "value": {"properties": fields}}
        ), served

    answer, served = ask(100)
    assert answer.text == "{}" and len(json.dumps(served.backend.call.grammar)) > 100_000
    answer, served = ask(1000)
    assert answer.text == "{}" and served.backend.call.grammar
    assert len(json.dumps(served.backend.call.grammar)) < 10**6


def test_a_repetition_penalty_is_sent_once_every_runner_applies_it(fleet):
    served = fleet["new"]
    assert "x-gateway-ignored" not in served.chat(repetition_penalty=1.5).headers
    assert served.backend.call.sampling["repetition_penalty"] == 1.5


def test_the_vocabulary_is_read_once_for_each_digest(fleet):
    served = fleet["cached"]
    assert [served.complete("Same").cache for _ in range(2)] == ["miss", "hit"]
    eventually(lambda: served.backend.paths.count("/api/tags") > 2)
    assert "/api/show" not in served.backend.paths
    served.backend.digest = "0" * 64
    eventually(lambda: served.complete("Same").headers.get("x-cache") == "miss")
    assert served.backend.paths.count("/api/show") == 1


async def test_a_model_from_the_hub_names_its_repository():
    backend = Ollama(names=("hf.co/acme/tiny:Q4_K_M",))

    async def fetch(path, body):
        return backend.routes()[f"{'POST' if body else 'GET'} {path}"](body)

    with backend:
        facts = (await DIALECTS["ollama"].detect(fetch, Wanted())).facts
    assert (facts.repository, facts.repository_revision) == ("acme/tiny", None)


def test_tools_are_refused_where_their_markers_are_dropped(fleet, stream):
    served = fleet["calls-dropped"]
    refused = turn(served, stream, tools=tools())
    assert (refused.status, refused.error["param"], served.backend.calls) == (400, "tools", [])
    assert "</tool_call>" in refused.error["message"]
    assert turn(served, stream, tools=tools(), tool_choice="none").content == "Hello world"
    assert turn(served, stream).content == "Hello world"
    served.backend.play(bare_call(a=1))
    forced = turn(served, stream, tools=tools(), tool_choice="required")
    assert forced.outcome == ("", [("add", {"a": 1})], "tool_calls")


@pytest.mark.parametrize(("name", "kind"), [("calls-kept", special), ("calls-ordinary", Token)])
def test_calls_are_parsed_where_their_markers_arrive(fleet, stream, name, kind):
    served = fleet[name]
    served.backend.play("So", kind("<tool_call>"), bare_call(a=1), kind("</tool_call>"))
    assert turn(served, stream, tools=tools()).outcome == ("So", [("add", {"a": 1})], "tool_calls")


def test_chat_is_refused_where_thoughts_would_be_taken_for_the_answer(fleet, stream):
    served = fleet["thoughts-dropped"]
    refused = turn(served, stream)
    assert (refused.status, served.backend.calls) == (400, [])
    assert "</think>" in refused.error["message"]
    assert served.complete(stream=stream).text == "Hello world"
    served.backend.play("{}")
    assert turn(served, stream, response_format={"type": "json_object"}).content == "{}"
    assert turn(fleet["thoughts-unused"], stream).content == "Hello world"


def test_nan_is_told_from_certainty_though_both_arrive_as_zero(fleet, stream):
    served = fleet["new"]
    served.backend.play(Token("sure", 0.0))
    assert served.chat(stream=stream).text == "sure"
    served.backend.play(Token("!", NAN))
    assert served.chat(stream=stream).failure == (422, "nan_output")


def test_drafted_tokens_are_served_but_their_logprobs_are_not(fleet, stream):
    served = fleet["new"]
    served.backend.drafts = True
    served.backend.play("a", "b", "c")
    answer = served.chat(stream=stream)
    assert (answer.text, answer.counts[1]) == ("abc", 4)
    assert "draft_num_predict" in served.chat(stream=stream, logprobs=True).error["message"]


def test_a_version_older_than_any_that_was_run_is_named_once(fleet):
    served = fleet["old"]
    eventually(lambda: served.backend.paths.count("/api/tags") > 2)
    assert served.gateway.stderr.count("was not checked against any before 0.24.0") == 1
