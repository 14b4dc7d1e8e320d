"""An HTTP server that is raw enough to misbehave, on a thread of its own."""

import asyncio
import json
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager
from http import HTTPStatus

import httptools

from tests.support.backends.script import Framing
from tests.support.waiting import DEADLINE


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, transport):
        self.method = self.path = ""
        self.headers = {}
        self.body = bytearray()
        self.framing = Framing()
        self.streaming = False
        self.finished = False
        self._transport = transport
        self._unwritten = []

    async def send(self, status, body="", headers=None):
        content = body.encode(errors="surrogateescape")
        self._write_head(status, (headers or {}) | {"content-length": len(content)})
        await self._write(content, last=True)

    async def send_json(self, status, value, headers=None):
        headers = {"content-type": "application/json"} | (headers or {})
        await self.send(status, self._dump(value), headers)

    def begin_stream(self, content_type="text/event-stream"):
        if not self.streaming:
            self.streaming = True
            self._write_head(200, {"content-type": content_type, "transfer-encoding": "chunked"})

    async def send_chunk(self, text, last=False):
        self.begin_stream()
        content = text.replace("\n", self.framing.newline).encode(errors="surrogateescape")
        chunk = b"%x\r\n%b\r\n" % (len(content), content) if content else b""
        await self._write(chunk + b"0\r\n\r\n" if last else chunk, last)

    async def send_event(self, value, space=True, last=False):
        space = space if self.framing.space is None else self.framing.space
        comment = ": ping\n\n" if self.framing.comments else ""
        self._unwritten.append(f"{comment}data:{' ' * space}{self._dump(value)}\n\n")
        if last or len(self._unwritten) >= self.framing.events_per_write:
            events, self._unwritten = self._unwritten, []
            await self.send_chunk("".join(events), last)

    def reset(self):
        self.finished = True
        no_linger = struct.pack("ii", 1, 0)
        self._transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
        self._transport.abort()

    def _dump(self, value):
        if self.framing.padding and isinstance(value, dict):
            value = value | {"padding": "x" * self.framing.padding}
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)

    def _write_head(self, status, headers):
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._transport.write("\r\n".join([*lines, "", ""]).encode())

    async def _write(self, data, last):
        size = self.framing.write_size or len(data) or 1
        for start in range(0, len(data), size):
            # The pause lets the reader see each write alone, and lets us see it leave.
            await asyncio.sleep(0.0001 if self.framing.write_size else 0)
            self._transport.write(data[start : start + size])
        self.finished = last


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._task = None

    def connection_made(self, transport):
        self._transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server.connections.add(transport)

    def connection_lost(self, error):
        self._server.connections.discard(self._transport)
        if self._task:
            self._task.cancel()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._exchange = Exchange(self._transport)

    def on_url(self, url):
        self._exchange.path += url.decode()

    def on_header(self, name, value):
        self._exchange.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self._exchange.body += body

    def on_message_complete(self):
        self._exchange.method = self._parser.get_method().decode()
        self._task = asyncio.create_task(self._answer(self._exchange))

    async def _answer(self, exchange):
        try:
            await self._server.handle(exchange)
        except Exception as bug:
            self._server.bugs.append(bug)
            exchange.reset()


class Server:
    """Holds a loopback port from the start, and refuses connections until `start`."""

    def __init__(self):
        self.connections = set()
        self.bugs = []  # exceptions in `handle`, which fail the test at `close`
        self.port = 0
        self._bind()
        self.url = f"http://127.0.0.1:{self.port}"
        self._listener = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def handle(self, exchange):
        raise NotImplementedError

    def start(self):
        if not self._listener:
            self._listener = self._run(
                self._loop.create_server(lambda: _Connection(self), sock=self._socket, backlog=4096)
            )

    def stop(self):
        """Like a crash: open connections drop and new ones are refused, until `start`."""
        if self._listener:
            self._run(self._drop_everything())
            self._listener = None
            self._bind()

    @contextmanager
    def unreachable(self):
        """Connecting hangs, as to a host that is gone: the queue of connections is kept full."""
        self.stop()
        self._socket.listen(0)
        with ExitStack() as stack:
            for _ in range(4):
                filler = stack.enter_context(socket.socket())
                filler.setblocking(False)
                filler.connect_ex(("127.0.0.1", self.port))
            yield
        self._socket.close()
        self._bind()

    def close(self):
        self.stop()
        self._socket.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self.bugs:
            raise self.bugs[0]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.close()

    def _bind(self):
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", self.port))
        self.port = self._socket.getsockname()[1]

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(DEADLINE)

    async def _drop_everything(self):
        self._listener.close()
        while self.connections or len(asyncio.all_tasks()) > 1:
            for transport in list(self.connections):
                transport.abort()
            await asyncio.sleep(0.001)
