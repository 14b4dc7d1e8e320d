"""TGI's own Python clients against the real model."""

import json

import pytest
from huggingface_hub import InferenceClient

from tests.support.gateway import run_gateway
from tests.support.reference import run_reference
from tests.support.served import OFFLINE

COUNT = "1, 2, 3, 4,"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
ASKS = [
    {"prompt": COUNT, "stop_sequences": ["7"]},
    {"prompt": "Ada lives in Oslo. As JSON:", "grammar": {"type": "json", "value": CITY}},
]

CLIENT = """
import asyncio, text_generation

async def streamed(ask):
    events = text_generation.AsyncClient(data["url"], timeout=120).generate_stream(**ask)
    return "".join([event.token.text async for event in events])

whole = text_generation.Client(data["url"], timeout=120).generate
result = [[whole(**ask).generated_text, asyncio.run(streamed(ask))] for ask in data["asks"]]
"""


@pytest.fixture(scope="module")
def url(real_model):
    with run_gateway("--local", "--cache", "off", env=OFFLINE) as gateway:
        yield gateway.url


def check(counts, cities):
    assert counts == [" 5, 6, "] * 2
    assert [json.loads(city) for city in cities] == [{"city": "Oslo"}] * 2


def test_text_generation(url):
    check(*run_reference(CLIENT, {"url": url, "asks": ASKS}))


def test_huggingface_hub(url):
    generate = InferenceClient(base_url=url).text_generation
    asks = [{"prompt": COUNT, "stop": ["7"]}, ASKS[1]]
    check(*[[generate(**ask), "".join(generate(**ask, stream=True))] for ask in asks])
