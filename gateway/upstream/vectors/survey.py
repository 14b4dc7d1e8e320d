"""Finds out what a replica's model is good for."""

from contextlib import suppress
from time import monotonic
from typing import Any

import orjson

from gateway.core.errors import BackendFault, GatewayError
from gateway.core.request import Json
from gateway.core.vectors import BadInput, Batch
from gateway.upstream.dialects.base import Dialect, status_error
from gateway.upstream.reading import MALFORMED
from gateway.upstream.replica import Replica, Reply
from gateway.upstream.vectors.base import GENERATES, SAMPLE, Abilities, VectorDialect
from gateway.upstream.vectors.calling import decoded
from gateway.upstream.vectors.llamacpp import LlamaCppVectors
from gateway.upstream.vectors.ollama import OllamaVectors
from gateway.upstream.vectors.results import vector_of
from gateway.upstream.vectors.sglang import SGLangVectors
from gateway.upstream.vectors.tei import TeiVectors
from gateway.upstream.vectors.vllm import VllmVectors

_VECTOR_DIALECTS: dict[str, type[VectorDialect]] = {
    "llamacpp": LlamaCppVectors,
    "ollama": OllamaVectors,
    "sglang": SGLangVectors,
    "tei": TeiVectors,
    "vllm": VllmVectors,
}
_NOT_NOW = (429, 503, 504)
_REPLY_BYTES = 16 * 1024 * 1024


def vector_dialect(dialect: Dialect) -> VectorDialect | None:
    """None for an engine that only generates."""
    kind = _VECTOR_DIALECTS.get(dialect.name)
    return kind(dialect.facts) if kind else None


async def survey(replica: Replica, dialect: VectorDialect | None) -> Abilities:
    """Raises if the replica is away or busy, since that says nothing of its model."""
    if dialect is None:
        return Abilities(GENERATES)
    prober = _Prober(replica, dialect)
    tasks = await dialect.tasks(prober)
    if "embed" in tasks and (values := prober.sample or await prober.attempt(SAMPLE)):
        with suppress(BadInput, *MALFORMED):
            return Abilities(tasks, vector_of(values[0]))
    return Abilities(tasks)


class _Prober:
    def __init__(self, replica: Replica, dialect: VectorDialect) -> None:
        self._replica = replica
        self._dialect = dialect
        self.sample: list[Any] | None = None

    async def attempt(self, batch: Batch) -> list[Any] | None:
        reply = await self._post(*self._dialect.encode(batch))
        try:
            values = decoded(self._dialect, batch, reply).values
        except BadInput:
            values = [None]  # it is served, if badly
        except (GatewayError, *MALFORMED):
            return None
        if batch is SAMPLE:
            self.sample = values
        return values

    async def accepts(self, path: str, body: Json) -> bool:
        return (await self._post(path, body)).status == 200

    async def _post(self, path: str, body: Json) -> Reply:
        # An engine may have to load the model first.
        deadline = monotonic() + self._replica.options.first_token_timeout
        reply = await self._replica.call(path, orjson.dumps(body), b"", deadline, _REPLY_BYTES)
        if reply.status in _NOT_NOW:
            fault = status_error(reply.status, "")
            raise BackendFault(fault.code, fault.message)
        return reply
