"""Backends behind a proxy: one that compresses, and one that scales to zero."""

import threading
import time
import zlib

import pytest

from gateway.config.settings import ModelOptions
from gateway.upstream.sleep import scales_to_zero
from tests.fleet.replicas import serve_models
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import Gate
from tests.support.backends.tgi import Tgi
from tests.support.waiting import eventually

INTERVAL = 0.05


class Compressing(Tgi):
    """Every reply is in gzip, flushed after each event, whatever the request accepts."""

    async def handle(self, exchange):
        packer, send_head = zlib.compressobj(wbits=31), exchange._write_head

        def write_head(status, headers):
            headers.pop("content-length", None)
            send_head(
                status, headers | {"content-encoding": "gzip", "transfer-encoding": "chunked"}
            )

        async def write(data, last):
            if exchange.streaming:
                data = data.removesuffix(b"0\r\n\r\n").partition(b"\r\n")[2][:-2]
            packed = packer.compress(data) + packer.flush(
                zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH
            )
            exchange._transport.write(b"%x\r\n%b\r\n" % (len(packed), packed) + b"0\r\n\r\n" * last)
            exchange.finished = last

        exchange._write_head, exchange._write = write_head, write
        await super().handle(exchange)


class BehindProxy:
    """While `status` is set, the proxy has nothing behind it and answers with that."""

    status = None

    def reset(self):
        super().reset()
        self.refused = threading.Event()

    async def handle(self, exchange):
        if self.status is None:
            return await super().handle(exchange)
        self.refused.set()
        return await exchange.send_json(self.status, {"error": str(self.status)})


class Endpoint(BehindProxy, Tgi):
    pass


class TokenizingEndpoint(BehindProxy, LlamaCpp):
    pass


@pytest.fixture(scope="module")
def models():
    sleepy = {"scale_to_zero": True}
    models = {
        "gzip": ([Compressing()], {}),
        "ordinary": ([Endpoint()], {}),
        "sleepy": ([Endpoint()], sleepy),
        "tokenizing": ([TokenizingEndpoint()], sleepy),
        "impatient": ([Endpoint()], sleepy | {"wake_timeout": 0.3}),
        "updated": ([Endpoint()], sleepy),
    }
    with serve_models(models, health_interval=INTERVAL) as served:
        yield served


def checks(model):
    return len(model.backend.paths)


def asleep(model, status=503):
    """Waits until its checks have stopped. The proxy then answers with `status`."""

    def left_alone():
        before = checks(model)
        time.sleep(20 * INTERVAL)
        return checks(model) == before

    model.backend.status = None
    assert model.chat().status == 200
    eventually(left_alone, "the end of its checks")
    model.backend.reset()
    model.backend.status = status
    return model


def test_a_backend_that_answers_in_gzip_is_read(models, stream):
    model = models["gzip"]
    model.play("Hello", " world")
    assert model.chat(stream=stream).outcome == ("Hello world", "stop")


def test_a_stream_in_gzip_is_passed_on_as_it_comes(models):
    model, gate = models["gzip"], Gate()
    model.play("Hello", gate, " world")
    with model.open_stream() as reply:
        reply.read_text("Hello")
        gate.open()
        assert reply.finish().text == "Hello world"


@pytest.mark.parametrize(
    ("url", "setting", "expected"),
    [
        ("https://abc.us-east-1.aws.endpoints.huggingface.cloud", None, True),
        ("https://abc.us-east-1.aws.endpoints.huggingface.cloud", False, False),
        ("https://endpoints.huggingface.cloud.example.com", None, False),
        ("http://tgi:8080", None, False),
        ("http://tgi:8080", True, True),
    ],
)
def test_which_backends_may_sleep(url, setting, expected):
    assert scales_to_zero(url, ModelOptions(scale_to_zero=setting)) is expected


def test_checks_stop_only_where_it_may_sleep_and_the_gateway_stays_ready(models):
    ordinary, before = models["ordinary"], checks(models["ordinary"])
    model = asleep(models["sleepy"])
    assert checks(ordinary) > before and model.gateway.is_ready()
    assert model.metric("replicas", state="healthy") == 1
    assert model.gateway.http.get("/v1/models").status_code == 200
    assert not model.backend.refused.is_set()
    assert ordinary.chat().status == 200
    assert "x-scale-up-timeout" not in ordinary.backend.calls[-1].headers


@pytest.mark.parametrize(
    ("name", "status"), [("sleepy", 503), ("sleepy", 502), ("tokenizing", 503)]
)
def test_requests_wait_for_it_to_wake(models, background, name, status):
    model = asleep(models[name], status)
    replies = [background(model.chat, stream=stream) for stream in (False, True)]
    for _ in range(10):  # more refusals than a call has retries
        assert model.backend.refused.wait(10)
        model.backend.refused.clear()
    assert model.gateway.is_ready() and not any(reply.done() for reply in replies)
    model.backend.status = None
    assert [reply.result().text for reply in replies] == ["Hello world"] * 2
    assert [call.headers["x-scale-up-timeout"] for call in model.calls] == ["600"] * 2


def test_one_that_does_not_wake_is_a_timeout(models):
    answer = asleep(models["impatient"]).chat()
    assert answer.failure == (504, "backend_timeout") and "wake_timeout" in answer.error["message"]


def test_a_refused_token_is_not_waited_for(models):
    answer = asleep(models["sleepy"], 401).chat()
    assert answer.status == 502 and "backend_token" in answer.error["message"]


def test_a_prompt_for_the_old_model_never_reaches_a_new_one(models):
    model = asleep(models["updated"], None)
    model.backend.info = {"model_sha": "new"}
    assert model.chat().failure == (503, "backend_unavailable")
    assert model.calls == []
    eventually(lambda: model.chat().status == 200, "an answer from the new model")
