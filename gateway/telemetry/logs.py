"""The request log on standard output, and the gateway's other messages on standard error."""

import logging
import re
import time
from functools import lru_cache

import orjson

from gateway.core.calls import CallNote
from gateway.core.request import Json
from gateway.telemetry.outlet import STDERR, STDOUT
from gateway.telemetry.report import Report

_USER_CHARACTERS = 128
_needs_quotes = re.compile(r"[^!#-&(-<>-\[\]-~]").search  # all but ASCII without " ' = and \\


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


class RequestLog:
    """One line per request on standard output."""

    def write(self, report: Report, seconds: float, form: str) -> None:
        STDOUT.write((_json if form == "json" else _plain)(report, seconds))

    def flush(self) -> None:
        STDOUT.flush()


def _json(report: Report, seconds: float) -> bytes:
    usage, calls, first_token = report.usage, report.calls, report.first_token
    fields: Json = {
        "time": _timestamp(int(time.time())),
        "request_id": report.request_id,
        "method": report.method,
        "route": report.route,
        "status": report.status,
        "duration_ms": _ms(seconds),
        "model": report.model or None,
        "caller": report.caller,
        "cache": report.cache,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
        "queue_ms": _ms(report.queued),
        "ttft_ms": first_token and _ms(first_token - report.started),
        "replica": _replica(calls.notes),
        "attempts": [
            {
                "replica": note.replica,
                "outcome": note.outcome,
                "choice": note.choice,
                "start_ms": _ms(note.started - report.started),
                "duration_ms": _ms((note.ended or report.started + seconds) - note.started),
            }
            for note in calls.notes
        ],
        "attempts_omitted": calls.omitted or None,
        "error": report.error,
        "detail": report.detail,
        "user": report.user and _shortened(report.user),
    }
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def _plain(report: Report, seconds: float) -> bytes:
    """The same fields. Each request pays for this, so the line is put together directly."""
    usage, calls, started = report.usage, report.calls, report.started
    line = (
        f"time={_timestamp(int(time.time()))} request_id={report.request_id} "
        f"method={report.method} route={report.route} status={report.status} "
        f"duration_ms={seconds * 1000:.1f}"
    )
    if report.model:
        line += f" model={_quoted_name(report.model)}"
    if report.caller is not None:
        line += f" caller={_quoted_name(report.caller)}"
    if report.cache:
        line += f" cache={report.cache}"
    line += f" prompt_tokens={usage.prompt_tokens} completion_tokens={usage.completion_tokens}"
    if usage.cached_tokens is not None:
        line += f" cached_tokens={usage.cached_tokens}"
    line += f" queue_ms={report.queued * 1000:.1f}"
    if report.first_token:
        line += f" ttft_ms={(report.first_token - started) * 1000:.1f}"
    if calls.notes:
        attempts = [
            f"{note.outcome}@{note.replica}({(note.started - started) * 1000:.1f}"
            f"+{((note.ended or started + seconds) - note.started) * 1000:.1f}ms)"
            for note in calls.notes
        ]
        line += f" replica={_replica(calls.notes)} attempts={','.join(attempts)}"
    if calls.omitted:
        line += f" attempts_omitted={calls.omitted}"
    if report.error:
        line += f" error={report.error}"
    if report.detail:
        line += f" detail={_quoted(report.detail)}"
    if report.user:
        line += f" user={_quoted(_shortened(report.user))}"
    return f"{line}\n".encode()


def _ms(seconds: float) -> float:
    return int(seconds * 10_000) / 10


def _replica(notes: list[CallNote]) -> str | None:
    """The last that answered, or else the last that was tried."""
    for note in reversed(notes):
        if note.outcome == "ok":
            return note.replica
    return notes[-1].replica if notes else None


def _shortened(user: str) -> str:
    return user[:_USER_CHARACTERS].encode(errors="replace").decode()  # without lone surrogates


def _quoted(text: str) -> str:
    return ascii(text) if _needs_quotes(text) else text


_quoted_name = lru_cache(maxsize=1024)(_quoted)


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


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            STDERR.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:  # as in every handler: a wrong message must not fail its sender
            self.handleError(record)

    def flush(self) -> None:
        STDERR.flush()


def configure_logging(form: str) -> None:
    """Everything but the request log goes to standard error."""
    handler = _Handler()
    handler.setFormatter(_JsonFormatter() if form == "json" else _PlainFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("gateway").setLevel(logging.INFO)
