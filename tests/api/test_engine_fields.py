"""Fields that vLLM and SGLang added to OpenAI's, and the setting `nan_check`."""

import json

import pytest

from gateway.upstream.dialects import DIALECTS
from tests.support.backends.engines import every_engine
from tests.support.backends.script import NAN, Token, special
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.commands import run_command
from tests.support.model import END_OF_TURN, SECOND_END
from tests.support.served import PLAIN, serve_many

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CONSTRAINTS = [
    ({"guided_json": SCHEMA}, '{"n": 1}', "{}"),
    ({"guided_json": json.dumps(SCHEMA)}, '{"n": 1}', "{}"),
    ({"guided_regex": "[0-9]+"}, "12", "a"),
    ({"guided_choice": ["a.b (c)", "a", "Zürich"]}, "a.b (c)", "axb c"),
    ({"structured_outputs": {"json": SCHEMA}}, '{"n": 1}', "{}"),
    ({"structured_outputs": {"json_object": True}}, "{}", "[]"),
    ({"structured_outputs": {"regex": "[0-9]+"}}, "12", "a"),
    ({"structured_outputs": {"choice": ["yes", "no"]}}, "no", "yesno"),
]
# Where each engine is asked for logprobs.
LOGPROB_FIELDS = ("n_probs", "logprobs", "return_logprob")


def ignored(answer):
    return set(answer.headers.get("x-gateway-ignored", "").replace(" ", "").split(",")) - {""}


@pytest.mark.parametrize(("fields", "right", "wrong"), CONSTRAINTS)
def test_an_engines_own_constraint_is_enforced_and_checked(served, fields, right, wrong):
    served.backend.play(right)
    answer = served.chat(temperature=0, **fields)
    if not (served.backend.takes_regex or right.startswith("{")):
        assert answer.failure == (400, "unsupported_parameter")
        return
    assert answer.text == right and not ignored(answer) and served.backend.call.grammar
    served.backend.play(wrong)
    refused = served.complete(temperature=0, **fields)
    assert refused.failure == (422, "format_violation") and refused.blames(next(iter(fields)))


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "invalid_request", "guided_regex"),
        (
            {"guided_regex": "a", "response_format": {"type": "json_object"}},
            "invalid_request",
            "guided_regex",
        ),
        ({"guided_json": "{"}, "invalid_request", "guided_json"),
        ({"guided_choice": "a"}, "invalid_request", "guided_choice"),
        ({"guided_regex": "(a"}, "invalid_request", "guided_regex"),
        ({"structured_outputs": {"grammar": 'root ::= "a"'}}, "unsupported_parameter", "grammar"),
        ({"guided_grammar": 'root ::= "a"'}, "unsupported_parameter", "guided_grammar"),
        ({"min_tokens": -1}, "invalid_request", "min_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, "invalid_request", "min_tokens"),
        ({"ignore_eos": "yes"}, "invalid_request", "ignore_eos"),
    ],
)
def test_a_mistake_is_named(engines, fields, code, named):
    served = engines["vllm"]
    answer = served.chat(**fields)
    assert answer.failure == (400, code) and answer.blames(named) and not served.backend.calls


def test_options_of_the_engines_compiler_are_named_as_ignored(engines):
    served = engines["vllm"]
    served.backend.play("{}")
    wanted = {"json_object": True, "whitespace_pattern": " ?", "disable_fallback": False}
    assert ignored(served.chat(structured_outputs=wanted)) == {
        "structured_outputs.whitespace_pattern"
    }


@pytest.mark.parametrize("field", [{"ignore_eos": True}, {"min_tokens": 2}, {"cache_salt": "s4lt"}])
def test_a_field_is_sent_or_named(served, field):
    ((name, value),) = field.items()
    answer = served.chat(max_tokens=2, **field)
    honoured = name in DIALECTS[served.backend.dialect].capabilities((999,)).hints
    sent = json.dumps(served.backend.call.body)
    assert (answer.text, ignored(answer)) == ("Hello world", set() if honoured else {name})
    spellings = (f'"{name}": {json.dumps(value)}', f'"min_new_tokens": {value}', '"s4lt"')
    assert any(one in sent for one in spellings) is honoured


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_with_ignore_eos_end_markers_are_removed_and_end_nothing(served, stream):
    served.backend.play("a", special(END_OF_TURN), "b", special(SECOND_END), END_OF_TURN, "c", "d")
    answer = served.chat(ignore_eos=True, max_tokens=6, stream=stream)
    assert (answer.outcome, answer.counts[1]) == (("abc", "length"), 6)


def test_a_format_decides_where_its_answer_ends(engines):
    served = engines["vllm"]
    served.backend.play("12")
    answer = served.chat(guided_regex="12", ignore_eos=True, min_tokens=5)
    assert (answer.outcome, ignored(answer)) == (("12", "stop"), {"ignore_eos", "min_tokens"})


@pytest.fixture(scope="module")
def unchecked():
    with serve_many(every_engine(), **PLAIN, nan_check=False) as fleet:
        yield fleet


def asks_for_logprobs(call):
    return any(call.body.get(name) not in (None, False, 0) for name in LOGPROB_FIELDS) or (
        call.body.get("logprobs") == 0 and call.body["logprobs"] is not False
    )


def test_without_nan_check_only_the_caller_asks_for_logprobs(unchecked, engine, stream):
    served = unchecked[engine]
    served.backend.play("größer", b" \xe2\x82", b"\xac", " 7", "x")
    answer = served.chat(stop="7", stream=stream)
    assert answer.outcome == ("größer € ", "stop") and not asks_for_logprobs(served.backend.call)
    served.backend.play("a", "b")
    answer = served.chat(logprobs=True, stream=stream)
    assert [(one["token"], one["logprob"]) for one in answer.choice.logprobs] == [
        ("a", -0.5),
        ("b", -0.5),
    ]


def test_without_nan_check_the_other_checks_stay(unchecked, engine, stream):
    served = unchecked[engine]
    served.backend.play()
    assert served.chat(stream=stream).failure == (422, "empty_output")
    served.backend.play("a", special(END_OF_TURN), "b")
    assert served.chat(stream=stream).outcome == ("a", "stop")
    served.backend.play(Token("!", NAN))
    assert served.chat(logprobs=True, stream=stream).failure == (422, "nan_output")


def test_only_a_setting_or_field_that_changes_answers_changes_the_cache_key():
    def key(backend, *flags, **fields):
        body = json.dumps({"prompt": "Hi", "max_tokens": 2} | fields)
        done = run_command("explain", body, "--json", "--backend", backend.url, *flags)
        return json.loads(done.stdout)["cache_key"]

    with Vllm() as vllm, Tgi() as tgi:
        assert key(vllm) == key(vllm, "--nan-check") != key(vllm, "--no-nan-check")
        assert key(tgi) != key(tgi, cache_salt="a") != key(tgi, cache_salt="b")
