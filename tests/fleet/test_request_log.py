"""The log line alone shows where a request's time went, in both formats."""

import ast
import re

import pytest

from tests.fleet.replicas import serve_models, several
from tests.support.backends.script import Fault, Gate, Pause
from tests.support.backends.sglang import SGLang

FIELD = re.compile(r"""(\w+)=('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\S+)""")
ATTEMPT = re.compile(r"(\w+)@(\S+?)\(([\d.]+)\+([\d.]+)ms\)")


@pytest.fixture(scope="module", params=["plain", "json"])
def models(request):
    listed = {
        "narrow": several(1, replica_concurrency=1),
        "hung": several(2, first_token_timeout=1),
        "pair": several(2),
        "counting": several(1, SGLang),
    }
    keys = [{"name": "team a", "key": "secret"}]
    with serve_models(listed, log_format=request.param, keys=keys) as served:
        for model in served.values():
            model.wait_for_healthy().headers = {"authorization": "Bearer secret"}
        yield served


def logged(served, answer):
    line = served.gateway.log_line(answer)
    if isinstance(line, dict):
        return line
    assert not FIELD.sub("", line).strip()
    fields = {
        name: ast.literal_eval(value) if re.fullmatch(r"""['"].*|[\d.]+""", value) else value
        for name, value in FIELD.findall(line)
    }
    attempts = [
        {"outcome": outcome, "replica": url, "start_ms": float(start), "duration_ms": float(took)}
        for outcome, url, start, took in ATTEMPT.findall(fields.get("attempts", ""))
    ]
    return fields | {"attempts": attempts}


def path(line):
    return [(one["replica"], one["outcome"]) for one in line["attempts"]]


def test_a_queue(models, background):
    served = models["narrow"]
    served.play_each([gate := Gate(), Pause(0.2), "first"], ["second"])
    background(served.chat, "First")
    gate.wait_until_reached()
    second = background(served.chat, stream=True)
    served.gateway.wait_for(lambda: served.metric("calls_waiting"), "a waiting call")
    gate.open()
    line = logged(served, second.result())
    assert path(line) == [(served.backend.url, "ok")]
    assert 200 <= line["queue_ms"] <= line["attempts"][0]["start_ms"] <= line["ttft_ms"]
    assert served.metric("queue_wait_seconds_sum") >= 0.2


def test_a_hung_replica(models):
    served = models["hung"]
    home = served.home_of()
    (other,) = set(served.replicas) - {home}
    home.play(Gate())
    line = logged(served, served.chat(stream=True))
    assert path(line) == [(home.url, "backend_timeout"), (other.url, "ok")]
    assert 990 <= line["attempts"][0]["duration_ms"] <= line["ttft_ms"]
    assert line["replica"] == other.url and line["queue_ms"] < 990


def test_a_failover(models):
    served = models["pair"]
    home = served.home_of()
    (other,) = set(served.replicas) - {home}
    home.play("Hel", Pause(0.3), Fault.ERROR)
    line = logged(served, served.chat(stream=True))
    assert path(line) == [(home.url, "backend_error"), (other.url, "ok")]
    broken, rest = line["attempts"]
    assert 300 <= broken["duration_ms"] <= rest["start_ms"] <= line["duration_ms"]
    assert line["ttft_ms"] <= rest["start_ms"]


def test_a_retried_format(models):
    served = models["pair"]
    served.play_each([Pause(0.2), "prose"], ["{}"])
    line = logged(served, served.chat(response_format={"type": "json_object"}))
    assert [outcome for _, outcome in path(line)] == ["format_violation", "ok"]
    assert line["attempts"][0]["duration_ms"] >= 200


def test_many_choices_make_a_short_line(models):
    served = models["pair"]
    served.forget()
    line = logged(served, served.chat(n=128))
    assert (len(line["attempts"]), line["attempts_omitted"]) == (16, 112)


@pytest.mark.parametrize(
    "user", ["ann", "a\ntime=1 caller=bob", 'it\'s "so"', "status=500", "\x1b[2J名\\", "x" * 9999]
)
def test_the_user_stays_text(models, user):
    served = models["pair"]
    served.forget()
    line = logged(served, served.chat(user=user))
    assert (line["user"], line["caller"], line["status"]) == (user[:128], "team a", 200)


def test_tokens_by_key_and_from_the_prefix_cache(models):
    served = models["counting"]
    served.backend.cached_tokens = 5
    answer = served.chat()
    assert logged(served, answer)["cached_tokens"] == 5
    prompt, completion = answer.counts
    for kind, count in {"prompt": prompt, "completion": completion}.items():
        assert served.metric("key_tokens_total", key="team a", kind=kind) == count
    assert served.metric("tokens_total") == prompt + completion
    hit, miss = (served.metric("prefix_cache_tokens_total", result=one) for one in ("hit", "miss"))
    assert (hit, miss) == (5, prompt - 5)
