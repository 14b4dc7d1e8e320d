"""Log lines and metrics: true, bounded, and free of what callers sent."""

import json
import uuid

import pytest

from tests.support.backends.script import Fault, Gate, special
from tests.support.backends.tgi import Tgi
from tests.support.model import FILENAME
from tests.support.served import CHAT, PLAIN, serve
from tests.support.waiting import eventually

KEY = {"authorization": "Bearer secret-key"}
SETTINGS = PLAIN | {"cache": "all", "name": "tiny", "api_keys": ["secret-key"]}


@pytest.fixture(scope="module")
def by_format():
    with (
        serve(Tgi(), headers=KEY, **SETTINGS) as plain,
        serve(Tgi(), "--log-format", "json", headers=KEY, **SETTINGS) as structured,
    ):
        yield {"plain": plain, "json": structured}


@pytest.fixture
def served(by_format):
    return by_format["json"].fresh()


@pytest.fixture
def text():
    return uuid.uuid4().hex


def growth(served, action):
    """Runs `action`, and gives a function that tells how far a metric rose."""

    def settled():
        eventually(lambda: served.gateway.metric("gateway_requests_in_flight") == 0)
        return served.gateway.samples()

    before = settled()
    action()
    after = settled()

    def rise(name, **labels):
        def total(samples):
            return sum(
                s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
            )

        return total(after) - total(before)

    return rise


def test_a_json_log_line(served, text, stream):
    answer = served.chat(text, stream=stream)
    line = served.gateway.log_line(answer)
    expected = {"method": "POST", "route": CHAT, "status": 200, "model": "tiny", "cache": "miss"}
    expected |= {"prompt_tokens": answer.counts[0], "completion_tokens": 3}
    assert expected.items() <= line.items()
    assert line["duration_ms"] > 0 and not line.get("error")


def test_a_failure_is_logged_by_its_code_even_under_a_200(served, text):
    assert served.gateway.log_line(served.chat(n=0))["error"] == "invalid_request"
    served.backend.play("half", Fault.ERROR)
    assert served.gateway.log_line(served.chat(text, stream=True))["error"] == "backend_error"


def test_a_plain_log_line(by_format, text):
    served = by_format["plain"].fresh()
    line = served.gateway.log_line(served.chat(text))
    assert all(part in line for part in ("POST", CHAT, "200", "tiny", "miss"))


@pytest.mark.parametrize("log_format", ["plain", "json"])
def test_one_line_per_request_and_nothing_private(by_format, log_format):
    served = by_format[log_format].fresh()
    gateway = served.gateway
    gateway.log_line(served.chat(n=0))
    start = len(gateway.stdout)
    served.backend.play("private answer")
    replies = [
        served.chat("private question", model="private\nmodel"),
        served.chat("private question", stream=True, stop="private stop"),
        served.chat("private question", temperature="private value"),
        served.chat("private question", response_format={"type": "regex", "value": "private"}),
        served.chat("private question", headers={"authorization": "Bearer private-key"}),
        gateway.http.get("/v1/models?api_key=private", headers=KEY),
        gateway.http.get("/a%0Aforged%20line", headers=KEY),
    ]
    for reply in replies:
        gateway.log_line(reply)
    lines = gateway.stdout[start:].splitlines()
    assert len(lines) == len(replies)
    assert "private" not in gateway.output and "secret-key" not in gateway.output
    if log_format == "json":
        assert len({json.loads(line)["request_id"] for line in lines}) == len(replies)


def test_requests_tokens_and_latency_are_counted(served, text):
    answers = []
    rise = growth(
        served, lambda: answers.extend([served.chat(text, stream=True), served.chat(n=0)])
    )
    assert rise("gateway_requests_total", route=CHAT, model="tiny", status="200") == 1
    assert rise("gateway_requests_total", route=CHAT, status="400") == 1
    assert rise("gateway_errors_total", code="invalid_request") == rise("gateway_errors_total") == 1
    assert rise("gateway_request_duration_seconds_count", route=CHAT) == 2
    assert rise("gateway_time_to_first_token_seconds_count", model="tiny") == 1
    assert rise("gateway_tokens_total", model="tiny", kind="prompt") == answers[0].counts[0]
    assert rise("gateway_tokens_total", model="tiny", kind="completion") == 3


def test_cache_results_are_counted(served, text):
    headers = [{}, {}, {}, {"x-use-cache": "0"}]
    rise = growth(served, lambda: [served.chat(text, headers=one) for one in headers])
    counts = [rise("gateway_cache_total", result=result) for result in ("miss", "hit", "bypass")]
    assert counts == [1, 2, 1]


@pytest.mark.parametrize(
    ("scripts", "fields", "kind"),
    [
        ([["a", "7"]], {"stop": "7"}, "stop_trimmed"),
        ([["a", special(FILENAME), "b"]], {}, "special_token_stripped"),
        ([["a<|im_end|>"]], {}, "special_token_stripped"),
        ([["a"], ["{}"]], {"response_format": {"type": "json_object"}}, "format_retried"),
    ],
)
def test_repairs_are_counted(served, text, scripts, fields, kind):
    served.backend.play_each(*scripts)
    rise = growth(served, lambda: served.chat(text, **fields))
    assert rise("gateway_repairs_total", model="tiny", kind=kind) == 1


def test_gauges(served, text):
    metric = served.gateway.metric
    served.backend.play("a", Gate())
    with served.open_stream(text) as reply:
        reply.read_text("a")
        assert metric("gateway_requests_in_flight") == 1
    eventually(lambda: metric("gateway_requests_in_flight") == 0)
    assert metric("gateway_replicas", model="tiny", state="healthy") == 1
    served.backend.stop()
    eventually(lambda: metric("gateway_replicas", model="tiny", state="unhealthy") == 1)
    assert metric("gateway_replicas", state="healthy") == 0


def test_invented_names_add_no_series(served):
    def series_after(names):
        for name in names:
            served.chat(model=name, max_tokens=1)
            served.gateway.http.get(f"/{name}", headers=KEY)
            served.gateway.http.get(f"/v1/models/{name}", headers=KEY)
        return {(s.name, *s.labels.values()) for s in served.gateway.samples()}

    series_after(["warm-up"])
    assert series_after(["invented"]) == series_after(f"invented-{index}" for index in range(100))
    assert "invented" not in served.gateway.http.get("/metrics").text
