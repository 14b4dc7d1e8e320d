"""The request log on standard output, and the gateway's other messages on standard error."""

import asyncio
import logging
import re
import sys
import time
from contextlib import suppress
from functools import lru_cache

import orjson

from gateway.core.request import Json
from gateway.telemetry.report import Report


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


_FREE_TEXT = ("model", "caller", "detail")  # the other fields have no spaces or quotes
_needs_quotes = re.compile(r"[^!#-~]").search


class RequestLog:
    """One line per request on standard output, written in batches to save system calls."""

    _DELAY = 0.05
    _ATOMIC_WRITE = 4096  # larger writes to a pipe may mix with another worker's

    def __init__(self) -> None:
        self._buffer = bytearray()

    def write(self, report: Report, seconds: float, form: str) -> None:
        fields: Json = {
            "time": _timestamp(int(time.time())),
            "request_id": report.request_id,
            "method": report.method,
            "route": report.route,
            "status": report.status,
            "duration_ms": round(seconds * 1000, 1),
            "model": report.model or None,
            "caller": report.caller,
            "cache": report.cache,
            "prompt_tokens": report.usage.prompt_tokens,
            "completion_tokens": report.usage.completion_tokens,
            "error": report.error,
            "detail": report.detail,
        }
        line = orjson.dumps(fields) if form == "json" else _plain(fields)
        if len(self._buffer) + len(line) >= self._ATOMIC_WRITE:
            self.flush()
        if not self._buffer:
            asyncio.get_running_loop().call_later(self._DELAY, self.flush)
        self._buffer += line + b"\n"

    def flush(self) -> None:
        with suppress(OSError, ValueError):  # a closed or full log must not fail requests
            if hasattr(sys.stdout, "buffer"):
                sys.stdout.buffer.write(self._buffer)
            else:  # as in a notebook
                sys.stdout.write(self._buffer.decode())
            sys.stdout.flush()
        self._buffer.clear()


def _plain(fields: Json) -> bytes:
    for name in _FREE_TEXT:
        if (text := fields[name]) and _needs_quotes(text):
            fields[name] = ascii(text)
    words = [f"{name}={value}" for name, value in fields.items() if value is not None]
    return " ".join(words).encode()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": _timestamp(int(record.created)),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return orjson.dumps(line).decode()


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.title()}: "
        return level + super().format(record)


def configure_logging(form: str) -> None:
    """Everything but the request log goes to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if form == "json" else _PlainFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("gateway").setLevel(logging.INFO)
