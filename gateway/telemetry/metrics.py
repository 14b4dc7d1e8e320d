"""One gateway's Prometheus metrics."""

import os
from collections.abc import Iterable
from functools import cache, cached_property

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    GCCollector,
    Histogram,
    Metric,
    PlatformCollector,
    ProcessCollector,
    generate_latest,
    multiprocess,
)

from gateway.core.errors import STATUS
from gateway.telemetry.outlet import STDERR, STDOUT
from gateway.telemetry.report import Report
from gateway.telemetry.tally import Tally

_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_WITHDRAWN = -1  # workers share their series through files, from which none can be removed


class Metrics:
    """Label values come from the route table and the settings, never from a request.

    Looking labels up costs more than an update, so each combination is looked up once.
    """

    def __init__(self) -> None:
        self._is_shared = "PROMETHEUS_MULTIPROC_DIR" in os.environ  # by several workers
        self.tally = Tally(self._is_shared)  # for what every request changes
        self._registry = registry = CollectorRegistry(auto_describe=True)
        for collector in (GCCollector, PlatformCollector, ProcessCollector):
            collector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, buckets=_SECONDS, registry=registry)

        def total(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, registry=registry, multiprocess_mode="livesum")

        requests = counter("gateway_requests", "Requests answered.", "route", "model", "status")
        errors = counter("gateway_errors", "Errors, those inside streams too.", "model", "code")
        duration = seconds("gateway_request_duration_seconds", "Whole requests.", "route", "model")
        first_token = seconds("gateway_time_to_first_token_seconds", "Streamed requests.", "model")
        tokens = counter("gateway_tokens", "Tokens in requests' usage.", "model", "kind")
        by_key = counter("gateway_key_tokens", "Tokens by key name.", "key", "model", "kind")
        prefix = counter(
            "gateway_prefix_cache_tokens", "Prompt tokens that engines read.", "model", "result"
        )
        waits = seconds("gateway_queue_wait_seconds", "Waits for the queue and places.", "model")
        reloads = counter("gateway_reloads", "Reloads of the settings.", "result")
        dropped = counter("gateway_log_lines_dropped", "Log lines that nobody read.", "stream")
        results = counter("gateway_cache", "Cache results.", "model", "result")
        repairs = counter("gateway_repairs", "Answers that needed a repair.", "model", "kind")
        retries = counter("gateway_retries", "Backend failures worked around.", "model", "kind")
        self.in_flight = total("gateway_requests_in_flight", "Open requests.")
        queued = total("gateway_requests_queued", "Waiting in the model's queue.", "model")
        self._places = total("gateway_places", "Backend calls that can run at once.", "model")
        in_use = total("gateway_places_in_use", "Places that calls hold.", "model")
        waiting = total("gateway_calls_waiting", "Calls that wait for a place.", "model")
        self.memory_held = total("gateway_memory_held_bytes", "Held for all requests together.")
        self._replicas = Gauge(
            "gateway_replicas",
            "Replicas by health.",
            ["model", "state"],
            registry=registry,
            multiprocess_mode="livemax",
        )
        self._requests, self._errors = cache(requests.labels), cache(errors.labels)
        self._duration, self._first_token = cache(duration.labels), cache(first_token.labels)
        self._tokens, self._cache = cache(tokens.labels), cache(results.labels)
        self.repairs, self.retries = cache(repairs.labels), cache(retries.labels)
        self.queued, self.places_in_use = cache(queued.labels), cache(in_use.labels)
        self._key_tokens, self._prefix_cache = cache(by_key.labels), cache(prefix.labels)
        self._queue_wait, self.calls_waiting = cache(waits.labels), cache(waiting.labels)
        self.reloads = {result: reloads.labels(result) for result in ("applied", "rejected")}
        self.last_reload_successful = Gauge(
            "gateway_last_reload_successful",
            "0 while the files hold settings that were rejected.",
            registry=registry,
            multiprocess_mode="livemin",
        )
        self.last_reload_successful.set(1)
        for outlet in (STDOUT, STDERR):
            outlet.drop_counters.add(dropped.labels(outlet.name))

    @cached_property
    def redis_up(self) -> Gauge:
        """Made on first use, so that a gateway without Redis does not report it as down."""
        name, meaning = "gateway_redis_up", "1 while Redis answers and takes writes."
        return Gauge(name, meaning, registry=self._registry, multiprocess_mode="livemin")

    def announce_model(self, model: str) -> None:
        """Start its series at zero, so that `rate` and `increase` see the first event."""
        for code, status in STATUS.items():
            if status == 422 or status >= 500:
                self._errors(model, code)
        for result in ("hit", "shared", "miss", "bypass"):
            self._cache(model, result)
        for kind in ("stop_trimmed", "special_token_stripped", "format_retried"):
            self.repairs(model, kind)
        for kind in ("retry", "failover", "fallback"):
            self.retries(model, kind)
        self.queued(model)
        self.places_in_use(model)
        self.calls_waiting(model)

    def count_replicas(self, model: str, healthy: int, unhealthy: int) -> None:
        self._replicas.labels(model, "healthy").set(healthy)
        self._replicas.labels(model, "unhealthy").set(unhealthy)

    def count_places(self, model: str, places: int | None) -> None:
        """A model without a limit has no series."""
        self._places.labels(model).set(places or _WITHDRAWN)

    def withdraw_replicas(self, model: str) -> None:
        """A name that is no longer served must not look like a model without replicas."""
        self.count_replicas(model, _WITHDRAWN, _WITHDRAWN)
        self.count_places(model, None)

    def count_request(self, report: Report, seconds: float) -> None:
        model, usage = report.model, report.usage
        add, observe = self.tally.add, self.tally.observe
        add(self._requests(report.route, model, report.status), 1)
        observe(self._duration(report.route, model), seconds)
        if report.error:
            add(self._errors(model, report.error), 1)
        if report.cache:
            add(self._cache(model, report.cache), 1)
        if report.first_token is not None:
            observe(self._first_token(model), report.first_token - report.started)
        if usage.prompt_tokens or usage.completion_tokens:
            add(self._tokens(model, "prompt"), usage.prompt_tokens)
            add(self._tokens(model, "completion"), usage.completion_tokens)
            if key := report.caller:
                add(self._key_tokens(key, model, "prompt"), usage.prompt_tokens)
                add(self._key_tokens(key, model, "completion"), usage.completion_tokens)
        if report.cache in ("miss", "bypass"):  # any other request cost the backends nothing
            observe(self._queue_wait(model), report.queued)
            if usage.cached_tokens is not None:
                uncached = max(0, usage.prompt_tokens - usage.cached_tokens)
                add(self._prefix_cache(model, "hit"), usage.cached_tokens)
                add(self._prefix_cache(model, "miss"), uncached)

    def collect(self) -> Iterable[Metric]:
        """Every worker's series, without the withdrawn ones."""
        registry = self._registry
        if self._is_shared:
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        for metric in registry.collect():
            metric.samples = [one for one in metric.samples if one.value > _WITHDRAWN]
            yield metric

    def scrape(self) -> bytes:
        return generate_latest(self)
