"""SGLang, through /encode and /v1/rerank. Both give each input's length, which shows a cut."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.core.vectors import Batch, Task, not_a_number, too_long
from gateway.upstream.dialects.base import UNWRITABLE_NAN, status_error
from gateway.upstream.vectors.base import (
    EMBEDS,
    GENERATES,
    RERANKS,
    SAMPLE,
    SAMPLE_PAIR,
    Decoded,
    Prober,
    VectorDialect,
    in_order,
)

_TOO_LONG = re.compile(r"\((\d+) tokens\) (?:exceeds|is longer than) [^(]*length \((\d+)")


class SGLangVectors(VectorDialect):
    batch_size = 64
    checks_ids: ClassVar[bool] = False
    advice: ClassVar[Mapping[Task, str]] = {
        "embed": "For an embedding model, SGLang needs --is-embedding."
    }

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        """With the wrong model /v1/rerank still answers, as with a vector's first number."""
        if self.facts.extra.get("generates", True):
            # Qwen3's rerankers run as generators, and are asked for "yes" or "no".
            may_rerank = "rerank" in (self.facts.revision or "").lower()
            reranks = may_rerank and await prober.attempt(SAMPLE_PAIR)
            return GENERATES | RERANKS if reranks else GENERATES
        match await prober.attempt(SAMPLE):
            case [float() | [_]]:
                return RERANKS
            case _:
                return EMBEDS

    def encode(self, batch: Batch) -> tuple[str, Json]:
        if batch.query is not None:
            body = {"query": batch.query, "documents": batch.inputs, "return_documents": False}
            return "/v1/rerank", body
        return "/encode", {"input_ids" if batch.has_ids else "text": batch.inputs}

    def decode(self, batch: Batch, reply: Any, headers: Mapping[bytes, bytes]) -> Decoded:
        if batch.query is None:
            values = [item["embedding"] for item in reply]
        else:
            values, reply = in_order(reply, "score"), sorted(reply, key=lambda item: item["index"])
        lengths = [(item.get("meta_info") or {}).get("prompt_tokens", 0) for item in reply]
        # With --allow-auto-truncate it cuts an input to this length. Otherwise it refuses that.
        cut_to = min(filter(None, (self.facts.max_input, self.facts.context)), default=None)
        for index, length in enumerate(lengths[: len(batch.inputs)]):
            if cut_to and length >= cut_to:
                raise too_long(limit=cut_to - 1).at(index)
        return Decoded(values, sum(lengths))

    def error(self, status: int, message: str) -> GatewayError:
        if found := _TOO_LONG.search(message):
            return too_long(found[1], int(found[2]) - 1)
        if message.startswith(UNWRITABLE_NAN):
            return not_a_number()
        return status_error(status, message)
