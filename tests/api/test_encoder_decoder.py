"""Models such as T5, whose answer is a text of its own and no continuation of the prompt."""

import json

import pytest

from tests.support.backends.script import Fault
from tests.support.backends.tgi import ROUND, Tgi
from tests.support.model import TinyModel
from tests.support.served import PLAIN, serve_many


class ClosingTgi(Tgi):
    """Its tokenizer puts an end token after the text, as T5's does."""

    def _tokenize(self, body):
        return [*super()._tokenize(body), {"id": 0, "text": "", "start": 0, "stop": 0}]


@pytest.fixture(scope="module")
def fleet():
    configured = TinyModel()
    (configured.folder / "config.json").write_text(json.dumps({"is_encoder_decoder": True}))
    models = {
        "tag": Tgi(info={"model_pipeline_tag": "text2text-generation"}),
        "config": Tgi(model=configured, info={"model_pipeline_tag": None}),
        "tokenizer": ClosingTgi(info={"model_id": "/data/model", "model_pipeline_tag": None}),
    }
    with serve_many(models, **PLAIN | {"failover": True, "retries": 2}) as fleet:
        yield fleet


@pytest.fixture(params=["tag", "config", "tokenizer"])
def t5(request, fleet):
    """Known for what it is in each of the three ways."""
    return fleet[request.param]


def test_the_text_starts_with_its_first_word(t5, stream):
    t5.backend.play(" Das", " Haus")
    assert t5.complete(stream=stream).text == "Das Haus"
    reply = t5.gateway.http.post("/generate", json={"model": t5.name, "inputs": "Hi"})
    assert reply.json()["generated_text"] == "Das Haus"


def test_a_broken_answer_is_never_appended_to_the_input(t5):
    t5.backend.play_each([" Das", Fault.ERROR], [" Haus"])
    answer = t5.complete(stream=True)
    assert (answer.text_so_far, answer.error["code"]) == ("Das", "backend_error")
    assert {call.prompt for call in t5.backend.calls} == {"Hi"}


def test_a_long_answer_ends_with_tgis_round(t5, stream):
    t5.backend.play(*[" la"] * 2000)
    answer = t5.complete(max_tokens=2000, stream=stream)
    assert (answer.choice.finish, answer.counts[1]) == ("length", ROUND)
    assert t5.backend.call.max_tokens == ROUND
