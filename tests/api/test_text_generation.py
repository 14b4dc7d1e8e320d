"""TGI's own Python clients, text-generation and huggingface_hub, with only the URL changed."""

import json

import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient

from tests.support.backends.script import NAN, Fault, Token
from tests.support.backends.tgi import Tgi
from tests.support.backends.vllm import Vllm
from tests.support.reference import run_reference
from tests.support.served import PLAIN, serve_many, user

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
GRAMMAR = {"type": "json", "value": NUMBER}

SCRIPTS = {
    "number": ['{"n"', ": 1}"],
    "count": ["1, ", "6, 7", ", 8"],
    "nan": [Token("a", NAN)],
    "busy": [Fault.OVERLOADED],
    "cut": ["The", Fault.CLOSE],
}

CALLS = {
    "plain": ("generate", {"prompt": "Hi"}),
    "cold": ("generate", {"prompt": "Hi", "temperature": 0.0001, "do_sample": True}),
    "stop": ("generate", {"prompt": "count", "stop_sequences": ["7"]}),
    "top": ("generate", {"prompt": "Hi", "top_n_tokens": 2, "max_new_tokens": 1}),
    "scored": ("generate", {"prompt": "Hi", "decoder_input_details": True, "max_new_tokens": 1}),
    "stream": ("generate_stream", {"prompt": "Hi"}),
    "grammar": ("generate", {"prompt": "number", "grammar": GRAMMAR}),
    "grammar stream": ("generate_stream", {"prompt": "number", "grammar": GRAMMAR}),
    "chat": ("chat", {"messages": [user("Hi")]}),
    "prose": ("generate", {"prompt": "Hi", "grammar": GRAMMAR}),
    "prose stream": ("generate_stream", {"prompt": "Hi", "grammar": GRAMMAR}),
    "nan": ("generate", {"prompt": "nan"}),
    "long": ("generate", {"prompt": "x" * 5000}),
    "long stream": ("generate_stream", {"prompt": "x" * 5000}),
    "busy": ("generate", {"prompt": "busy"}),
    "cut": ("generate_stream", {"prompt": "cut"}),
}

# Makes every call with both clients. An outcome is a reply, a list of events or an exception.
CLIENT = """
import asyncio, inspect, text_generation

async def outcome(client, method, arguments):
    try:
        reply = getattr(client, method)(**arguments)
        if inspect.isasyncgen(reply):
            return [event.model_dump(mode="json") async for event in reply]
        if inspect.isgenerator(reply):
            return [event.model_dump(mode="json") for event in reply]
        return (await reply if inspect.isawaitable(reply) else reply).model_dump(mode="json")
    except Exception as error:
        return f"{type(error).__module__}.{type(error).__name__}: {error}"

result = {
    f"{model} {kind}": {
        name: asyncio.run(outcome(getattr(text_generation, kind)(url, timeout=60), *call))
        for name, call in data["calls"].items()
    }
    for model, url in data["urls"].items()
    for kind in ("Client", "AsyncClient")
}
"""


@pytest.fixture(scope="module")
def urls():
    backends = {"tgi": Tgi("2.4.1"), "vllm": Vllm()}
    with serve_many(backends, **PLAIN) as fleet:
        for name in backends:
            fleet[name].backend.play_by(lambda call: SCRIPTS.get(call.prompt, ["Hello", " world"]))
        yield {name: f"{fleet.gateway.url}/models/{name}" for name in backends}


@pytest.fixture(scope="module")
def every_outcome(urls):
    return run_reference(CLIENT, {"urls": urls, "calls": CALLS})


@pytest.fixture(params=["tgi Client", "tgi AsyncClient", "vllm Client", "vllm AsyncClient"])
def outcomes(every_outcome, request):
    return every_outcome[request.param]


@pytest.mark.parametrize(
    ("call", "text", "reason"),
    [
        ("plain", "Hello world", "eos_token"),
        ("cold", "Hello world", "eos_token"),
        ("stop", "1, 6, ", "stop_sequence"),
        ("top", "Hello", "length"),
        ("grammar", '{"n": 1}', "eos_token"),
    ],
)
def test_generate(outcomes, call, text, reason):
    reply = outcomes[call]
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, reason)
    assert "".join(token["text"] for token in reply["details"]["tokens"]) == text


def test_alternatives_and_prompt_scores(outcomes):
    (top,) = outcomes["top"]["details"]["top_tokens"]
    assert [token["text"] for token in top] == ["Hello", "A"]
    first, second = outcomes["scored"]["details"]["prefill"]
    assert (first["text"], first["logprob"], second["text"]) == ("H", None, "i")
    assert second["logprob"] < 0


@pytest.mark.parametrize(
    ("call", "text"), [("stream", "Hello world"), ("grammar stream", '{"n": 1}')]
)
def test_generate_stream(outcomes, call, text):
    events = outcomes[call]
    assert "".join(event["token"]["text"] for event in events) == text
    assert [event["generated_text"] for event in events] == [None, None, text]
    assert events[-1]["details"]["finish_reason"] == "eos_token"


def test_chat(outcomes):
    (choice,) = outcomes["chat"]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hello world", "stop")


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("prose", "GenerationError", "does not fit"),
        ("prose stream", "GenerationError", "does not fit"),
        ("nan", "GenerationError", "NaN"),
        ("long", "ValidationError", "prompt is too long"),
        ("long stream", "ValidationError", "prompt is too long"),
    ],
)
def test_errors_have_the_clients_own_types(outcomes, call, kind, words):
    assert outcomes[call].startswith(f"text_generation.errors.{kind}: ")
    assert words in outcomes[call]


@pytest.mark.parametrize("client", ["tgi Client", "tgi AsyncClient"])
def test_backend_faults_have_the_clients_own_types(every_outcome, client):
    outcomes = every_outcome[client]
    assert outcomes["busy"].startswith("text_generation.errors.OverloadedError: ")
    assert outcomes["cut"].startswith("text_generation.errors.IncompleteGenerationError: ")


@pytest.mark.parametrize("model", ["tgi", "vllm"])
def test_the_hub_client_chats(urls, model):
    client = InferenceClient(base_url=urls[model])
    assert client.chat_completion([user("Hi")]).choices[0].message.content == "Hello world"
    chunks = client.chat_completion([user("Hi")], stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello world"


@pytest.mark.parametrize("model", ["tgi", "vllm"])
async def test_the_async_hub_client_follows_a_grammar(urls, model):
    async with AsyncInferenceClient(base_url=urls[model]) as client:
        assert json.loads(await client.text_generation("number", grammar=GRAMMAR)) == {"n": 1}
        pieces = await client.text_generation("number", grammar=GRAMMAR, stream=True)
        assert json.loads("".join([piece async for piece in pieces])) == {"n": 1}
