"""The fast backend, with 128 places. A prompt can also make it fail, flood or write at length."""

import asyncio
import re
from collections.abc import Iterator
from functools import cache
from itertools import repeat
from typing import Any, ClassVar

import orjson

from benchmarks import tgi
from benchmarks.fast_backend import FastBackend
from benchmarks.fleet.script import END_OF_TURN
from gateway.core.request import Json

_TRICK = re.compile(r"\[trick (\w+)\]")
_DEAD_SECONDS = 3
_BATCH, _BATCH_SECONDS = 10, 0.05  # so each answer gets 200 tokens a second
_CALL = ['<tool_call>\n{"name": "write", "arguments": {"text": "', '"}}\n</tool_call>']


def _word() -> Json:
    return tgi.token(tgi.vocabulary().encode(" river")[0], " river")


@cache
def _tokens(trick: str, count: int) -> list[Json]:
    if trick == "call":
        opening, closing = (tgi.token(100, text) for text in _CALL)
        return [opening, *[_word()] * (count - 2), closing]
    if trick == "empty":
        return [*[tgi.token(100, "")] * (count - 1), _word()]
    if trick == "brief":
        return [_word(), tgi.token(tgi.vocabulary().encode(END_OF_TURN)[0], END_OF_TURN, True)]
    if trick == "letters":
        return [tgi.token(100, "aaaa")] * count
    return [tgi.token(100, " river" * 60) if trick == "bulk" else _word()] * count


def _reason(trick: str) -> str:
    return "eos_token" if trick == "brief" else "length"


@cache
def _whole(trick: str, count: int) -> bytes:
    return tgi.whole_reply(_tokens(trick, count), _reason(trick))


@cache
def _pieces(trick: str, count: int, alternatives: int) -> list[bytes]:
    top = b',"top_tokens":%s}\n\n' % orjson.dumps([_word()] * alternatives)
    written = tgi.stream_events(_tokens(trick, count), _reason(trick), 9)
    events = [one[:-3] + top for one in written]
    size = _BATCH if trick == "steady" else 100 * _BATCH
    return [b"".join(events[start : start + size]) for start in range(0, len(events), size)]


@cache
def _scored(prompt: str) -> bytes:
    reply = orjson.loads(_whole("steady", 1))
    reply["details"]["prefill"] = [
        {"id": id, "text": "", "logprob": -1.5} for id in tgi.vocabulary().encode(prompt)
    ]
    return orjson.dumps(reply)


class Abused(FastBackend):
    # This version takes a long answer in one call.
    info: ClassVar[Json] = FastBackend.info | {"max_concurrent_requests": 128, "version": "2.4.1"}
    _connections: ClassVar[set["Abused"]] = set()
    _restart: ClassVar[asyncio.Task[None]]

    def generate(self, path: bytes, request: Any) -> None:
        found, parameters = _TRICK.search(request.get("inputs", "")), request.get("parameters")
        if found is None:
            return super().generate(path, request)
        trick, count = found[1], parameters["max_new_tokens"]
        if trick == "crash":
            return self._die()
        if trick == "error":
            return self.reply(b'{"error": "CUDA error", "error_type": "generation"}', 500)
        if trick == "comments":
            return self._flood(repeat(b": ping\n\n" * 8000))
        if trick == "scores":
            return self.reply(_scored(request["inputs"]))
        if path == b"/generate_stream":
            pieces = _pieces(trick, count, parameters.get("top_n_tokens") or 0)
            return self.stream(pieces, _BATCH_SECONDS)
        seconds = count / _BATCH * _BATCH_SECONDS if trick == "steady" else 0
        asyncio.get_running_loop().call_later(seconds, self.reply, _whole(trick, count))
        return None

    def _die(self) -> None:
        """To the gateway this is a crash and a restart, without their cost in CPU."""

        async def restart() -> None:
            await asyncio.sleep(_DEAD_SECONDS)
            await self.listen()

        self.server.close()
        Abused._restart = asyncio.create_task(restart())
        for connection in list(self._connections):
            connection.socket.abort()

    def _flood(self, pieces: Iterator[bytes], head: bytes = b"HTTP/1.1 200 OK\r\n\r\n") -> None:
        if not self.socket.is_closing():
            if not self.socket.get_write_buffer_size():
                self.socket.write(head + next(pieces))
            asyncio.get_running_loop().call_later(0.002, self._flood, pieces, b"")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connections.discard(self)


if __name__ == "__main__":
    Abused.main()
