"""A real vision model tells red from blue, on real engines and through the real SDKs."""

import shutil

import anthropic
import pytest

from tests.real import smolvlm
from tests.real.servers import ollama, wheel_server
from tests.support.gateway import run_gateway
from tests.support.pictures import data_url, encoded, image_block, image_part
from tests.support.served import user

QUESTION = "What color is this image?"
BRIEF = {"temperature": 0, "max_tokens": 10}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    source, text, projector = smolvlm.write(folder)
    with (
        wheel_server(folder, text, 1, 2048, projector) as raw,
        ollama(folder, {"smolvlm": [text, projector]}) as ollama_url,
    ):
        known = {"tokenizer": str(source), "context_length": 2048}
        models = {
            "llamacpp": {"backends": raw, **known},
            "ollama": {"backends": ollama_url, **known},
            "hosted": {"backends": raw, "dialect": "openai"},
        }
        with run_gateway(settings={"models": models}) as gateway:
            yield gateway
    shutil.rmtree(folder)


def colours_in(text):
    return [colour for colour in ("red", "blue") if colour in text.lower()]


def ask(gateway, model, colour, **fields):
    content = [image_part(data_url(colour)), {"type": "text", "text": QUESTION}]
    create = gateway.openai.chat.completions.with_raw_response.create
    return create(model=model, messages=[user(content)], **BRIEF | fields)


@pytest.mark.parametrize(
    ("model", "colours"), [("llamacpp", "red blue"), ("hosted", "blue"), ("ollama", "red blue")]
)
def test_the_openai_sdk(gateway, model, colours):
    for colour in colours.split():
        reply = ask(gateway, model, colour)
        answer = reply.parse()
        assert colours_in(answer.choices[0].message.content) == [colour]
        assert reply.headers["x-cache"] == "miss"
        assert answer.usage.prompt_tokens > 64 + 12  # a tile, and the words
    assert ask(gateway, model, "blue").headers["x-cache"] == "hit"


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_the_anthropic_sdk(gateway, colour):
    content = [image_block(encoded(colour, format="JPEG")), {"type": "text", "text": QUESTION}]
    with (
        anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client,
        client.messages.stream(
            model="llamacpp", messages=[user(content)], max_tokens=10, extra_body=BRIEF
        ) as stream,
    ):
        assert colours_in(stream.get_final_text()) == [colour]


def test_an_image_in_a_tools_result_on_responses(gateway):
    picture = {"type": "input_image", "image_url": data_url("blue", format="WEBP")}
    items = [
        user("Take a screenshot."),
        {"type": "function_call", "call_id": "c1", "name": "screenshot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": [picture]},
        user("What color is the screenshot: red or blue?"),
    ]
    create = gateway.openai.responses.create
    response = create(model="llamacpp", input=items, temperature=0, max_output_tokens=16)
    assert colours_in(response.output_text) == ["blue"], response.output_text
