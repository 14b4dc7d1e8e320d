"""`dialect: openai` on llama.cpp's real chat route, beside the same server's raw route."""

import json

import anthropic
import openai
import pytest

from tests.real.servers import llama_server
from tests.support.gateway import run_gateway
from tests.support.served import Served, user

QUESTION = "What is 4*2 ?"
GREEDY = {"temperature": 0, "max_tokens": 24}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module")
def gateway(gguf_path, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("hosted"), ("--ctx-size", 2048, "-np", 1)
    with llama_server(folder, gguf_path, *size, "--api-key", "secret") as url:
        models = {
            "hosted": {"backends": f"{url}/v1", "dialect": "openai"},
            "raw": {"backends": url},
        }
        settings = {"models": models, "backend_token": "secret", "cache": "off"}
        with run_gateway(settings=settings) as gateway:
            yield gateway


@pytest.fixture
def hosted(gateway):
    return Served(gateway, None, "hosted")


@both_ways
def test_the_answer_and_its_usage_are_those_of_the_raw_route(gateway, hosted, stream):
    ours, raw = (
        served.chat(QUESTION, stream=stream, **GREEDY)
        for served in (hosted, Served(gateway, None, "raw"))
    )
    assert "8" in ours.text
    assert (ours.outcome, ours.counts) == (raw.outcome, raw.counts)


@both_ways
def test_logprobs_spell_the_text(hosted, stream):
    answer = hosted.chat(QUESTION, stream=stream, logprobs=True, top_logprobs=2, **GREEDY)
    assert "".join(entry["token"] for entry in answer.choice.logprobs) == answer.text
    assert {len(entry["top_logprobs"]) for entry in answer.choice.logprobs} == {2}


@both_ways
def test_a_schema_is_obeyed(hosted, stream):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    answer = hosted.chat("Name a city.", stream=stream, response_format=format, **GREEDY)
    assert json.loads(answer.text)["city"] in ("Paris", "Rome")


def test_a_long_prompt_is_an_overflow_with_its_figures(gateway, hosted):
    answer = hosted.chat("word " * 3000)
    assert answer.failure == (400, "context_length_exceeded") and "2048" in answer.error["message"]
    assert gateway.openai.models.retrieve("hosted").max_model_len == 2048


def test_the_anthropic_sdk_is_told_its_stop(gateway, hosted):
    whole = hosted.chat(QUESTION, **GREEDY).text
    with anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client:
        message = client.messages.create(
            model="hosted",
            messages=[user(QUESTION)],
            max_tokens=24,
            stop_sequences=["8"],
            extra_body=GREEDY,
        )
    assert message.content[0].text == whole.partition("8")[0]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "8")


def test_responses(gateway):
    with gateway.openai.responses.stream(model="hosted", input=QUESTION, temperature=0) as stream:
        assert "8" in stream.get_final_response().output_text


def test_routes_that_the_server_lacks_are_400s(gateway, hosted):
    assert hosted.complete().failure == (400, "unsupported_parameter")
    with pytest.raises(openai.BadRequestError, match="does not serve"):
        gateway.openai.embeddings.create(model="hosted", input="Hi")
