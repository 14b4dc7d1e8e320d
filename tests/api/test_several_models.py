"""Several models in one file: which one a request reaches, and that each keeps its settings."""

import pytest

from tests.support.answers import error_of
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.tgi import Tgi
from tests.support.model import BOS, chatml, tiny_model
from tests.support.served import CHAT, COMPLETIONS, PLAIN, serve, serve_many, user

TEMPLATE = "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"
NAMES = ["first", "acme/tuned", "gpt-4o", "twin", "other-engine"]


@pytest.fixture(scope="module")
def fleet():
    tuned = {
        "aliases": ["gpt-4o"],
        "backend_token": "own",
        "tokenizer": str(tiny_model(adds_bos=True).folder),
        "chat_template": TEMPLATE,
        "end_markers": [" world"],
        "defaults": {"temperature": 0.5},
        "cache": "off",
        "on_empty": "allow",
    }
    other = Tgi(token="own", model=tiny_model(adds_bos=True), info={"model_id": "/data/model"})
    models = {
        "first": Tgi(token="shared"),
        "acme/tuned": (other, tuned),
        "twin": Tgi(token="shared"),  # its backend describes itself just as the first does
        "other-engine": LlamaCpp(token="shared"),
    }
    shared = {"cache": "all", "backend_token": "shared", "defaults": {"temperature": 0.25}}
    with serve_many(models, **PLAIN | shared) as fleet:
        yield fleet


def test_names_and_aliases_are_listed(fleet):
    http = fleet.gateway.http
    assert [model.id for model in fleet.gateway.openai.models.list()] == NAMES
    assert [http.get(f"/v1/models/{name}").json()["id"] for name in NAMES] == NAMES


@pytest.mark.parametrize(
    ("path", "model"),
    [
        (COMPLETIONS, None),
        (COMPLETIONS, "nope"),
        ("/tokenize", "nope"),
        (f"/models/nope{COMPLETIONS}", "first"),
    ],
)
def test_an_unknown_model_is_a_404_that_lists_the_known_ones(fleet, path, model):
    reply = fleet.gateway.http.post(path, json={"model": model, "prompt": "Hi"})
    assert error_of(reply) == (404, "model_not_found")
    assert ", ".join(NAMES) in reply.json()["error"]["message"]


@pytest.mark.parametrize("name", ["acme/tuned", "gpt-4o"])
def test_a_name_in_the_path_pins_the_model_on_every_route(fleet, name):
    first, tuned, http = fleet["first"], fleet["acme/tuned"], fleet.gateway.http
    asks = {CHAT: {"messages": [user("Hi")]}, COMPLETIONS: {"prompt": "Hi"}}
    asks |= {route: {"inputs": "Hi"} for route in ("", "/", "/v1", "/generate", "/generate_stream")}
    for route, body in asks.items():
        assert http.post(f"/models/{name}{route}", json=body | {"model": "first"}).is_success, route
    assert (len(tuned.backend.calls), first.backend.calls) == (len(asks), [])
    assert http.get(f"/models/{name}/info").json()["model_id"] == "/data/model"
    assert http.get(f"/models/{name}/tokenizer_info").json()["chat_template"] == TEMPLATE
    tokens = http.post(f"/models/{name}/tokenize", json={"prompt": "Hi"}).json()["tokens"]
    assert tokens == tuned.backend.model.encode("Hi")
    text = http.post(f"/models/{name}/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert text == f"{BOS}Hi"


def test_routes_whose_clients_name_no_model_reach_the_first(fleet):
    first, http = fleet["first"], fleet.gateway.http
    assert http.post("/", json={"inputs": "Unnamed"}).is_success
    assert first.backend.call.prompt == "Unnamed"
    tokens = http.post("/tokenize", json={"prompt": "Hi"}).json()["tokens"]
    assert tokens == first.backend.model.encode("Hi")
    for route in ("/info", "/tokenizer_info"):
        assert http.get(route).json() == http.get(f"/models/first{route}").json()


def test_a_models_own_settings_beat_the_shared_ones(fleet):
    served = fleet["acme/tuned"]
    answer = served.chat(model="gpt-4o")
    assert (answer.text, answer.cache, answer.records[0]["model"]) == (
        "Hello",
        "bypass",
        "acme/tuned",
    )
    call = served.backend.call
    assert (call.prompt, call.sampling["temperature"]) == ("Q: Hi\nA:", 0.5)
    assert answer.counts[0] == len(call.prompt_ids)
    assert call.headers["authorization"] == "Bearer own"
    served.backend.play()
    assert served.chat("Say nothing").outcome == ("", "stop")


@pytest.mark.parametrize("name", ["first", "other-engine"])
def test_the_others_keep_the_shared_settings(fleet, name):
    served = fleet[name]
    answers = [served.chat(), served.chat()]
    assert [(answer.text, answer.cache) for answer in answers] == [
        ("Hello world", "miss"),
        ("Hello world", "hit"),
    ]
    call = served.backend.call
    assert (call.prompt, call.sampling["temperature"]) == (chatml(("user", "Hi")), 0.25)
    assert call.headers["authorization"] == "Bearer shared"
    served.backend.play()
    assert served.chat("Say nothing").failure == (422, "empty_output")


def test_models_that_look_alike_share_no_cache_entry(fleet):
    for name in ("first", "twin"):
        fleet[name].backend.play(name)
        reply = fleet.gateway.http.post(f"/models/{name}/generate", json={"inputs": "Who?"})
        assert reply.json() == {"generated_text": name}


def test_one_models_outage_leaves_the_others_alone(fleet):
    down, up = fleet["twin"], fleet["first"]
    down.backend.stop()
    assert down.chat("Anyone?").failure == (503, "backend_unavailable")
    assert up.chat("Anyone?").text == "Hello world"
    assert fleet.gateway.is_ready()


def test_responses_report_the_sampling_in_force():
    with serve(Tgi(), defaults={"temperature": 0.3}) as served:
        reply = served.gateway.http.post("/v1/responses", json={"input": "Hi", "top_p": 0.5}).json()
    assert (reply["temperature"], reply["top_p"]) == (0.3, 0.5)
