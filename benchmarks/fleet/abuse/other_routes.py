"""The worst of the routes and inputs beside chat: vectors, images, other wire formats and more."""

import base64
import io
from functools import cache

import orjson
from PIL import Image

from benchmarks import fast_backend, vector_backend
from benchmarks.client import CHAT, COMPLETIONS
from benchmarks.fleet.abuse.bodies import Body, fixed, fresh, history, ordinary_tools, serial
from benchmarks.fleet.abuse.sending import abuse, at_once, message, unread
from benchmarks.load import prose
from gateway.core.request import Json

HOSTED = "hosted"  # the same replicas, through their chat route
_EMBEDDINGS, _RERANK = "/v1/embeddings", "/v1/rerank"
_MOST_INPUTS = 2048


def _new_texts(field: str, last: str = "", **fields: object) -> Body:
    """None is in the cache."""

    def body() -> bytes:
        number = next(serial)
        texts = [f"Passage {place} of {number}." for place in range(_MOST_INPUTS)]
        texts[-1] += last
        return orjson.dumps({"model": vector_backend.MODEL, field: texts} | fields)

    return body


@cache
def _picture(side: int) -> bytes:
    """A few kilobytes that hold millions of pixels."""
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return file.getvalue()


def _pictures(count: int, side: int) -> Body:
    def part() -> Json:
        data = base64.b64encode(_picture(side) + b"%d" % next(serial)).decode()  # so each is new
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    def body() -> bytes:
        order = {"role": "system", "content": fast_backend.order(1, 0, False)}
        messages = [order, {"role": "user", "content": [part() for _ in range(count)]}]
        return orjson.dumps({"model": HOSTED, "messages": messages, "max_tokens": 8})

    return body


def _items(count: int) -> Json:
    call = {"type": "function_call", "name": "read", "arguments": "{}"}
    result = {"type": "function_call_output", "output": "Nothing."}
    items = [one | {"call_id": f"c{number}"} for number in range(count) for one in (call, result)]
    return {"input": [{"role": "user", "content": "[trick brief]"}, *items]}


def _references(count: int) -> Json:
    return {"input": [{"type": "item_reference", "id": f"msg_{one:024x}"} for one in range(count)]}


_base64 = _new_texts("input", encoding_format="base64")

OTHER_ROUTES = {
    "2,048 embeddings of 1,024 floats": abuse(at_once(_EMBEDDINGS, _new_texts("input")), 200),
    "30 clients that do not read 2,048 embeddings": abuse(
        unread(lambda: message(_EMBEDDINGS, _base64()), 30), 200, 429
    ),
    "2,048 inputs, and the last is too long": abuse(
        at_once(_EMBEDDINGS, _new_texts("input", prose(40_000))), 400
    ),
    "2,048 documents for a query of 30 KB": abuse(
        at_once(_RERANK, _new_texts("documents", query=prose(30_000))), 200
    ),
    "100 images of 32 megapixels": abuse(at_once(CHAT, _pictures(100, 5700)), 400),
    "8 images of 16 megapixels": abuse(at_once(CHAT, _pictures(8, 4000)), 200),
    "2,048 prompts with a suffix of 1 MB": abuse(
        at_once(COMPLETIONS, fixed(prompt=["a"] * _MOST_INPUTS, suffix=prose(10**6))), 400
    ),
    "Counting 4 MB of history on Messages": abuse(
        at_once("/v1/messages/count_tokens", fresh(lambda: history(4 * 10**6))), 200
    ),
    "Counting 5,000 calls on Responses": abuse(
        at_once("/v1/responses/input_tokens", fresh(lambda: _items(5000))), 200
    ),
    "Compacting 5,000 calls": abuse(
        at_once("/v1/responses/compact", fresh(lambda: _items(5000) | {"max_output_tokens": 16})),
        200,
    ),
    "20,000 item references": abuse(
        at_once("/v1/responses", fresh(lambda: _references(20_000))), 400
    ),
    "500 tools, to a chat-only backend": abuse(
        at_once(CHAT, fresh(lambda: ordinary_tools(500) | {"model": HOSTED})), 200
    ),
}
