"""Scripted engines that embed or rerank. An input's vector shows which input it was made for."""

import base64
import json
import struct
from zlib import crc32

from tests.support.backends.base import Refusal
from tests.support.backends.server import Server
from tests.support.backends.sglang import SGLang
from tests.support.backends.vllm import Vllm

CONTEXT = 64  # tokens, which here are words
BATCH = 8  # TEI's
POISONS = {"nan": [None] * 4, "one nan": [1.0, None, 0.0, 0.0], "zero": [0.0] * 4, "null": None}


def vector_for(one):
    tag = float(crc32(json.dumps(one).encode()) % 2**20)
    return POISONS.get(str(one), [3.0, 4.0, tag, 1.0])


def score_for(document):
    return None if document == "nan" else float(len(document))


def _count(one):
    return len(one.split() if isinstance(one, str) else one)


def _listed(given):
    return [given] if isinstance(given, str) else given


class _Recording:
    def reset(self):
        super().reset()
        self.batches = []

    def _take(self, inputs, refuse):
        self.batches.append(inputs)
        if (longest := max(map(_count, inputs))) > CONTEXT:
            raise refuse(longest)
        return sum(map(_count, inputs))


class _Plain(Server):
    def reset(self):
        pass


class Tei(_Recording, _Plain):
    def __init__(self, kind="embedding"):
        super().__init__()
        self.kind, self.model_id = kind, "acme/encoder"
        self.reset()

    async def handle(self, exchange):
        if exchange.path in ("/info", "/health"):
            info = {"model_id": self.model_id, "model_type": {self.kind: {"pooling": "mean"}}}
            limits = {"max_input_length": CONTEXT, "max_client_batch_size": BATCH}
            return await exchange.send_json(200, info | limits | {"version": "1.9.3"})
        if exchange.path != {"embedding": "/embed", "reranker": "/rerank"}[self.kind]:
            return await exchange.send(404)
        body = json.loads(exchange.body)
        inputs = body.get("inputs") or body["texts"]
        assert len(inputs) <= BATCH and body["truncate"] is False
        try:
            tokens = self._take(inputs, self._too_long)
            reply = self._ranked(inputs) if "texts" in body else [*map(vector_for, inputs)]
        except Refusal as refusal:
            return await exchange.send_json(refusal.status, refusal.body)
        return await exchange.send_json(200, reply, {"x-compute-tokens": tokens})

    def _ranked(self, texts):
        if None in map(score_for, texts):
            raise Refusal(424, {"error": "score is NaN", "error_type": "Backend"})
        items = [{"index": at, "score": score_for(one)} for at, one in enumerate(texts)]
        return sorted(items, key=lambda item: -item["score"])

    def _too_long(self, count):
        message = f"`inputs` must have less than {CONTEXT} tokens. Given: {count}"
        return Refusal(413, {"error": f"Input validation error: {message}"})


class PoolingVllm(_Recording, Vllm):
    def routes(self):
        return super().routes() | {
            "POST /v1/embeddings": self._embed,
            "POST /v1/rerank": self._rank,
        }

    def _embed(self, body):
        inputs = _listed(body["input"])
        usage = {"prompt_tokens": self._take(inputs, self._too_long)}
        data = [{"index": at, "embedding": _base64(vector_for(x))} for at, x in enumerate(inputs)]
        return {"data": data[::-1], "usage": usage}

    def _rank(self, body):
        usage = {"total_tokens": self._take(body["documents"], self._too_long)}
        scores = [*map(score_for, body["documents"])]
        if None in scores:
            message = "Out of range float values are not JSON compliant: nan"
            raise Refusal(400, {"error": {"message": message}})
        results = [{"index": at, "relevance_score": one} for at, one in enumerate(scores)]
        return {"results": results[::-1], "usage": usage}

    def _too_long(self, count):
        message = (
            f"This model's maximum context length is {CONTEXT} tokens. However, you have more."
        )
        return Refusal(400, {"error": {"message": message}})


class WideVllm(PoolingVllm):
    """Its vectors are as long as a real model's, and begin with the usual four numbers."""

    REST = [0.5] * 1020

    def _embed(self, body):
        reply = super()._embed(body)
        rest = struct.pack(f"<{len(self.REST)}f", *self.REST)
        for item in reply["data"]:
            whole = base64.b64decode(item["embedding"]) + rest
            item["embedding"] = base64.b64encode(whole).decode()
        return reply


class EmbeddingSGLang(_Recording, SGLang):
    def routes(self):
        return super().routes() | {"POST /encode": self._encode_all}

    def _model_info(self, body):
        return super()._model_info(body) | {"is_generation": False}

    def _encode_all(self, body):
        inputs = body.get("text") or body["input_ids"]
        self._take(inputs, self._too_long)
        return [
            {"embedding": vector_for(one), "meta_info": {"prompt_tokens": _count(one)}}
            for one in inputs
        ]

    def _too_long(self, count):
        message = f"The input ({count} tokens) is longer than the model's context length ({CONTEXT}"
        return Refusal(400, {"error": {"message": f"{message} tokens)."}})


def _base64(vector):
    numbers = [float("nan") if one is None else one for one in vector or [None] * 4]
    return base64.b64encode(struct.pack("<4f", *numbers)).decode()
