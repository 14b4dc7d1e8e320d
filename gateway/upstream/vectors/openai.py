"""OpenAI's /v1/embeddings and Cohere's /v1/rerank, which several engines copy."""

import re
from collections.abc import Mapping
from typing import Any

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.core.vectors import Batch, not_a_number, too_long
from gateway.upstream.dialects.base import UNWRITABLE_NAN, status_error
from gateway.upstream.dialects.framing import parse_json
from gateway.upstream.vectors.base import (
    Decoded,
    VectorDialect,
    in_order,
)

_BASE64 = b'"embedding":"'
_BASE64_SPEED = 12  # times that of numbers, byte for byte
_BETWEEN_VECTORS = 4096  # bytes, at most; so a reply with lists of numbers is not searched
_TOO_LONG = re.compile(r"maximum (?:context|model|input) length (?:is|of) (\d+)")


class OpenAiVectors(VectorDialect):
    def encode(self, batch: Batch) -> tuple[str, Json]:
        body: Json = {"model": self.facts.model_id}
        prefix = self.facts.extra.get("prefix", "/v1")
        if batch.query is not None:
            return f"{prefix}/rerank", body | {"query": batch.query, "documents": batch.inputs}
        if batch.dimensions:
            body["dimensions"] = batch.dimensions
        return f"{prefix}/embeddings", body | {"input": batch.inputs, "encoding_format": "base64"}

    def weight(self, body: bytes) -> int:
        return len(body) // _BASE64_SPEED if _BASE64 in body[:_BETWEEN_VECTORS] else len(body)

    def parse(self, body: bytes) -> Any:
        """Nearly all of a reply is base64, which a JSON parser would read a byte at a time."""
        skeleton, vectors = _without_base64(body)
        if not vectors or b"\\" in body:  # some encoders escape slashes
            return parse_json(body)
        reply = parse_json(skeleton)
        for item, vector in zip(reply["data"], vectors, strict=True):
            item["embedding"] = vector
        return reply

    def decode(self, batch: Batch, reply: Any, headers: Mapping[bytes, bytes]) -> Decoded:
        usage = reply.get("usage") or {}
        tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
        if batch.query is None:
            return Decoded(in_order(reply["data"], "embedding"), tokens)
        return Decoded(in_order(reply["results"], "relevance_score"), tokens)

    def error(self, status: int, message: str) -> GatewayError:
        if found := _TOO_LONG.search(message):
            return too_long(limit=found[1])
        return (
            not_a_number() if message.startswith(UNWRITABLE_NAN) else status_error(status, message)
        )


def _without_base64(body: bytes) -> tuple[bytes, list[memoryview]]:
    pieces, vectors, view, end = [], [], memoryview(body), 0
    while (start := body.find(_BASE64, end, end + _BETWEEN_VECTORS)) >= 0:
        start += len(_BASE64)
        pieces.append(body[end:start])
        end = body.index(b'"', start)
        vectors.append(view[start:end])
    return b"".join([*pieces, body[end:]]), vectors
