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
from gateway.resources.turnstile import WHOLE_TURN

_OPENING = b'%s{"object":"embedding","index":%d,"embedding":%s'
_PIECE_BYTES = 256 * 1024  # as numbers, they take about a millisecond to write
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
    pieces = await _reply(results, request.batch.dimensions, form, exchange)
    await exchange.respond_in_pieces(200, pieces, sum(map(len, pieces)))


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
) -> list[bytes]:
    """It may be tens of megabytes, so it is written in pieces, with turns for others between."""
    width = floats.width(results[0].value)
    if dimensions and dimensions > width:
        raise invalid("dimensions", f"dimensions: this model's vectors have only {width}.")
    cut_to = dimensions if dimensions != width else None
    each = (cut_to or width) * _NUMBER_BYTES[form]
    step, is_slow = max(1, _PIECE_BYTES // each), form == "float" or cut_to
    exchange.holding.add(len(results) * each)
    pieces = []
    for start in range(0, len(results), step):
        if start:
            await take_turn(WHOLE_TURN if is_slow else 0)
        vectors = [one.value for one in results[start : start + step]]
        if cut_to:
            vectors = [_shortened(one, cut_to, at) for at, one in enumerate(vectors, start)]
        pieces.append(_items(vectors, start, form))
    rest = {"model": exchange.report.model, "usage": usage_of(exchange)}
    pieces[-1] += b"]," + orjson.dumps(rest).removeprefix(b"{")
    exchange.holding.remove(len(results) * each)  # sending it counts it again
    return pieces


def _items(vectors: list[bytes], start: int, form: str) -> bytes:
    encode: Callable[[bytes], bytes] = b64encode if form == "base64" else _as_numbers
    quote, parts = b'"' if form == "base64" else b"", []
    for index, vector in enumerate(vectors, start):
        before = b"," if index else b'{"object":"list","data":['
        parts += [_OPENING % (before, index, quote), encode(vector), quote, b"}"]
    return b"".join(parts)


def _shortened(vector: bytes, dimensions: int, index: int) -> bytes:
    short = floats.shortened(vector, dimensions)
    if floats.flaw(short):
        error, param = not_a_number(f"only zeros in {dimensions} dimensions"), f"input[{index}]"
        raise GatewayError(error.code, f"{param} {error.message}", param)
    return short


def _as_numbers(vector: bytes) -> bytes:
    return orjson.dumps(floats.unpack(vector))
