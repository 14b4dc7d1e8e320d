"""What both scripted backends share: a small HTTP server, and TGI 3.3's routes and shapes."""

import asyncio
import socket
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, cast

import httptools
import orjson
import uvloop

from gateway.core.errors import SetupError
from gateway.core.request import Json
from gateway.raw.model.files import load_files
from gateway.raw.model.vocabulary import Vocabulary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2**23  # far beyond the real model's, so that a 10 MB prompt fits

_INFO = {
    "model_id": MODEL,
    "model_sha": None,
    "model_pipeline_tag": "text-generation",
    "max_concurrent_requests": 4096,
    "max_stop_sequences": 4,
    "max_input_tokens": CONTEXT - 1,
    "max_total_tokens": CONTEXT,
    "router": "text-generation-router",
    "version": "3.3.6",
}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


@cache
def vocabulary() -> Vocabulary:
    """The first call on a machine downloads the tokenizer, for the gateway too."""
    if loaded := load_files(MODEL).vocabulary:
        return loaded
    raise SetupError(f"{MODEL} came without its tokenizer")


def token(id: int, text: str, special: bool = False) -> Json:
    return {"id": id, "text": text, "logprob": -0.0123456 * (1 + id % 97), "special": special}


def event(record: Json) -> bytes:
    return b"data: %s\n\n" % orjson.dumps(record)


def whole_reply(tokens: Sequence[Json], reason: str) -> bytes:
    details = _details(tokens, reason) | {"prefill": [], "tokens": tokens}
    return orjson.dumps({"generated_text": _text(tokens), "details": details})


def stream_events(tokens: Sequence[Json], reason: str, prompt_tokens: int) -> list[bytes]:
    records: list[Json] = [
        {"index": index, "token": one, "generated_text": None, "details": None}
        for index, one in enumerate(tokens, 1)
    ]
    details = _details(tokens, reason) | {"input_length": prompt_tokens}
    records[-1] |= {"generated_text": _text(tokens), "details": details}
    return [event(record) for record in records]


def _text(tokens: Sequence[Json]) -> str:
    return "".join(one["text"] for one in tokens if not one["special"])


def _details(tokens: Sequence[Json], reason: str) -> Json:
    return {"finish_reason": reason, "generated_tokens": len(tokens), "seed": None}


class Backend(asyncio.Protocol, ABC):
    """One connection. GET /held counts the streams that wait for GET /release."""

    info: ClassVar[Json] = _INFO
    _held: ClassVar[dict["Backend", bytes]] = {}
    server: ClassVar[asyncio.Server]

    @classmethod
    def main(cls) -> None:
        async def serve() -> None:
            await cls.listen()
            await asyncio.Future()

        vocabulary()
        uvloop.run(serve())

    @classmethod
    async def listen(cls) -> None:
        listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
        loop = asyncio.get_running_loop()
        cls.server = await loop.create_server(cls, sock=listener, backlog=4096)

    @abstractmethod
    def generate(self, path: bytes, request: Any) -> None: ...

    def reply(self, body: bytes, status: int = 200, prompt_tokens: int = 0) -> None:
        if not self.socket.is_closing():
            self.socket.write(
                b"HTTP/1.1 %d \r\ncontent-type: application/json\r\nx-prompt-tokens: %d\r\n"
                b"content-length: %d\r\n\r\n%s" % (status, prompt_tokens, len(body), body)
            )

    def stream(self, events: Sequence[bytes], gap: float, hold: bool = False) -> None:
        """The first event goes at once. With `hold`, the last waits for /release."""
        loop = asyncio.get_running_loop()
        started = loop.time()

        def send(index: int, head: bytes = b"") -> None:
            if self.socket.is_closing():
                return
            data = b"%s%x\r\n%s\r\n" % (head, len(events[index]), events[index])
            if index + 1 < len(events):
                self.socket.write(data)
                loop.call_at(started + (index + 1) * gap, send, index + 1)
            elif hold:
                self._held[self] = data + b"0\r\n\r\n"
            else:
                self.socket.write(data + b"0\r\n\r\n")

        send(0, STREAM_HEAD)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpRequestParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._held.pop(self, None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._path, self._body = b"", bytearray()

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._path == b"/tokenize":
            ids = vocabulary().encode(orjson.loads(self._body)["inputs"], add_special_tokens=True)
            self.reply(orjson.dumps([{"id": id, "text": vocabulary().decode([id])} for id in ids]))
        elif self._body:
            self.generate(self._path, orjson.loads(self._body))
        elif self._path in (b"/info", b"/health"):
            self.reply(orjson.dumps(self.info))
        elif self._path == b"/v1/models":
            self.reply(orjson.dumps({"object": "list", "data": [{"id": MODEL, "object": "model"}]}))
        elif self._path == b"/held":
            self.reply(b"%d" % len(self._held))
        elif self._path == b"/release":
            while self._held:
                connection, data = self._held.popitem()
                connection.socket.write(data)
            self.reply(b"{}")
        else:
            self.other_route(self._path)

    def other_route(self, path: bytes) -> None:
        self.reply(b"{}", 404)
