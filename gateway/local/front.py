"""Serves a converted embedding model or reranker with TEI's API, in the engine's own process.

llama.cpp's own routes would give other numbers than sentence-transformers does. Its tokenizer
differs on some scripts, and its rerank route has no token types. So the model's own tokenizer runs
here, and llama.cpp is only given ids.
"""

import math
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from tokenizers import Tokenizer

from gateway.local.encoder import HEAD_FILE, Encoder

Json = dict[str, Any]

_BATCH_SIZE, _BATCHES_AT_ONCE = 32, 2
_MOST_CHARACTERS_PER_TOKEN = 250  # a longer text is refused without being tokenized
_AS_IT_IS, _UNIT_LENGTH = -1, 2  # llama.cpp's names for norms
_IDLE_SECONDS = 3600


class _Refusal(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        self.status, self.body = status, {"error": message, "error_type": kind}


class Front:
    def __init__(self, server: Any, encoder: Encoder, gguf: Path, folder: Path, name: str) -> None:
        self._server, self._encoder, self._name = server, encoder, name
        self._revision = gguf.parent.name
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.truncation = tokenizer.padding = None
        self._tokenizer = tokenizer.compile()
        self._head = dict(np.load(gguf.with_name(HEAD_FILE))) if encoder.reranks else {}

    def info(self, body: Json) -> tuple[Json, int]:
        encoder = self._encoder
        kind = {"reranker": {}} if encoder.reranks else {"embedding": {"pooling": encoder.pooling}}
        return {
            "model_id": self._name,
            "model_sha": self._revision,
            "model_dtype": "float16",
            "model_type": kind,
            "version": "local",
            "max_input_length": encoder.length,
            "max_client_batch_size": _BATCH_SIZE,
            "max_concurrent_requests": _BATCH_SIZE * _BATCHES_AT_ONCE,
        }, 0

    def embed(self, body: Json) -> tuple[list[Any], int]:
        inputs = [body["inputs"]] if isinstance(body["inputs"], str) else body["inputs"]
        rows = [self._of_text(one) if isinstance(one, str) else self._of_ids(one) for one in inputs]
        vectors = self._pooled(rows, _UNIT_LENGTH if self._encoder.normalises else _AS_IT_IS)
        return vectors, sum(map(len, rows))

    def rerank(self, body: Json) -> tuple[list[Json], int]:
        rows = [self._of_pair(body["query"], text) for text in body["texts"]]
        head, firsts = self._head, np.array(self._pooled(rows, _AS_IT_IS), np.float32)
        pooled = np.tanh(firsts @ head["cls.weight"].T + head["cls.bias"])
        scores = (pooled @ head["cls.output.weight"][0] + head["cls.output.bias"]).tolist()
        if self._encoder.sigmoid:
            scores = [(1 + math.tanh(score / 2)) / 2 for score in scores]
        ranks = [{"index": index, "score": score} for index, score in enumerate(scores)]
        return sorted(ranks, key=lambda rank: -rank["score"]), sum(map(len, rows))

    def _of_text(self, text: str) -> list[int]:
        self._refuse_if_huge(text)
        text = (self._encoder.prompt + text).strip()
        return self._tokenizer.encode(text.lower() if self._encoder.lowercases else text).ids

    def _of_pair(self, query: str, text: str) -> list[int]:
        self._refuse_if_huge(query + text)
        pair, shift = self._tokenizer.encode((query, text)), self._encoder.second_type
        return [id + shift * kind for id, kind in zip(pair.ids, pair.type_ids, strict=True)]

    def _of_ids(self, ids: list[int]) -> list[int]:
        """The tokens that open and close a text are added, unless they are there."""
        if max(ids, default=0) >= (size := self._tokenizer.get_vocab_size()):
            message = f"Token id {max(ids)} is outside the vocabulary of {size} tokens."
            raise _Refusal(422, "Validation", message)
        around = self._tokenizer.encode("").ids
        opening, closing = around[:1], around[1:]
        return opening * (ids[:1] != opening) + ids + closing * (ids[-1:] != closing)

    def _refuse_if_huge(self, text: str) -> None:
        if len(text) > (most := self._encoder.length * _MOST_CHARACTERS_PER_TOKEN):
            message = f"`inputs` must have less than {most} characters. Given: {len(text)}"
            raise _Refusal(422, "Validation", message)

    def _pooled(self, rows: list[list[int]], norm: int) -> list[Any]:
        if (longest := max(map(len, rows))) > (most := self._encoder.length):
            message = f"`inputs` must have less than {most} tokens. Given: {longest}"
            raise _Refusal(422, "Validation", message)
        request = orjson.dumps({"input": rows, "embd_normalize": norm})
        reply = orjson.loads(self._server.handle_embeddings(request))
        if "data" not in reply:
            raise _Refusal(424, "Backend", "llama.cpp failed")
        return [item["embedding"] for item in sorted(reply["data"], key=lambda item: item["index"])]


def serve(front: Front, listener: socket.socket, token: str, reranks: bool) -> None:
    work = ("/rerank", front.rerank) if reranks else ("/embed", front.embed)
    routes = [
        Route(path, _endpoint(answer, token), methods=["GET", "POST"])
        for path, answer in (work, ("/info", front.info), ("/health", front.info))
    ]
    config = uvicorn.Config(
        Starlette(routes=routes), log_level="error", timeout_keep_alive=_IDLE_SECONDS
    )
    uvicorn.Server(config).run([listener])


def _endpoint(answer: Callable[[Json], tuple[Any, int]], token: str) -> Callable[..., Any]:
    """`answer` gives the reply, and the number of tokens that it read."""
    key = f"Bearer {token}".encode()

    async def endpoint(request: Request) -> Response:
        if not secrets.compare_digest(request.headers.get("authorization", "").encode(), key):
            return Response(status_code=401)
        body = orjson.loads(await request.body() or b"{}")
        try:
            status, (reply, tokens) = 200, await run_in_threadpool(answer, body)
        except _Refusal as refusal:
            status, reply, tokens = refusal.status, refusal.body, 0
        headers = {"x-compute-tokens": str(tokens)}
        return Response(orjson.dumps(reply), status, headers, "application/json")

    return endpoint
