"""What only llama.cpp does."""

import pytest

from tests.api.test_capabilities import checked
from tests.support.agents import THINKER, bare_call, tools, turn
from tests.support.backends.llamacpp import LlamaCpp, Router
from tests.support.backends.script import NAN, Token, special
from tests.support.model import tiny_model
from tests.support.served import PLAIN, serve_many
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def fleet():
    thinker = tiny_model(THINKER)
    files = {"tokenizer": str(thinker.folder)}
    models = {
        "chosen": (Router(), {"backend_model": "other"}),
        "tiny": Router(),
        "lone": Router(["org/repo:Q4_K_M"]),
        "plain": LlamaCpp(),
        "drafts": LlamaCpp(drafts=True),
        "flags": LlamaCpp(flags={"mirostat": 2, "xtc_probability": 0.5}),
        "thinker": (LlamaCpp(model=thinker), files),
        "thinker-unscored": (LlamaCpp(model=thinker), files | {"nan_check": False}),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize(
    ("name", "sent"), [("chosen", "other"), ("tiny", "tiny"), ("lone", "org/repo:Q4_K_M")]
)
def test_which_of_a_routers_models_is_asked(fleet, stream, name, sent):
    served = fleet[name]
    assert served.chat(stream=stream).text == "Hello world"
    assert (served.backend.call.body["model"], served.backend.loaded) == (sent, {sent})


def test_checks_do_not_bring_back_a_model_that_the_router_unloaded(fleet):
    served = fleet["chosen"]
    backend = served.backend
    # A check may have seen it loaded just before, and loads it with its next question.
    eventually(lambda: stays_unloaded(backend), "three checks that leave it unloaded")
    assert served.gateway.metric("gateway_replicas", model="chosen", state="healthy") == 1
    assert served.chat().text == "Hello world"


def stays_unloaded(router):
    router.loaded.clear()
    router.paths.clear()
    eventually(lambda: router.paths.count("/v1/models") > 3)
    return not router.loaded


@pytest.mark.parametrize(
    ("options", "settings", "advice"),
    [
        ({}, {}, "several models. Set backend_model to one of: tiny, other."),
        ({}, {"backend_model": "nope"}, "no model 'nope'. Set backend_model to one of: tiny"),
        ({"names": ()}, {}, "has no model"),
        ({"autoload": False}, {"backend_model": "tiny"}, "'tiny' is not loaded"),
    ],
)
async def test_a_router_that_cannot_be_used_says_what_to_set(options, settings, advice):
    with Router(**options) as backend:
        assert advice in (await checked(backend, **settings)).problem
        assert backend.loaded == set()


def test_with_speculation_only_requests_for_logprobs_fail(fleet, stream):
    served = fleet["drafts"]
    answer = served.chat(stream=stream)
    assert (answer.outcome, answer.counts[1]) == (("Hello world", "stop"), 3)
    refused = served.chat(stream=stream, logprobs=True)
    assert (refused.error["param"], refused.error["code"]) == ("logprobs", "unsupported_parameter")
    served.backend.play(*[Token("!", NAN)] * 3)
    assert served.chat(stream=stream).failure == (422, "nan_output")


def test_slots_are_not_asked_for_on_every_check(fleet):
    backend = fleet["plain"].backend
    eventually(lambda: backend.paths.count("/props") > 2)
    assert "/slots" not in backend.paths


def test_samplers_that_the_servers_flags_turn_on_are_turned_off(fleet):
    served = fleet["flags"]
    served.chat()
    sampling = served.backend.call.sampling
    assert (sampling["mirostat"], sampling["xtc_probability"]) == (0, 0)


@pytest.mark.parametrize("name", ["thinker", "thinker-unscored"])
def test_markers_that_only_the_gguf_file_calls_control_tokens(fleet, stream, name):
    served = fleet[name]
    thought = special("<think>"), "hm", special("</think>")
    served.backend.play(
        *thought, "So", special("<tool_call>"), bare_call(a=1), special("</tool_call>")
    )
    answer = turn(served, stream, tools=tools())
    assert (answer.reasoning, answer.outcome) == ("hm", ("So", [("add", {"a": 1})], "tool_calls"))
    assert answer.usage["completion_tokens"] == 8


def test_an_answer_goes_on_past_its_end_token_but_never_under_a_grammar(fleet):
    served = fleet["plain"]
    assert served.chat(ignore_eos=True, max_tokens=4).outcome == ("Hello worldAA", "length")
    served.backend.play("{}")
    answer = served.chat(ignore_eos=True, response_format={"type": "json_object"})
    assert (answer.text, answer.headers["x-gateway-ignored"]) == ("{}", "ignore_eos")
