"""A simulated engine on a port. It is SGLang: /generate for the gateway, and chat for the others.

An answer comes in two pieces, its first token and the rest, so that streams cost little CPU.
"""

import asyncio
import socket
from functools import partial
from typing import Any

import orjson

from benchmarks import tgi
from benchmarks.lab import free_port
from benchmarks.routing.engine import CACHE_TOKENS, Call, Engine, blocks_of
from benchmarks.routing.workloads import answer, rendered, words
from gateway.core.request import Json

_CONTEXT = 2**16
_MODEL_INFO = {"model_path": tgi.MODEL, "served_model_name": tgi.MODEL, "is_generation": True}
_CARD = {"id": tgi.MODEL, "object": "model", "owned_by": "sglang", "max_model_len": _CONTEXT}
_PAGES = {
    b"/health": {},
    b"/model_info": _MODEL_INFO,
    b"/server_info": _MODEL_INFO | {"version": "1.0.1", "incremental_streaming_output": True},
    b"/v1/models": {"object": "list", "data": [_CARD]},
}


class Replica:
    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.calls: list[tuple[float, Call]] = []  # each with the time at which it came
        self.connections: set[_Connection] = set()

    async def start(self) -> None:
        """With an empty cache."""
        loop = asyncio.get_running_loop()
        self.engine = Engine(loop)
        listener = socket.create_server(("127.0.0.1", self.port))
        self._server = await loop.create_server(partial(_Connection, self), sock=listener)

    def kill(self) -> None:
        self._server.close()
        self.engine.stop()
        for connection in list(self.connections):
            connection.socket.abort()

    def loads(self) -> Json:
        """What SMG polls."""
        waiting, running = self.engine.waiting, [call for *_, call in self.engine.running]
        used = sum(call.prompt_tokens for call in running)
        load = {
            "dp_rank": 0,
            "num_running_reqs": len(running),
            "num_waiting_reqs": len(waiting),
            "num_total_reqs": len(running) + len(waiting),
            "num_waiting_uncached_tokens": sum(one.unread or one.prompt_tokens for one in waiting),
            "num_used_tokens": used,
            "max_total_num_tokens": CACHE_TOKENS,
            "token_usage": min(1, used / CACHE_TOKENS),
        }
        return {"dp_rank_count": 1, "loads": [load]}


class _Connection(tgi.Backend):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._replica.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._replica.connections.discard(self)

    def on_message_complete(self) -> None:
        path = self._path.partition(b"?")[0]
        if path in (b"/generate", b"/v1/chat/completions"):
            self.generate(path, orjson.loads(self._body))
        elif path == b"/v1/loads":
            self.reply(orjson.dumps(self._replica.loads()))
        else:
            self.reply(orjson.dumps(_PAGES.get(path, {})), 200 if path in _PAGES else 404)

    def generate(self, path: bytes, request: Any) -> None:
        if path == b"/generate":
            ids, record = request["input_ids"], _native_record
            tokens = request["sampling_params"]["max_new_tokens"]
        else:
            ids, record = tgi.vocabulary().encode(rendered(request["messages"])), _chat_record
            tokens = request.get("max_tokens") or request["max_completion_tokens"]
        # An answer that moved here from a replica that was killed has its first word already.
        written = int(ids[-1] == words()[answer(1)[0]])
        first, *rest = answer(written + tokens)[written:]

        def begin(call: Call) -> None:
            self._send(tgi.event(record(call, [first], False)))

        def end(call: Call) -> None:
            self._send(tgi.event(record(call, rest, True)), b"data: [DONE]\n\n", b"")

        self.socket.write(tgi.STREAM_HEAD)
        call = Call(len(ids), tokens, blocks_with_answer(ids, tokens), begin, end)
        self._replica.calls.append((asyncio.get_running_loop().time(), call))
        self._replica.engine.submit(call)

    def _send(self, *chunks: bytes) -> None:
        if not self.socket.is_closing():
            self.socket.write(b"".join(b"%x\r\n%s\r\n" % (len(one), one) for one in chunks))


def blocks_with_answer(ids: list[int], tokens: int) -> list[int]:
    return blocks_of(ids + [words()[word] for word in answer(tokens)])


def _native_record(call: Call, piece: list[str], last: bool) -> Json:
    ids = [words()[word] for word in piece]
    meta = {
        "finish_reason": {"type": "length"} if last else None,
        "prompt_tokens": call.prompt_tokens,
        "cached_tokens": call.cached_tokens,
        "completion_tokens": call.answer_tokens if last else 1,
        "output_token_logprobs": [(-0.1, id, word) for id, word in zip(ids, piece, strict=True)],
    }
    return {"text": "".join(piece), "output_ids": ids, "meta_info": meta}


def _chat_record(call: Call, piece: list[str], last: bool) -> Json:
    delta = {"content": "".join(piece)}
    choice = {"index": 0, "delta": delta, "finish_reason": "length" if last else None}
    envelope = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": tgi.MODEL}
    return envelope | {"choices": [choice]}
