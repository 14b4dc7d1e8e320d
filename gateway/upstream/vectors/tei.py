"""Text Embeddings Inference, through /embed and /rerank. Its /v1/embeddings may cut an input."""

import re
from collections.abc import Mapping
from typing import Any

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.core.vectors import BadInput, Batch, Task, not_a_number, too_long
from gateway.upstream.dialects.base import Facts, status_error
from gateway.upstream.vectors.base import EMBEDS, RERANKS, Decoded, Prober, VectorDialect, in_order

_TASKS = {"embedding": EMBEDS, "reranker": RERANKS}  # a classifier does neither
_TOO_LONG = re.compile(r"must have less than (\d+) (tokens|characters)\. Given: (\d+)")


class TeiVectors(VectorDialect):
    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.batch_size = facts.extra["batch_size"]

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        return _TASKS.get(self.facts.extra["kind"], frozenset())

    def encode(self, batch: Batch) -> tuple[str, Json]:
        if batch.query is not None:
            return "/rerank", {"query": batch.query, "texts": batch.inputs, "truncate": False}
        normalize = self.facts.extra["pooling"] != "splade"  # for which it refuses to
        return "/embed", {"inputs": batch.inputs, "truncate": False, "normalize": normalize}

    def decode(self, batch: Batch, reply: Any, headers: Mapping[bytes, bytes]) -> Decoded:
        tokens = int(headers.get(b"x-compute-tokens", 0))
        # It turns ids into text and back, and leaves out those that it does not know.
        if batch.has_ids and 0 < tokens < sum(map(len, batch.inputs)):
            raise BadInput("invalid_request", "has token ids that are not this model's. Send text.")
        return Decoded(reply if batch.query is None else in_order(reply, "score"), tokens)

    def error(self, status: int, message: str) -> GatewayError:
        if found := _TOO_LONG.search(message):
            return too_long(found[3] if found[2] == "tokens" else None, self.facts.context)
        return not_a_number() if "score is NaN" in message else status_error(status, message)
