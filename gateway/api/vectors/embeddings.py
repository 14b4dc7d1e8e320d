"""/v1/embeddings, in OpenAI's shape."""

from typing import Literal

from gateway.api.fields import Limit, TokenIds
from gateway.api.http.body import Body, List, validate
from gateway.api.http.exchange import Exchange
from gateway.api.http.reading import read_json
from gateway.api.service import Service
from gateway.api.vectors.serving import Asked, asked, results_for, usage_of
from gateway.api.vectors.writing import send_vectors
from gateway.config.settings import Key, Settings
from gateway.core import floats
from gateway.core.errors import GatewayError, invalid
from gateway.core.request import Json
from gateway.core.vectors import Batch, Input, not_a_number
from gateway.resources.threads import take_turn

_NUMBERS_PER_TURN = 16 * 1024  # they take about a millisecond to scale


class EmbeddingsBody(Body):
    model: str | None = None
    input: str | List[str] | TokenIds | List[TokenIds]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Limit | None = None


async def embeddings(service: Service, exchange: Exchange, key: Key | None) -> None:
    settings = service.settings
    request, form = await read_json(exchange, settings, lambda payload: _read(payload, settings))
    vectors = [one.value for one in await results_for(request, service, exchange, key)]
    if dimensions := request.batch.dimensions:
        await _shorten_all(vectors, dimensions)
    rest = {"model": exchange.report.model, "usage": usage_of(exchange)}
    await send_vectors(exchange, vectors, form == "base64", rest)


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


async def _shorten_all(vectors: list[bytes], dimensions: int) -> None:
    """Before the reply begins, since one of them may turn out useless."""
    width = floats.width(vectors[0])
    if dimensions > width:
        raise invalid("dimensions", f"dimensions: this model's vectors have only {width}.")
    if dimensions == width:
        return
    per_turn = max(1, _NUMBERS_PER_TURN // dimensions)
    for index, vector in enumerate(vectors):
        if index and not index % per_turn:
            await take_turn()
        vectors[index] = _shortened(vector, dimensions, index)


def _shortened(vector: bytes, dimensions: int, index: int) -> bytes:
    short = floats.shortened(vector, dimensions)
    if floats.flaw(short):
        error, param = not_a_number(f"only zeros in {dimensions} dimensions"), f"input[{index}]"
        raise GatewayError(error.code, f"{param} {error.message}", param)
    return short
