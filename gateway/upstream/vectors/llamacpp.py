"""llama.cpp's server. No route shows its flags, and it ignores `dimensions`."""

import re
from collections.abc import Mapping
from typing import ClassVar

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.core.vectors import BadInput, Batch, Task, too_long
from gateway.upstream.dialects.base import status_error
from gateway.upstream.vectors.base import EMBEDS, GENERATES, RERANKS, SAMPLE, SAMPLE_PAIR, Prober
from gateway.upstream.vectors.openai import OpenAiVectors

_OVER_BATCH = re.compile(r"input (?:\((\d+) tokens\) )?is too large to process(?:.*size: (\d+))?")
_OVER_CONTEXT = re.compile(
    r"(?:\((\d+) tokens\) )?(?:is larger than the max|exceeds the available) context size"
    r"(?: \((\d+))?"
)


class LlamaCppVectors(OpenAiVectors):
    batch_size = 32
    spreads_nan: ClassVar[bool] = True  # it masks other inputs by adding, and NaN survives that
    advice: ClassVar[Mapping[Task, str]] = {
        "embed": "For an embedding model, llama-server needs --embeddings and a pooling type.",
        "rerank": "For a reranker, llama-server needs --reranking.",
    }

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        # A reranker answers /v1/embeddings too, with its score and whatever lies beyond it.
        if await prober.attempt(SAMPLE_PAIR):
            return RERANKS
        if not await prober.attempt(SAMPLE):
            return GENERATES
        one_token = self._addressed({"prompt": "A", "n_predict": 1, "temperature": 0})
        return EMBEDS | GENERATES if await prober.accepts("/completion", one_token) else EMBEDS

    def encode(self, batch: Batch) -> tuple[str, Json]:
        path, body = super().encode(batch)
        return path, self._addressed(body)

    def _addressed(self, body: Json) -> Json:
        return body | {"model": self.facts.extra.get("routed") or self.facts.model_id}

    def error(self, status: int, message: str) -> GatewayError:
        return overflow(message, self.facts.context) or status_error(status, message)


def overflow(message: str, context: int | None) -> BadInput | None:
    """An encoder's input must fit --ubatch-size. One that does not is a 500."""
    found = _OVER_BATCH.search(message) or _OVER_CONTEXT.search(message)
    if found is None:
        return None
    limits = (found[2] and int(found[2]), context)
    return too_long(found[1], min(filter(None, limits), default=None))
