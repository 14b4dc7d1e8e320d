"""What goes wrong on a bare TGI, seen through the clients that people use."""

import json

import huggingface_hub
import openai
import pytest
from huggingface_hub.errors import HfHubHTTPError

from tests.support.backends.script import NAN, special
from tests.support.backends.tgi import VERSIONS, Tgi, unflagged
from tests.support.model import END_OF_TEXT, END_OF_TURN, chatml
from tests.support.served import serve_many, user

CODE_FORMAT = {"type": "regex", "value": ".+?\n\nCode:+?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(scope="module")
def fleet():
    with serve_many({version: Tgi(version) for version in VERSIONS}) as fleet:
        yield fleet


def through_openai(served, **fields):
    return served.gateway.openai.chat.completions.create(model=served.name, **fields)


def through_hub(served, **fields):
    client = huggingface_hub.InferenceClient(base_url=served.gateway.url, api_key="unused")
    return client.chat_completion(model=served.name, **fields)


@pytest.fixture(params=[through_openai, through_hub])
def ask(request, stream):
    """Asks through one client, and gives the reply's text, finish reason and id."""
    # Each test has cache entries of its own.
    system = {"role": "system", "content": request.node.name}

    def ask(served, question, **fields):
        reply = request.param(served, messages=[system, user(question)], stream=stream, **fields)
        if not stream:
            return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.id
        chunks = list(reply)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason, chunks[0].id

    return ask


def refusal(ask, *args, **fields):
    with pytest.raises((openai.APIStatusError, HfHubHTTPError)) as raised:
        ask(*args, **fields)
    return raised.value.response.status_code, str(raised.value)


def test_two_clients_make_the_same_templated_backend_call(fleet):
    served = fleet["2.0.2"]
    prompt = chatml(("user", "What is 4*2 ?"))
    served.backend.play_by(lambda call: ["8"] if call.prompt == prompt else ["\n", "What is 4*3"])
    question = [user("What is 4*2 ?")]
    nulls = dict.fromkeys(["temperature", "top_p", "stop", "seed", "n", "max_tokens", "logprobs"])
    defaults = {"temperature": 1, "top_p": 1, "n": 1, "frequency_penalty": 0, "presence_penalty": 0}
    fresh = {"extra_headers": {"x-use-cache": "0"}}
    replies = [
        through_hub(served, messages=question),
        through_openai(served, messages=question, **fresh),
        through_openai(served, messages=question, **nulls, **fresh),
        through_openai(served, messages=question, **defaults, **fresh),
    ]
    assert [reply.choices[0].message.content for reply in replies] == ["8"] * 4
    first, *others = served.backend.calls
    assert [call.body for call in others] == [first.body] * 3
    assert not first.greedy


@pytest.mark.parametrize("stream", [False])
def test_prose_in_place_of_a_format_is_retried_and_only_the_match_is_cached(fleet, ask):
    served = fleet["2.0.2"]
    served.backend.play_each(["Sure", ", here"], ["A plan", "\n\n", "Code", ":"])
    for _ in range(2):
        assert ask(served, "ok", response_format=CODE_FORMAT)[:2] == ("A plan\n\nCode:", "stop")
    assert [bool(call.grammar) for call in served.backend.calls] == [True, True]


def test_prose_in_place_of_a_format_is_never_an_answer(fleet, ask):
    served = fleet["2.0.2"]
    served.backend.play("Sure", ", here")
    with pytest.raises(Exception, match=r"(?i)format|match"):
        ask(served, "ok", response_format=CODE_FORMAT)
    served.backend.play("A plan\n\nCode:")
    assert ask(served, "ok", response_format=CODE_FORMAT)[0] == "A plan\n\nCode:"


def test_the_stop_is_trimmed_and_the_reply_has_an_id(fleet, ask):
    served = fleet["2.0.2"]
    served.backend.play(*"1, 2, 3, 4, 5, 6, 7, 8")
    text, finish, reply_id = ask(served, "Count.", stop=["7"])
    assert (text, finish) == ("1, 2, 3, 4, 5, 6, ", "stop")
    assert reply_id.startswith("chatcmpl-")


def test_a_leaked_end_marker_is_stripped(fleet, ask):
    served = fleet["1.4.5"]
    served.backend.play("Hello", unflagged(END_OF_TURN), "\n", special(END_OF_TEXT, ends=True))
    assert ask(served, "Greet.")[:2] == ("Hello", "stop")


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_harness_gets_its_grammar_through_any_version(fleet, ask, version):
    served = fleet[version]
    served.backend.play('{"city"', ': "Oslo"}')
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    text, *_ = ask(served, "Where?", response_format=wanted, logprobs=None, temperature=0)
    assert json.loads(text) == {"city": "Oslo"}
    assert "city" in json.dumps(served.backend.call.grammar)
    assert None not in served.backend.call.body["parameters"].values()


def test_a_tiny_temperature_is_greedy(fleet, ask):
    served = fleet["0.8.2"]
    assert ask(served, "Hi", temperature=0.0001)[0] == "Hello world"
    assert served.backend.call.greedy


@pytest.mark.parametrize(
    ("script", "cause"), [([special(END_OF_TEXT, logprob=NAN)] * 20, "nan"), ([], "empty")]
)
def test_nan_or_empty_output_is_refused(fleet, ask, script, cause):
    served = fleet["0.8.2"]
    served.backend.play(*script)
    status, message = refusal(ask, served, "Hi", max_tokens=20)
    assert status == 422
    assert cause in message.lower().replace("no text", "empty")
