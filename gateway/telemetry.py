"""Metrics, log lines, and the record of one request that both are made from."""

import asyncio
import logging
import os
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache

import orjson
from msgspec import Struct
from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    generate_latest,
    multiprocess,
)

from gateway.core.errors import STATUS
from gateway.core.request import Json, Sampling

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_WITHDRAWN = -1  # workers share their series through files, from which none can be removed

# Label values come from the route table and the settings, never from a request.
_requests = Counter("gateway_requests", "Requests answered.", ["route", "model", "status"])
_errors = Counter("gateway_errors", "Errors, those inside streams too.", ["model", "code"])
_duration = Histogram(
    "gateway_request_duration_seconds", "Whole requests.", ["route", "model"], buckets=_SECONDS
)
_first_token = Histogram(
    "gateway_time_to_first_token_seconds", "Streamed requests.", ["model"], buckets=_SECONDS
)
_tokens = Counter("gateway_tokens", "Tokens served, cached ones too.", ["model", "kind"])
_cache = Counter("gateway_cache", "Cache results.", ["model", "result"])
_repairs = Counter("gateway_repairs", "Answers that needed a repair.", ["model", "kind"])
_retries = Counter("gateway_retries", "Backend failures worked around.", ["model", "kind"])
in_flight = Gauge("gateway_requests_in_flight", "Open requests.", multiprocess_mode="livesum")
queued = Gauge(
    "gateway_requests_queued", "Waiting for admission.", ["model"], multiprocess_mode="livesum"
)
_replicas = Gauge(
    "gateway_replicas", "Replicas by health.", ["model", "state"], multiprocess_mode="livemax"
)


@cache
def redis_up() -> Gauge:
    """Made on first use, so that a gateway without Redis does not report it as down."""
    return Gauge("gateway_redis_up", "1 while Redis answers.", multiprocess_mode="livemin")


# Looking labels up costs more than the update, so each combination is looked up once.
_requests_by, _errors_by = cache(_requests.labels), cache(_errors.labels)
_duration_by, _first_token_by = cache(_duration.labels), cache(_first_token.labels)
_tokens_by, _cache_by = cache(_tokens.labels), cache(_cache.labels)
repairs, retries = cache(_repairs.labels), cache(_retries.labels)


def announce_model(model: str) -> None:
    """Start its series at zero, so that `rate` and `increase` see the first event."""
    for code, status in STATUS.items():
        if status == 422 or status >= 500:
            _errors_by(model, code)
    for result in ("hit", "shared", "miss", "bypass"):
        _cache_by(model, result)
    for kind in ("stop_trimmed", "special_token_stripped", "format_retried"):
        repairs(model, kind)
    for kind in ("retry", "failover", "fallback"):
        retries(model, kind)
    queued.labels(model)


def count_replicas(model: str, healthy: int, unhealthy: int) -> None:
    _replicas.labels(model, "healthy").set(healthy)
    _replicas.labels(model, "unhealthy").set(unhealthy)


def withdraw_replicas(model: str) -> None:
    """A name that the model no longer has must not look like a model without replicas."""
    count_replicas(model, _WITHDRAWN, _WITHDRAWN)


class _Current:
    """Every worker's series, without the withdrawn ones."""

    def collect(self) -> Iterable[Metric]:
        registry = REGISTRY
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        for metric in registry.collect():
            metric.samples = [one for one in metric.samples if one.value != _WITHDRAWN]
            yield metric


def scrape() -> bytes:
    return generate_latest(_Current())


class Report(Struct):
    """What happened to one request. It holds no prompt text and no key."""

    request_id: str
    method: str
    route: str
    started: float
    status: int = 0
    model: str = ""
    fell_back: bool = False  # `model` is then the fallback
    caller: str | None = None
    cache: str | None = None
    ignored: tuple[str, ...] = ()
    sampling: Sampling | None = None  # the values in force, once a model is chosen
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int | None = None  # None when the engine does not say
    first_token: float | None = None
    error: str | None = None
    detail: str | None = None


def measure(report: Report, seconds: float) -> None:
    model = report.model
    _requests_by(report.route, model, report.status).inc()
    _duration_by(report.route, model).observe(seconds)
    if report.error:
        _errors_by(model, report.error).inc()
    if report.cache:
        _cache_by(model, report.cache).inc()
    if report.first_token is not None:
        _first_token_by(model).observe(report.first_token - report.started)
    if report.prompt_tokens or report.completion_tokens:
        _tokens_by(model, "prompt").inc(report.prompt_tokens)
        _tokens_by(model, "completion").inc(report.completion_tokens)


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


_FREE_TEXT = ("model", "caller", "detail")  # the other fields have no spaces or quotes
_needs_quotes = re.compile(r"[^!#-~]").search


class RequestLog:
    """One line per request on standard output, written in batches to save system calls."""

    _DELAY = 0.05
    _ATOMIC_WRITE = 4096  # larger writes to a pipe may mix with another worker's

    def __init__(self, form: str) -> None:
        self._json = form == "json"
        self._buffer = bytearray()

    def write(self, report: Report, seconds: float) -> None:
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
            "prompt_tokens": report.prompt_tokens,
            "completion_tokens": report.completion_tokens,
            "error": report.error,
            "detail": report.detail,
        }
        line = orjson.dumps(fields) if self._json else _plain(fields)
        if len(self._buffer) + len(line) >= self._ATOMIC_WRITE:
            self.flush()
        if not self._buffer:
            asyncio.get_running_loop().call_later(self._DELAY, self.flush)
        self._buffer += line + b"\n"

    def flush(self) -> None:
        with suppress(OSError):  # a closed or full log must not fail requests
            sys.stdout.buffer.write(self._buffer)
            sys.stdout.buffer.flush()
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
