"""Embedding requests, and the proxies that serve them. Every vector's place is checked."""

import base64
import itertools
import struct
from dataclasses import dataclass
from time import perf_counter

import orjson

from benchmarks import vector_backend
from benchmarks.client import Client, Failure, Reply
from benchmarks.lab import Process
from benchmarks.load import prose, settled_cpu

_numbers = itertools.count()


@dataclass(frozen=True)
class Load:
    inputs: int
    form: str = "base64"  # which OpenAI's SDKs ask for

    def texts(self) -> list[str]:
        return [f"{next(_numbers)} {prose(300)}" for _ in range(self.inputs)]

    def body(self, texts: list[str]) -> bytes:
        fields = {"model": vector_backend.MODEL, "input": texts, "encoding_format": self.form}
        return orjson.dumps(fields)


async def cpu_ms(server: Process, load: Load, seconds: float) -> float:
    """For each request, one at a time."""
    exchanges: list[tuple[list[str], Reply]] = []
    with Client(server.port) as client:
        before, end = server.cpu(), perf_counter() + seconds
        while not exchanges or perf_counter() < end:
            texts = load.texts()
            exchanges.append((texts, await client.send("/v1/embeddings", load.body(texts))))
        cpu = await settled_cpu(server) - before
    for texts, reply in exchanges:
        _check(texts, reply)
    return 1000 * cpu / len(exchanges)


def _check(texts: list[str], reply: Reply) -> None:
    if reply.status != 200:
        raise Failure(f"embeddings gave HTTP {reply.status}: {bytes(reply.body[:300])!r}")
    firsts = [_first_number(item["embedding"]) for item in orjson.loads(reply.body)["data"]]
    if firsts != [*map(vector_backend.tag, texts)]:
        raise Failure("a vector is not that of its input")


def _first_number(vector: str | list[float]) -> float:
    if isinstance(vector, str):
        return float(struct.unpack_from("<f", base64.b64decode(vector[:8]))[0])
    return vector[0]
