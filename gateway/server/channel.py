"""Calls between the supervisor and a worker, in both directions, over a private socket pair."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from gateway.core.errors import SetupError

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]

_HEAD_BYTES = 4


class Channel:
    """Calls start in the order in which they were made."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(_HEAD_BYTES) + data)

    async def receive(self) -> Any:
        size = int.from_bytes(await self._reader.readexactly(_HEAD_BYTES))
        return pickle.loads(await self._reader.readexactly(size))

    @property
    def is_backed_up(self) -> bool:
        """The other process has stopped reading."""
        return self._writer.transport.get_write_buffer_size() > 2**24

    def call(self, name: str, *arguments: object) -> "asyncio.Future[Any]":
        """Gives the result or the `SetupError`, and is cancelled if the other process ends."""
        number, reply = next(self._numbers), asyncio.get_running_loop().create_future()
        self._replies[number] = reply
        reply.add_done_callback(lambda _: self._replies.pop(number))
        self.send((number, name, arguments))
        if self._writer.is_closing():
            reply.cancel()
        return reply

    async def serve(self, handlers: Handlers) -> None:
        """Answers calls and takes replies, until the other process ends."""
        try:
            async with asyncio.TaskGroup() as tasks:
                with suppress(asyncio.IncompleteReadError, ConnectionError):
                    while True:
                        number, name, value = await self.receive()
                        if name is not None:
                            tasks.create_task(self._answer(number, handlers[name], value))
                        elif (reply := self._replies.get(number)) and not reply.done():
                            reply.set_result(value)
                self._close()
        finally:
            self._close()

    async def _answer(
        self, number: int, handler: Callable[..., Awaitable[Any]], arguments: tuple[object, ...]
    ) -> None:
        try:
            self.send((number, None, await handler(*arguments)))
        except SetupError as error:
            self.send((number, None, error))

    def _close(self) -> None:
        self._writer.close()
        for reply in self._replies.values():
            reply.cancel()
