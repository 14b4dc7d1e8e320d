"""On every engine: a backend that fails, stalls or is left waiting."""

import pytest

from tests.support.backends.engines import every_engine
from tests.support.backends.script import Fault, Gate, Pause, Raw
from tests.support.backends.tgi import Tgi
from tests.support.served import PLAIN, serve_many
from tests.support.waiting import eventually

BREAKS = [Fault.RESET, Fault.CLOSE, Fault.GARBAGE, Fault.ERROR]
PROXY_PAGE = Raw(502, "<html>upstream 127.0.0.1:9 failed</html>", {"content-type": "text/html"})


@pytest.fixture(scope="module")
def fleet():
    models = every_engine("+retries", {"retries": 2})
    models["connect"] = Tgi(), {"connect_timeout": 0.4, "health_interval": 3600}
    for deadline in ("first_token", "idle", "total"):
        models |= every_engine(f"+{deadline}", {f"{deadline}_timeout": 0.4, "retries": 2})
    with serve_many(models, **PLAIN | {"health_interval": 1}) as fleet:
        yield fleet


@pytest.mark.parametrize("fault", [*BREAKS, PROXY_PAGE, Raw(200, ""), Raw(200, "[]")], ids=str)
def test_a_failure_before_any_text_is_a_real_status(served, stream, fault):
    served.backend.play(fault)
    assert served.chat(stream=stream).failure in [
        (502, "backend_error"),
        (503, "backend_unavailable"),
    ]


@pytest.mark.parametrize("fault", BREAKS)
def test_half_an_unstreamed_answer_is_a_502(served, fault):
    served.backend.play("The", " cat", fault)
    assert served.chat().failure == (502, "backend_error")


@pytest.mark.parametrize("fault", BREAKS)
def test_a_failure_after_text_is_an_error_event_and_no_restart(fleet, engine, fault):
    served = fleet[f"{engine}+retries"]
    served.backend.play_each(["The", " cat", gate := Gate(), fault], ["The", " dog"])
    with served.open_stream() as reply:
        reply.read_text("The cat")
        gate.open()
        answer = reply.finish()
    assert (answer.text_so_far, answer.failure) == ("The cat", (200, "backend_error"))
    assert not any(record["choices"][0]["finish_reason"] for record in answer.records)


@pytest.mark.parametrize("fault", [Fault.RESET, Fault.ERROR, Fault.OVERLOADED, Raw(503)], ids=str)
def test_a_failure_before_any_text_is_retried(fleet, engine, stream, fault):
    served = fleet[f"{engine}+retries"]
    served.backend.play_each([fault], ["fine"])
    assert served.chat(stream=stream).text == "fine"
    assert len(served.backend.calls) == 2


def test_retries_are_bounded_and_in_one_layer(fleet, engine):
    served = fleet[f"{engine}+retries"]
    served.backend.play(Fault.ERROR)
    assert served.chat(response_format={"type": "json_object"}).failure == (502, "backend_error")
    assert len(served.backend.calls) == 3


def test_the_callers_mistake_is_a_400_and_not_retried(fleet, engine, stream):
    served = fleet[f"{engine}+retries"]
    served.backend.play(Fault.INVALID)
    assert served.chat(stream=stream).failure == (400, "invalid_request")
    assert len(served.backend.calls) == 1


def test_retry_after_is_passed_on(served, stream):
    served.backend.play(Raw(429, "slow down", {"retry-after": "7"}))
    answer = served.chat(stream=stream)
    assert (answer.failure, answer.headers["retry-after"]) == ((429, "overloaded"), "7")


def test_a_redirect_is_not_followed(served):
    served.backend.play(Raw(307, "", {"location": f"{served.backend.url}/elsewhere"}))
    assert served.chat().failure == (502, "backend_error")
    assert "/elsewhere" not in served.backend.paths


def test_no_cookie_or_caller_header_reaches_the_backend(served):
    served.backend.play_each([Raw(500, "", {"set-cookie": "session=1"})], ["fine"])
    served.chat()
    served.fresh().chat(headers={"authorization": "Bearer mine", "cookie": "mine=1"})
    assert not {"authorization", "cookie"} & set(served.backend.call.headers)


def test_an_outage_is_a_503_until_the_backend_is_back(served, stream):
    served.backend.stop()
    assert served.chat(stream=stream).failure == (503, "backend_unavailable")
    assert served.gateway.is_ready()
    assert served.fresh().chat(stream=stream).text == "Hello world"


def test_a_failed_choice_cancels_the_others(served, stream):
    served.backend.play_each([Gate()], [Fault.INVALID])
    assert served.chat(n=2, stream=stream).status == 400
    served.backend.calls[0].wait_for_hang_up()


@pytest.mark.parametrize("script", [[], ["Hello"]], ids=["before text", "after text"])
def test_a_client_that_leaves_cancels_every_call(served, stream, script):
    served.backend.play(*script, gate := Gate())
    with served.unread_chat(stream=stream, n=2):
        gate.wait_until_reached()
        eventually(lambda: len(served.backend.calls) == 2)
    for call in served.backend.calls:
        call.wait_for_hang_up()
    eventually(lambda: served.gateway.metric("gateway_requests_in_flight") == 0)


@pytest.mark.parametrize(
    ("deadline", "script", "stream"),
    [
        ("first_token", [Gate(pings=True)], True),
        ("idle", ["a", Gate(pings=True)], True),
        ("total", ["a", Pause(0.05)] * 900, True),
        ("total", [Gate()], False),
    ],
    ids=["first token", "idle", "total, streamed", "total"],
)
def test_deadlines(fleet, engine, deadline, script, stream):
    served = fleet[f"{engine}+{deadline}"]
    served.backend.play(*script)
    answer = served.chat(stream=stream)
    assert answer.failure == (200 if answer.text_so_far else 504, "backend_timeout")
    served.backend.call.wait_for_hang_up()


@pytest.mark.parametrize(("deadline", "stream"), [("first_token", False), ("idle", True)])
def test_a_deadline_applies_to_its_own_phase_alone(fleet, deadline, stream):
    served = fleet[f"tgi-3.3+{deadline}"]
    served.backend.play(Pause(0.6), "late")
    assert served.chat(stream=stream, max_tokens=1).text == "late"


def test_the_connect_deadline(fleet):
    served = fleet["connect"]
    with served.backend.unreachable():
        served.chat()  # uses up a pooled connection that the gateway has not yet seen close
        assert served.chat().failure in [(503, "backend_unavailable"), (504, "backend_timeout")]
