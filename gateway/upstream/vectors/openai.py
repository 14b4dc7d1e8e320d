"""OpenAI's /v1/embeddings and Cohere's /v1/rerank, which several engines copy."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.core.vectors import Batch, Task, not_a_number, too_long
from gateway.upstream.dialects.base import status_error
from gateway.upstream.vectors.base import (
    EMBEDS,
    GENERATES,
    Decoded,
    Prober,
    VectorDialect,
    in_order,
)

_TOO_LONG = re.compile(r"maximum (?:context|model|input) length (?:is|of) (\d+)")
_NAN = "Out of range float values"  # Python's JSON encoder has met NaN


class OpenAiVectors(VectorDialect):
    batch_size = 128
    shortens: ClassVar[bool] = True
    embed_path = "/v1/embeddings"
    rerank_path = "/v1/rerank"

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        return GENERATES | EMBEDS  # a call may cost money, so the server is left to refuse

    def encode(self, batch: Batch) -> tuple[str, Json]:
        body: Json = {"model": self.facts.model_id}
        if batch.query is not None:
            return self.rerank_path, body | {"query": batch.query, "documents": batch.inputs}
        if batch.dimensions:
            body["dimensions"] = batch.dimensions
        return self.embed_path, body | {"input": batch.inputs, "encoding_format": "base64"}

    def decode(self, batch: Batch, reply: Any, headers: Mapping[bytes, bytes]) -> Decoded:
        usage = reply.get("usage") or {}
        tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
        if batch.query is None:
            return Decoded(in_order(reply["data"], "embedding"), tokens)
        return Decoded(in_order(reply["results"], "relevance_score"), tokens)

    def error(self, status: int, message: str) -> GatewayError:
        if found := _TOO_LONG.search(message):
            return too_long(limit=found[1])
        return not_a_number() if message.startswith(_NAN) else status_error(status, message)
