"""An embedding model and reranker that costs next to nothing: vLLM, or TEI if its argument says so.

vLLM sends vectors as base64, and TEI as numbers. A vector's first number, and a document's score,
is the input's `tag`, so a result in the wrong place is caught.
"""

import base64
import random
import struct
import sys
from typing import Any
from zlib import crc32

import orjson

from benchmarks import tgi
from gateway.core.request import Json

MODEL = "embedder"
WIDTH = 1024
CONTEXT = 8192  # tokens, of four characters each

_random = random.Random(0)
# The first three numbers are 16 characters of base64, so all that follows is encoded once.
_REST = [_random.gauss(0, WIDTH**-0.5) for _ in range(WIDTH - 3)]
_REST_BASE64 = base64.b64encode(struct.pack(f"<{len(_REST)}f", *_REST))
_REST_NUMBERS = ",".join(f"{number:.8g}" for number in _REST).encode()
_VLLM_CARD = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": CONTEXT}
_TEI_INFO = {
    "model_id": MODEL,
    "model_type": {"embedding": {"pooling": "mean"}},
    "version": "1.9.3",
    "max_input_length": CONTEXT,
    "max_client_batch_size": 32,
    "max_concurrent_requests": 512,
}


def tag(one: str | list[int]) -> int:
    """Small enough for a float32 to hold."""
    return 1 + crc32(str(one).encode()) % 2**23


def _tokens(one: str | list[int]) -> int:
    return len(one) // 4 + 1 if isinstance(one, str) else len(one)


def _as_numbers(one: str | list[int]) -> bytes:
    return b"[%d.0,0.5,0.5,%s]" % (tag(one), _REST_NUMBERS)


def _as_base64(one: str | list[int]) -> bytes:
    return b'"%s%s"' % (base64.b64encode(struct.pack("<3f", tag(one), 0.5, 0.5)), _REST_BASE64)


class VectorBackend(tgi.Backend):
    is_tei = sys.argv[2:] == ["tei"]

    def on_message_complete(self) -> None:
        if self._path == b"/info":
            return self.reply(orjson.dumps(_TEI_INFO), 200 if self.is_tei else 404)
        if self._path == b"/v1/models" and not self.is_tei:
            return self.reply(orjson.dumps({"object": "list", "data": [_VLLM_CARD]}))
        return super().on_message_complete()

    def generate(self, path: bytes, request: Any) -> None:
        given = request.get("input") or request.get("inputs") or request.get("documents") or []
        inputs = [given] if isinstance(given, str) else given
        counts = [_tokens(one) + _tokens(request.get("query", [])) for one in inputs]
        usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
        if max(counts, default=0) > CONTEXT:
            return self._refuse_as_too_long(max(counts))
        if path == b"/embed":
            return self.reply(b"[%s]" % b",".join(map(_as_numbers, inputs)))
        if path == b"/v1/embeddings":
            return self._embed(inputs, request.get("encoding_format"), usage)
        if path == b"/v1/rerank":
            results = [{"index": at, "relevance_score": tag(one)} for at, one in enumerate(inputs)]
            return self.reply(orjson.dumps({"results": results, "usage": usage}))
        return self.reply(b"{}", 404)

    def _embed(self, inputs: list[Any], form: str | None, usage: Json) -> None:
        encode = _as_base64 if form == "base64" else _as_numbers
        item = b'{"object":"embedding","index":%d,"embedding":%s}'
        data = b",".join(item % (at, encode(one)) for at, one in enumerate(inputs))
        rest = orjson.dumps({"object": "list", "model": MODEL, "usage": usage})
        self.reply(b'{"data":[%s],%s' % (data, rest[1:]))

    def _refuse_as_too_long(self, count: int) -> None:
        if self.is_tei:
            message = f"`inputs` must have less than {CONTEXT} tokens. Given: {count}"
            return self.reply(orjson.dumps({"error": message}), 422)
        message = f"This model's maximum context length is {CONTEXT} tokens."
        return self.reply(orjson.dumps({"error": {"message": message}}), 400)


if __name__ == "__main__":
    VectorBackend.main()
