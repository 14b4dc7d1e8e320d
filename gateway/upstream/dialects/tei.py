"""Text Embeddings Inference. It generates nothing, so only its detection is here."""

from typing import Any, NoReturn, Self

from gateway.core.errors import GatewayError
from gateway.core.request import BackendCall, Format
from gateway.core.vectors import not_served
from gateway.upstream.dialects.base import (
    Capabilities,
    Dialect,
    Facts,
    Fetch,
    Wanted,
    last_part,
    positive,
    status_error,
)

_DEFAULT_BATCH_SIZE = 32


class Tei(Dialect):
    name = "tei"

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        return Capabilities(hints=frozenset())

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        info = await fetch("/info", None)
        if not (isinstance(info, dict) and "model_id" in info and "model_type" in info):
            return None
        await fetch("/health", None)  # /info is still served when the model has failed
        ((kind, about),) = info["model_type"].items()
        batch_size = positive(info.get("max_client_batch_size")) or _DEFAULT_BATCH_SIZE
        # Its limit on requests counts each input, and it refuses a call that would pass it.
        inputs_at_once = positive(info.get("max_concurrent_requests"))
        batch_size = min(batch_size, inputs_at_once or batch_size)
        pooling = about.get("pooling")
        weights = info.get("model_sha") or last_part(info["model_id"])
        facts = Facts(
            model_id=info.get("served_model_name") or info["model_id"],
            version=str(info.get("version", "unknown")),
            revision=f"{weights}+{pooling or kind}",  # a flag can change the pooling
            dtype=info.get("model_dtype"),
            context=positive(info.get("max_input_length")),
            places=inputs_at_once and inputs_at_once // batch_size,
            extra={"kind": kind, "pooling": pooling, "batch_size": batch_size},
        )
        return cls(facts)

    def encode(self, call: BackendCall) -> NoReturn:
        raise not_served("generate", frozenset())

    def constraint(self, format: Format) -> NoReturn:
        raise not_served("generate", frozenset())

    def decoder(self, call: BackendCall) -> NoReturn:
        raise not_served("generate", frozenset())

    def error(self, status: int, reply: Any) -> GatewayError:
        return status_error(status, str(reply))
