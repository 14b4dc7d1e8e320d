"""Trace context on its way to backends, and spans at a real OTLP/HTTP receiver."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.backends.script import Fault, Gate
from tests.support.backends.tgi import Tgi
from tests.support.commands import run_command
from tests.support.gateway import run_gateway
from tests.support.served import serve, user
from tests.support.waiting import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "acme=1", "x-request-id": "r-1"}


class Collector(ThreadingHTTPServer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.server.exports.append((self.path, self.headers, body))
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.exports = []
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}

    def batches(self):
        requests = [ExportTraceServiceRequest.FromString(body) for *_, body in list(self.exports)]
        return [batch for request in requests for batch in request.resource_spans]

    def spans(self, kind):
        scopes = [scope for batch in self.batches() for scope in batch.scope_spans]
        return [span for scope in scopes for span in scope.spans if span.kind == kind]

    def trace_of(self, request_id):
        """The request's server span and its children, which end before it does."""

        def found():
            servers = self.spans(Span.SPAN_KIND_SERVER)
            return [one for one in servers if values(one)["gateway.request_id"] == request_id]

        (server,) = eventually(found, "the server span")
        clients = self.spans(Span.SPAN_KIND_CLIENT)
        return server, [one for one in clients if one.parent_span_id == server.span_id]


def values(owner):
    def plain(value):
        held = getattr(value, value.WhichOneof("value"))
        return [*map(plain, held.values)] if value.HasField("array_value") else held

    return {one.key: plain(one.value) for one in owner.attributes}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def running(collector):
    env = {"OTEL_BSP_SCHEDULE_DELAY": 20, "OTEL_EXPORTER_OTLP_HEADERS": "x-team=llm"}
    with serve(Tgi(), "--tracing", "--playground", env=collector.env | env) as served:
        yield served


@pytest.fixture
def traced(running):
    return running.fresh()


def test_with_tracing_off_the_callers_context_reaches_the_backend(served):
    assert served.chat(headers=CONTEXT | {"baggage": "user=ada"}).status == 200
    assert CONTEXT.items() <= served.backend.call.headers.items()
    assert "baggage" not in served.backend.call.headers


def test_a_broken_context_is_not_passed_on(engines, traced):
    plain = engines["tgi-3.3"]
    for served in (plain, traced):
        assert served.chat(headers={"traceparent": "00-x", "tracestate": "a=1"}).status == 200
        assert served.backend.call.headers["x-request-id"].startswith("req_")
        assert "tracestate" not in served.backend.call.headers
    assert "traceparent" not in plain.backend.call.headers


def test_a_request_has_a_span_and_so_has_its_backend_call(traced, collector):
    traced.backend.play("private", " answer")
    headers = CONTEXT | {"baggage": "user=ada"}
    answer = traced.chat("private question", max_tokens=9, temperature=0.5, headers=headers)
    server, (client,) = collector.trace_of("r-1")
    model, (prompt_tokens, answer_tokens) = str(traced.backend.model.folder), answer.counts
    usage = {
        "gen_ai.usage.input_tokens": prompt_tokens,
        "gen_ai.usage.output_tokens": answer_tokens,
    }
    assert (server.trace_id.hex(), server.parent_span_id.hex()) == (TRACE, PARENT)
    assert (server.name, client.name) == ("POST /v1/chat/completions", f"text_completion {model}")
    assert values(server) == usage | {
        "http.request.method": "POST",
        "http.route": "/v1/chat/completions",
        "http.response.status_code": 200,
        "gateway.request_id": "r-1",
        "gateway.cache": "miss",
        "gen_ai.response.model": model,
    }
    assert values(client) == usage | {
        "server.address": "127.0.0.1",
        "server.port": int(traced.backend.url.rpartition(":")[2]),
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "tgi",
        "gen_ai.request.model": model,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 1,
        "gen_ai.response.finish_reasons": ["stop"],
    }
    passed_on = CONTEXT | {"traceparent": f"00-{TRACE}-{client.span_id.hex()}-01"}
    assert passed_on.items() <= traced.backend.call.headers.items()
    assert "baggage" not in traced.backend.call.headers
    for path, headers, body in collector.exports:
        assert (path, headers["x-team"], b"private" in body) == ("/v1/traces", "llm", False)
    assert values(collector.batches()[0].resource)["service.name"] == "generate-gateway"


def test_a_retry_is_a_second_span_and_a_hit_has_none(traced, collector, stream):
    traced.backend.play_each([Fault.ERROR], ["Hi"])
    for name in ("miss", "hit"):
        traced.chat(f"Again {stream}", stream=stream, headers={"x-request-id": f"{name}-{stream}"})
    server, (failed, retried) = collector.trace_of(f"miss-{stream}")
    assert [span.status.code for span in (server, failed, retried)] == [
        *(Status.STATUS_CODE_UNSET, Status.STATUS_CODE_ERROR, Status.STATUS_CODE_UNSET)
    ]
    assert values(failed)["error.type"] == "backend_error"
    assert collector.trace_of(f"hit-{stream}")[1] == []


def test_only_a_fault_of_the_service_is_an_error(traced, collector):
    traced.backend.play("a", Fault.ERROR)
    format = {"type": "regex", "value": "a+"}  # so that the answer cannot be continued
    traced.chat(stream=True, response_format=format, headers={"x-request-id": "broken"})
    traced.chat(temperature=9, headers={"x-request-id": "wrong"})
    broken, wrong = (collector.trace_of(name)[0] for name in ("broken", "wrong"))
    assert values(broken)["http.response.status_code"] == 200
    assert broken.status.code == Status.STATUS_CODE_ERROR
    assert (values(wrong)["error.type"], wrong.status.code) == ("invalid_request", 0)


def test_the_spans_of_a_client_that_leaves_still_end(traced, collector):
    traced.backend.play("a", Gate())
    with traced.open_stream(headers={"x-request-id": "left", "x-use-cache": "0"}) as stream:
        stream.read_text("a")
    server, (client,) = collector.trace_of("left")
    assert values(server)["http.response.status_code"] == 499
    assert values(client)["gen_ai.usage.output_tokens"] == 1


def test_an_explained_request_is_traced_too(traced, collector):
    options = {"json": {"messages": [user("Hi")]}, "headers": {"x-request-id": "both"}}
    told = traced.gateway.http.post("/playground/explain", **options).json()["explanation"]
    assert told["calls"][0]["payload"] == traced.backend.call.body
    assert len(collector.trace_of("both")[1]) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_every_process_flushes_at_shutdown(collector, workers):
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": 600_000, "OTEL_SERVICE_NAME": "edge"}
    ids = [f"last-{workers}-{number}" for number in range(8)]
    with serve(Tgi(), "--workers", workers, env=env, tracing=True, cache="off") as served:
        for id in ids:
            assert served.chat(headers={"x-request-id": id, "connection": "close"}).status == 200
        assert not any(ids[0].encode() in body for *_, body in collector.exports)
    assert [len(collector.trace_of(id)[1]) for id in ids] == [1] * len(ids)
    assert values(collector.batches()[-1].resource)["service.name"] == "edge"


def test_nothing_is_imported_while_it_is_off(collector):
    with serve(Tgi(), env=collector.env | {"PYTHONPROFILEIMPORTTIME": 1}) as served:
        assert served.chat(headers=CONTEXT).status == 200
        imports = served.gateway.stderr
    assert "gateway.api.http.router" in imports
    assert "opentelemetry" not in imports and "gateway.tracing" not in imports


def test_without_the_extra_start_up_says_what_to_install(tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ModuleNotFoundError(name='opentelemetry')")
    args, env = ["--backend", "127.0.0.1:1", "--tracing"], {"PYTHONPATH": tmp_path}
    with pytest.raises(AssertionError, match=r"Error: tracing needs the extra 'otel'.*pip install"):
        run_gateway(*args, env=env).__enter__()


def test_a_protocol_that_is_not_spoken_is_refused():
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    done = run_command("check", "--backend", "127.0.0.1:1", "--tracing", env=env)
    assert done.exit_code == 1
    assert "http/protobuf" in done.stderr
