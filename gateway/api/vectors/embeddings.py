"""/v1/embeddings, in OpenAI's shape."""

from collections.abc import Callable, Sequence
from typing import Literal

import orjson
from pybase64 import b64encode

from gateway.api.fields import Limit, TokenIds
from gateway.api.http.body import Body, List, validate
from gateway.api.http.exchange import Exchange
from gateway.api.http.reading import read_json
from gateway.api.service import Service
from gateway.api.vectors.serving import Asked, asked, results_for, usage_of
from gateway.config.settings import Key, Settings
from gateway.core import floats
from gateway.core.errors import GatewayError, invalid
from gateway.core.request import Json
from gateway.core.vectors import Batch, Input, Result, not_a_number
from gateway.resources.threads import take_turn

_OPENING = b',{"object":"embedding","index":%d,"embedding":%s'
_NUMBERS_AT_ONCE = 16 * 1024  # as text, they take about a millisecond
_BASE64_AT_ONCE = 512 * 1024
_NUMBER_BYTES = {"float": 23, "base64": 6}  # in the reply


class EmbeddingsBody(Body):
    model: str | None = None
    input: str | List[str] | TokenIds | List[TokenIds]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Limit | None = None


async def embeddings(service: Service, exchange: Exchange, key: Key | None) -> None:
    settings = service.settings
    request, form = await read_json(exchange, settings, lambda payload: _read(payload, settings))
    results = await results_for(request, service, exchange, key)
    await exchange.respond(200, await _reply(results, request.batch.dimensions, form, exchange))


def _read(payload: Json, settings: Settings) -> tuple[Asked, str]:
    body = validate(EmbeddingsBody, payload)
    given = payload["input"]
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    inputs: list[Input] = [given] if is_one else given
    request = asked(Batch(inputs, dimensions=body.dimensions), body, payload, settings)
    if not all(inputs):
        param = "input" if is_one else f"input[{[*map(bool, inputs)].index(False)}]"
        raise invalid(param, f"{param}: an empty input has no embedding. Leave it out.")
    return request, body.encoding_format or "float"


async def _reply(
    results: Sequence[Result], dimensions: int | None, form: str, exchange: Exchange
) -> bytes:
    """It may be tens of megabytes, so it is written in pieces, with turns for others between."""
    width = floats.width(results[0].value)
    if dimensions and dimensions > width:
        raise invalid("dimensions", f"dimensions: this model's vectors have only {width}.")
    cut_to = dimensions if dimensions != width else None
    encode: Callable[[bytes], bytes] = b64encode if form == "base64" else _as_numbers
    at_once = _BASE64_AT_ONCE if form == "base64" and not cut_to else _NUMBERS_AT_ONCE
    step = max(1, at_once // (cut_to or width))
    size = len(results) * (cut_to or width) * _NUMBER_BYTES[form]
    exchange.holding.add(size)
    quote = b'"' if form == "base64" else b""
    pieces, closing = [b'{"object":"list","data":['], quote + b"}"
    for start in range(0, len(results), step):
        if start:
            await take_turn()
        vectors = [one.value for one in results[start : start + step]]
        if cut_to:
            vectors = [_shortened(one, cut_to, at) for at, one in enumerate(vectors, start)]
        for index, vector in enumerate(vectors, start):
            pieces += _OPENING % (index, quote), encode(vector), closing
    pieces[1] = pieces[1].removeprefix(b",")
    rest = {"model": exchange.report.model, "usage": usage_of(exchange)}
    pieces.append(b"]," + orjson.dumps(rest).removeprefix(b"{"))
    exchange.holding.remove(size)  # sending it counts it again
    return b"".join(pieces)


def _shortened(vector: bytes, dimensions: int, index: int) -> bytes:
    short = floats.shortened(vector, dimensions)
    if floats.flaw(short):
        error, param = not_a_number(f"only zeros in {dimensions} dimensions"), f"input[{index}]"
        raise GatewayError(error.code, f"{param} {error.message}", param)
    return short


def _as_numbers(vector: bytes) -> bytes:
    return orjson.dumps(floats.unpack(vector))
