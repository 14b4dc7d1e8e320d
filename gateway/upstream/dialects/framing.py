"""Splits a backend's stream into JSON records: server-sent events, or one record per line."""

import json
from typing import Any

import orjson

from gateway.core.errors import backend_error

MAX_RECORD_BYTES = 64 * 1024 * 1024
_LINE_OVERHEAD = 48
_CR = ord("\r")  # `in` is several times faster with a number


def parse_json(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    try:
        # Python engines write NaN and -Infinity, and may cut a character or a surrogate pair.
        lenient = json.loads(data.decode(errors="replace"))
        text = json.dumps(lenient, ensure_ascii=False)
        return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    except (ValueError, RecursionError):
        raise backend_error("sent a reply that is not JSON") from None


class Framer:
    def __init__(self) -> None:
        self._partial = bytearray()  # the line that has not ended yet
        self._data: list[bytes] = []  # the data lines of the event that has not ended yet
        self._size = 0
        self._after_cr = False

    @property
    def held(self) -> int:
        """About how much memory the record that has not ended yet takes."""
        return len(self._partial) + self._size + _LINE_OVERHEAD * len(self._data)

    def feed(self, chunk: bytes) -> list[bytes]:
        """The records that this chunk completes. An empty chunk is the end of the stream."""
        if not chunk:
            chunk = b"\n\n"
        elif self._after_cr or _CR in chunk:
            chunk = self._unify_line_ends(chunk)
        elif (  # as most reads are: one whole event, and nothing else
            chunk[:5] == b"data:"
            and chunk[-3:] == b"}\n\n"
            and chunk.find(b"\n") == len(chunk) - 2
            and not (self._partial or self._data)
        ):
            return [chunk[5:-2].lstrip()]
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        records = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
                self._size += len(line)
            elif not line:
                record = b"\n".join(self._data).strip()
                if record and record != b"[DONE]":
                    records.append(record)
                self._data, self._size = [], 0
            elif line.startswith(b"{"):
                records.append(line)
        self._partial += rest
        if len(self._partial) + self._size > MAX_RECORD_BYTES:
            raise backend_error("sent an event that never ends")
        return records

    def _unify_line_ends(self, chunk: bytes) -> bytes:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
