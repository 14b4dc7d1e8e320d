"""Fields that have no effect, a schema given twice, and a full queue beside an idle fallback."""

import pytest

from tests.support.backends.script import Fault, Gate
from tests.support.backends.tgi import Tgi
from tests.support.served import PLAIN, serve_many


@pytest.fixture(scope="module")
def fleet():
    narrow = {"max_in_flight": 1, "fallback": "spare"}
    models = {
        "no-queue": (Tgi(), narrow | {"max_queue": 0}),
        "short-wait": (Tgi(), narrow | {"queue_timeout": 0.05}),
        "spare": Tgi(),
    }
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


@pytest.mark.parametrize("model", ["no-queue", "short-wait"])
def test_the_fallback_answers_when_the_queue_is_full(fleet, model, stream):
    served = fleet[model]
    fleet["spare"].fresh()
    served.backend.play("Busy", Gate())
    with served.open_stream() as busy:
        busy.read_text("Busy")
        answer = served.chat("Another", stream=stream)
    assert (answer.text, answer.headers["x-gateway-fallback"]) == ("Hello world", "spare")


def test_a_full_queue_beside_a_failing_fallback_is_still_a_429(fleet):
    served = fleet["no-queue"]
    served.backend.play("Busy", Gate())
    fleet["spare"].backend.play(Fault.ERROR)
    with served.open_stream() as busy:
        busy.read_text("Busy")
        answer = served.chat("Another")
    assert answer.failure == (429, "overloaded") and "x-gateway-fallback" not in answer.headers


def test_fields_that_have_no_effect_are_named(fleet):
    served = fleet["spare"]
    asking = {"service_tier": "flex", "store": True, "metadata": {"team": "a"}}
    for ask in (served.chat, served.complete):
        assert ask(**asking).headers["x-gateway-ignored"] == "service_tier, store, metadata"
        idle = ask(service_tier="auto", store=False, metadata={}, user="ada")
        assert "x-gateway-ignored" not in idle.headers


@pytest.mark.parametrize("stray", ["schema", "value"])
def test_openais_own_field_holds_the_schema(fleet, stray):
    served = fleet["spare"]
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "n", "schema": {"type": "integer"}},
        stray: {"type": "boolean"},
    }
    served.backend.play("12")
    assert served.chat(response_format=wanted).text == "12"
    served.backend.play("true")
    assert served.chat(response_format=wanted).failure == (422, "format_violation")


def test_on_responses_that_field_is_beside_the_type(fleet):
    served = fleet["spare"]
    stray = {"json_schema": {"schema": {"type": "boolean"}}}
    wanted = {"type": "json_schema", "name": "n", "schema": {"type": "integer"}} | stray
    body = {"model": "spare", "input": "Hi", "text": {"format": wanted}}
    for text, status in (("12", 200), ("true", 422)):
        served.backend.play(text)
        assert served.gateway.http.post("/v1/responses", json=body).status_code == status
