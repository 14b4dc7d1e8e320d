"""/v1/rerank, in the shape that Cohere, Jina and vLLM share."""

from typing import Annotated

from pydantic import Field

from gateway.api.http.body import Body, List, Whole, validate
from gateway.api.http.exchange import LARGE_BODY_BYTES, Exchange, new_id
from gateway.api.http.reading import read_json
from gateway.api.service import Service
from gateway.api.vectors.serving import Asked, asked, results_for, usage_of
from gateway.config.settings import Key, Settings
from gateway.core import floats, large_json
from gateway.core.request import Json
from gateway.core.vectors import Batch
from gateway.resources.threads import in_thread


class Document(Body):
    text: str


class RerankBody(Body):
    model: str | None = None
    query: str = Field(min_length=1)
    documents: List[str | Document]
    top_n: Annotated[int, Field(ge=0), Whole] | None = None  # vLLM's clients send 0 for all
    return_documents: bool | None = None


async def rerank(service: Service, exchange: Exchange, key: Key | None) -> None:
    settings = service.settings
    request, body = await read_json(exchange, settings, lambda payload: _read(payload, settings))
    results = await results_for(request, service, exchange, key)
    scores = [floats.SCORE.unpack(one.value)[0] for one in results]
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
    ranked: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
    if body.return_documents:
        for item in ranked:
            item["document"] = {"text": request.batch.inputs[item["index"]]}
    reply = {
        "id": f"rerank-{new_id()}",
        "model": exchange.report.model,
        "results": ranked,
        "usage": usage_of(exchange),
    }
    if body.return_documents and exchange.body_bytes > LARGE_BODY_BYTES:
        return await exchange.respond(200, await in_thread(large_json.dumps, reply))
    return await exchange.respond_json(reply)


def _read(payload: Json, settings: Settings) -> tuple[Asked, RerankBody]:
    body = validate(RerankBody, payload)
    texts = [one if isinstance(one, str) else one.text for one in body.documents]
    return asked(Batch(texts, body.query), body, payload, settings), body
