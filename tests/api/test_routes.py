"""Keys, probes, the model list, unknown routes and heartbeats."""

import pytest

from tests.support.answers import error_of
from tests.support.backends.script import Fault, Gate, Pause
from tests.support.backends.tgi import Tgi
from tests.support.model import tiny_model
from tests.support.served import CHAT, COMPLETIONS, PLAIN, serve, user
from tests.support.shared_data import check_openai_schema

KEY = {"authorization": "Bearer first-key"}
PROBES = ["/healthz", "/readyz", "/metrics"]


@pytest.fixture(scope="module")
def running():
    backend = Tgi(info={"model_id": "acme/tiny"})
    args = ("--api-key", "first-key", "--api-key", "second-key", "--tokenizer", tiny_model().folder)
    settings = PLAIN | {"health_interval": 3600, "heartbeat": 0.5}
    with serve(backend, *args, headers=KEY, **settings) as served:
        yield served


@pytest.fixture
def served(running):
    return running.fresh()


@pytest.mark.parametrize("value", ["Bearer second-key", "bearer first-key"])
def test_any_listed_key_is_let_in(served, value):
    assert served.chat(headers={"authorization": value}).status == 200


@pytest.mark.parametrize(
    "value",
    [None, "Bearer", "Bearer first", "Bearer first-key2", "Basic first-key", b"Bearer \xff"],
)
def test_other_callers_are_not(served, value):
    headers = {"authorization": value} if value else {}
    for method, path in [("POST", CHAT), ("POST", COMPLETIONS), ("GET", "/v1/models")]:
        reply = served.gateway.http.request(method, path, headers=headers, content=b"{")
        assert error_of(reply) == (401, "invalid_api_key")
        assert "first" not in reply.text


def test_probes_need_no_key_and_call_nothing(served):
    for path in PROBES:
        reply = served.gateway.http.get(path)
        assert reply.status_code == 200 and reply.headers["x-request-id"]
    assert served.backend.paths == []


def test_the_model_list(served):
    reply = served.gateway.http.get("/v1/models", headers=KEY).json()
    check_openai_schema("ListModelsResponse", reply)
    models = served.gateway.openai.with_options(api_key="first-key").models
    assert [model.id for model in models.list()] == ["acme/tiny"]
    assert models.retrieve("acme/tiny").id == "acme/tiny"
    assert served.gateway.http.get("/v1/models/acme/tiny", headers=KEY).json() == reply["data"][0]


@pytest.mark.parametrize("model", [None, "", "tgi", "dummy", "gpt-4o"])
def test_with_one_model_any_name_reaches_it(served, model):
    assert served.chat(model=model).records[0]["model"] == "acme/tiny"


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("GET", "/nowhere", (404, "not_found")),
        ("POST", "/v1/moderations", (404, "not_found")),
        ("GET", "/%ff%00", (404, "not_found")),
        ("GET", CHAT, (405, "method_not_allowed")),
        ("DELETE", "/v1/models", (405, "method_not_allowed")),
        ("POST", "/healthz", (405, "method_not_allowed")),
    ],
)
def test_unknown_routes_and_methods(served, method, path, expected):
    assert error_of(served.gateway.http.request(method, path, headers=KEY)) == expected


def test_ids_never_repeat(served):
    answers = [served.chat(), served.chat(stream=True), served.complete(), served.complete()]
    assert len({answer.headers["x-request-id"] for answer in answers}) == 4
    assert len({answer.records[0]["id"] for answer in answers}) == 4


def read_two_heartbeats(reply):
    assert reply.reply.status_code == 200
    for _ in range(2):
        while not reply.read_line().startswith(":"):
            pass


@pytest.mark.parametrize("before", [[], ["Hello"]], ids=["before text", "after text"])
def test_a_silent_stream_gets_heartbeats(served, before):
    served.backend.play(*before, gate := Gate(), " world")
    with served.open_stream() as reply:
        read_two_heartbeats(reply)
        gate.open()
        assert reply.finish().text == "".join([*before, " world"])


def test_a_failure_after_a_heartbeat_is_an_error_event(served):
    served.backend.play(gate := Gate(), Fault.INVALID)
    with served.open_stream() as reply:
        read_two_heartbeats(reply)
        gate.open()
        assert reply.finish().failure == (200, "invalid_request")


def test_the_sdk_reads_choices_that_start_out_of_order(served):
    served.backend.play_each(*[[Pause(0.3 - place / 10), f"c{place}"] for place in range(3)])
    chat = served.gateway.openai.with_options(api_key="first-key").chat.completions
    with chat.stream(model="m", messages=[user("Hi")], n=3) as stream:
        choices = stream.get_final_completion().choices
    assert sorted(choice.message.content for choice in choices) == ["c0", "c1", "c2"]


def test_best_of_is_refused_on_chat_too(served):
    assert served.chat(best_of=3).failure == (400, "unsupported_parameter")


def test_generate_says_that_it_does_not_stream(served):
    body = {"inputs": "Hi", "stream": True}
    reply = served.gateway.http.post("/generate", json=body, headers=KEY)
    assert reply.json()["generated_text"] and reply.headers["x-gateway-ignored"] == "stream"
