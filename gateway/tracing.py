"""OpenTelemetry spans. They hold no text of a prompt or an answer. Imported only when it is on."""

import os
from collections.abc import Mapping
from contextlib import aclosing
from http import HTTPMethod
from urllib.parse import urlsplit

from msgspec.structs import replace

from gateway.core.errors import STATUS, GatewayError, SetupError
from gateway.core.events import Steps
from gateway.core.request import BackendCall, Json
from gateway.core.version import __version__
from gateway.resources.errands import Errand
from gateway.telemetry.report import Report
from gateway.upstream.replica import Replica
from gateway.upstream.sending import CallStage, Dispatch

try:
    from opentelemetry import propagate, trace
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
except ImportError as error:
    raise SetupError(
        f"tracing needs the extra 'otel' ({error.name} is not installed). "
        "In the gateway's checkout, run: pip install '.[otel]'"
    ) from None
except ValueError as error:  # some OTEL_* variables are read on import
    raise SetupError(f"tracing: {error}") from None

_FLUSH_SECONDS = 2
_NAME = "generate-gateway"
_OUR_FAULTS = {code for code, status in STATUS.items() if status >= 500}


class Tracer:
    def __init__(self) -> None:
        exporter = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        protocol = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
        if exporter not in ("otlp", "none") or protocol != "http/protobuf":
            raise SetupError(
                "tracing: spans go out only as OTLP over HTTP. Set OTEL_TRACES_EXPORTER=otlp and "
                "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, with the collector's HTTP port (4318)."
            )
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": _NAME}))
        try:
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            if exporter == "otlp":
                self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ValueError as error:
            raise SetupError(f"tracing: an OTEL_* variable cannot be used: {error}") from None
        self._tracer = self._provider.get_tracer(_NAME, __version__)

    def begin(self, report: Report, headers: Mapping[bytes, bytes]) -> "RequestSpan":
        carrier = {name.decode("latin1"): value.decode("latin1") for name, value in headers.items()}
        method = report.method if report.method in HTTPMethod.__members__ else "_OTHER"
        attributes = {"http.request.method": method, "http.route": report.route}
        parent = propagate.extract(carrier, Context())
        name = f"{method} {report.route}"
        return RequestSpan(
            self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        )

    def around(self, next_stage: CallStage) -> CallStage:
        """The stage, with a span around each backend call."""

        def traced(dispatch: Dispatch) -> Steps:
            request = dispatch.caller.span
            assert isinstance(request, RequestSpan)
            return request.around_call(next_stage, dispatch)

        return traced

    def flush(self) -> None:
        """Sends the spans that are still waiting, unless the collector takes too long."""
        Errand(self._provider.force_flush).block(_FLUSH_SECONDS)


class RequestSpan:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span

    def end(self, report: Report) -> None:
        attributes = {
            "http.response.status_code": report.status,
            "error.type": report.error,
            "gateway.request_id": report.request_id,
            "gateway.cache": report.cache,
            "gen_ai.response.model": report.model,
            "gen_ai.usage.input_tokens": report.usage.prompt_tokens,
            "gen_ai.usage.output_tokens": report.usage.completion_tokens,
        }
        self._span.set_attributes({name: value for name, value in attributes.items() if value})
        if report.error in _OUR_FAULTS:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()

    async def around_call(self, next_stage: CallStage, dispatch: Dispatch) -> Steps:
        """One backend call, in a span whose context the backend is given."""
        attributes = _asked(dispatch.replica, dispatch.call)
        name = f"text_completion {attributes['gen_ai.request.model']}"
        parent = trace.set_span_in_context(self._span, Context())
        span = self._tracer.start_span(name, parent, trace.SpanKind.CLIENT, attributes)
        headers = _with_context(dispatch.headers, span)
        steps = next_stage(replace(dispatch, headers=headers, shortcut=None))
        written = 0
        try:
            async with aclosing(steps):
                async for step in steps:
                    written += sum(token.span for token in step.tokens)
                    if step.end:
                        reason = "length" if step.end == "length" else "stop"
                        span.set_attribute("gen_ai.response.finish_reasons", [reason])
                        if step.prompt_tokens:
                            span.set_attribute("gen_ai.usage.input_tokens", step.prompt_tokens)
                    yield step
        except GatewayError as error:  # its message may quote the request
            span.set_attribute("error.type", error.code)
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            span.set_attribute("gen_ai.usage.output_tokens", written)
            span.end()


def _asked(replica: Replica, call: BackendCall) -> Json:
    assert replica.dialect
    address = urlsplit(replica.endpoint.url)
    attributes = {
        "server.address": address.hostname,
        "server.port": address.port,
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": replica.dialect.name,
        "gen_ai.request.model": replica.dialect.facts.model_id,
        "gen_ai.request.max_tokens": call.max_tokens,
        "gen_ai.request.temperature": 0.0 if call.sampling.greedy else call.sampling.temperature,
        "gen_ai.request.top_p": call.sampling.top_p,
        "gen_ai.usage.input_tokens": call.prompt.tokens,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _with_context(headers: bytes, span: trace.Span) -> bytes:
    """The header lines, with this span in place of the caller's. Baggage is not passed on."""
    lines = dict(line.split(": ", 1) for line in headers.decode().splitlines())
    propagate.inject(lines, trace.set_span_in_context(span, Context()))
    return "".join(f"{name}: {value}\r\n" for name, value in lines.items()).encode()
