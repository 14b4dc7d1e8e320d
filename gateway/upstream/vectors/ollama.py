"""Ollama, through /api/embed. It has no route that reranks, and none that takes token ids."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from gateway.core.errors import GatewayError, backend_error
from gateway.core.request import Json
from gateway.core.vectors import Batch, Task, not_a_number, too_long
from gateway.upstream.dialects.base import status_error
from gateway.upstream.vectors.base import EMBEDS, GENERATES, Decoded, Prober, VectorDialect

_TOO_LONG = re.compile(r"exceeds (the |maximum |the available )?context|too large to process")
_NAN = re.compile(r"\bNaN\b")


class OllamaVectors(VectorDialect):
    takes_ids: ClassVar[bool] = False
    advice: ClassVar[Mapping[Task, str]] = {"rerank": "Ollama cannot rerank with any model."}

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        capabilities = self.facts.extra.get("capabilities", ())
        if "embedding" not in capabilities:
            return GENERATES
        return EMBEDS | GENERATES if "completion" in capabilities else EMBEDS

    def encode(self, batch: Batch) -> tuple[str, Json]:
        context = self.facts.context
        return "/api/embed", {
            "model": self.facts.model_id,
            "input": batch.inputs,
            "truncate": False,  # else a long input loses its end in silence
            "options": {"num_ctx": context, "num_batch": context},  # an input must fit one batch
        }

    def decode(self, batch: Batch, reply: Any, headers: Mapping[bytes, bytes]) -> Decoded:
        return Decoded(reply["embeddings"], reply.get("prompt_eval_count"))

    def error(self, status: int, message: str) -> GatewayError:
        if _TOO_LONG.search(message):
            return too_long(limit=self.facts.context)
        if _NAN.search(message):
            return not_a_number()
        if status == 400:  # it gives this for any failure of its runner, even a crash
            return backend_error("failed while embedding", "HTTP 400")
        return status_error(429 if "server busy" in message else status, message)
