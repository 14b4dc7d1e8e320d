"""Replicas of one model that differ in their limits, version or abilities."""

import pytest

from gateway.core.request import BackendCall, Format, Prompt, Sampling
from gateway.upstream.dialects.base import Capabilities, Facts
from gateway.upstream.dialects.llamacpp import LlamaCpp as LlamaCppDialect
from gateway.upstream.fitting import fitted, in_common
from tests.fleet.replicas import serve_models
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.ollama import Ollama
from tests.support.backends.script import Fault, Gate
from tests.support.backends.sglang import SGLang
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.model import tiny_model

ENGINES = {"tgi": Tgi, "llamacpp": LlamaCpp, "vllm": Vllm, "sglang": SGLang}
FILES = {"tokenizer": str(tiny_model().folder)}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(scope="module")
def models():
    models = {
        name: ([engine(context=8192), engine(context=4096)], {}) for name, engine in ENGINES.items()
    }
    models |= {
        "input": ([Tgi(), Tgi(max_input=100)], {}),
        "stops": ([Tgi(), Tgi(info={"max_stop_sequences": 1})], {}),
        "versions": ([Tgi(), Tgi("1.4.5")], {}),
        "hints": ([Ollama("0.30.0"), Ollama("0.24.0")], FILES),
        "rolling": ([Vllm(context=8192), Vllm(context=4096)], {}),
    }
    with serve_models(models, retries=0) as served:
        for model in served.values():
            model.wait_for_healthy()
        yield served


def ask_both(model, **fields):
    """Answers to enough conversations for every replica to get some."""
    answers = [model.chat(f"hi {number}", **fields) for number in range(24)]
    assert all(replica.calls for replica in model.replicas)
    return answers


def limit(model):
    return int(model.complete(" la" * 9000).error["message"].split("limit is ")[1].split(".")[0])


@pytest.mark.parametrize("name", ENGINES)
def test_contexts_of_two_sizes(models, name, stream):
    model = models[name]
    model.forget()
    assert {answer.text for answer in ask_both(model, stream=stream)} == {"Hello world"}
    assert 4000 < limit(model) < 4096


def test_the_lowest_limit_on_input_holds_whichever_replica_is_chosen(models):
    model = models["input"]
    refusals = {model.chat(f"{number}" + " la" * 100).failure for number in range(12)}
    assert (refusals, model.calls) == ({(400, "context_length_exceeded")}, [])


def test_no_replica_gets_more_stops_than_it_takes(models):
    model = models["stops"]
    answers = ask_both(model, stop=["x", "y", " world"])
    assert {answer.text for answer in answers} == {"Hello"}
    assert {len(call.stops) for call in model.calls} == {1}


def test_a_format_is_served_by_both_versions(models):
    model = models["versions"]
    model.play('{"n":1}')
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}
    assert {answer.text for answer in ask_both(model, response_format=wanted)} == {'{"n":1}'}
    assert all(call.grammar for call in model.calls)


def test_what_only_one_honours_is_ignored_by_both_and_named(models):
    model = models["hints"]
    answers = ask_both(model, repetition_penalty=1.5)
    assert {answer.headers["x-gateway-ignored"] for answer in answers} == {"repetition_penalty"}
    assert {call.sampling["repetition_penalty"] for call in model.calls} == {1}


def test_the_limit_follows_the_update_and_an_answer_moves_to_the_smaller_replica(models):
    model, gate = models["rolling"], Gate()
    large, small = model.replicas
    small.stop()
    model.gateway.wait_for(lambda: limit(model) > 8000, "the larger context")
    large.play("Hello", gate, Fault.RESET)
    small.play(" world")
    with model.open_stream() as reply:
        reply.read_text("Hello")
        small.start()
        model.gateway.wait_for(lambda: limit(model) < 4096, "the smaller context")
        gate.open()
        assert reply.finish().outcome == ("Hello world", "stop")
    assert large.call.max_tokens > 8000
    assert small.call.max_tokens == 4096 - len(small.call.prompt_ids)


class Versioned(LlamaCppDialect):
    def constraint(self, format):
        return {self.facts.version: format.regex}


async def test_a_constraint_written_for_another_version_is_written_again():
    old, new = Versioned(Facts("m", "1.0")), Versioned(Facts("m", "2.0"))
    call = BackendCall(
        *(Prompt("Hi"), Sampling(), 1),
        constraint={"1.0": "a+"},
        format=Format(regex="a+"),
        written_for=old.facts,
    )
    assert await fitted(call, old) is call
    assert (await fitted(call, new)).constraint == {"2.0": "a+"}


def test_abilities_are_shared_by_all_and_needs_by_any():
    able, needy = Versioned(Facts("m", context=8)), Versioned(Facts("m", triggers=("<img>",)))
    able.can = Capabilities(frozenset({"top_k", "min_p"}), stops=4, regex=True, json_schema=True)
    needy.can = Capabilities(
        frozenset({"top_k"}), stops=2, regex=True, needs_limit=True, round_tokens=1024
    )
    for shared in (in_common(able, [needy]), in_common(needy, [able])):
        assert shared.can == needy.can
        assert (shared.facts.context, shared.facts.triggers) == (8, ("<img>",))
