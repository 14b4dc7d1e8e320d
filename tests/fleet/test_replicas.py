"""Routing, health, retries and fallback, through a real gateway."""

import pytest

from tests.fleet.replicas import Replicated, frozen, serve_models, several
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import Fault, Gate, Raw
from tests.support.backends.tgi import Tgi
from tests.support.gateway import run_gateway
from tests.support.served import OFFLINE, user

SYSTEM = {"role": "system", "content": "You are a careful assistant. " * 60}
IMPATIENT = {"health_timeout": 1, "health_interval": 0.1}


@pytest.fixture(scope="module")
def models():
    by_name = Tgi()
    by_name.url = by_name.url.replace("http://127.0.0.1", "dns+http://localhost")
    listed = {
        "routed": several(3),
        "by-name": ([by_name], {}),
        "killed": several(3, health_interval=60),
        "restarted": several(2),
        "breaker": several(2),
        "all-open": several(2, retries=0),
        "budget": several(1),
        "busy": several(2),
        "mixed": ([LlamaCpp("stray.gguf"), LlamaCpp(), LlamaCpp()], {}),
        "odd": several(2),
        "rolled": several(2, LlamaCpp),
        "frozen": several(2, **IMPATIENT),
        "hung": several(2, first_token_timeout=1, idle_timeout=1),
        "primary": several(1, fallback="spare", cache="all", retries=0, **IMPATIENT),
        "llama-primary": several(1, LlamaCpp, fallback="spare", retries=0),
        "spare": ([Tgi(context=200)], {"cache": "all"}),
    }
    with serve_models(listed) as served:
        yield served


@pytest.fixture
def routed(models):
    models["routed"].wait_for_healthy().forget()
    return models["routed"]


def test_two_gateways_keep_a_conversation_on_one_replica(routed):
    flags = [part for one in reversed(routed.replicas) for part in ("--backend", one.url)]
    with run_gateway(*flags, "--cache", "off", "--name", "routed", env=OFFLINE) as gateway:
        other = Replicated(gateway, routed.replicas, "routed").wait_for_healthy()
        for number in range(12):
            messages = [SYSTEM, user(f"Question {number}")]
            home = routed.home_of(messages=messages)
            messages += [{"role": "assistant", "content": "Hello world"}, user("And then?")]
            assert other.home_of(messages=messages) is home


def test_short_conversations_spread_out(routed):
    for number in range(90):
        routed.chat(f"Question {number}")
    assert min(len(replica.calls) for replica in routed.replicas) >= 10


def test_one_popular_conversation_overflows_to_the_other_replicas(routed, background):
    gate = routed.hold()
    answers = [background(routed.chat) for _ in range(24)]
    routed.wait_for_calls(24)
    gate.open()
    assert sorted(len(replica.calls) for replica in routed.replicas)[-1] <= 10
    assert {answer.result().text for answer in answers} == {"done"}


def test_a_dns_name_is_really_looked_up(models):
    served = models["by-name"]
    assert served.chat().text == "Hello world"
    assert served.backend.call.headers["host"] == f"localhost:{served.backend.port}"


@pytest.mark.parametrize("mistake", [Fault.INVALID, Raw(413), Raw(400, "no")])
def test_a_callers_mistake_is_neither_retried_nor_counted(routed, stream, mistake):
    home = routed.home_of()
    routed.play(mistake)
    for _ in range(5):
        assert routed.chat(stream=stream).status in (400, 413)
    assert len(home.calls) == len(routed.calls) == 5
    assert routed.home_of() is home


def test_a_client_that_leaves_is_not_counted(routed):
    home = routed.home_of()
    routed.hold()
    for count in range(1, 6):
        with routed.unread_chat():
            routed.wait_for_calls(count)
        home.calls[-1].wait_for_hang_up()
    assert routed.home_of() is home


def test_no_request_fails_between_a_crash_and_the_next_check(models, stream):
    served = models["killed"]
    for replica in served.replicas[:2]:
        replica.stop()
    for number in range(30):
        assert served.chat(f"Question {number}", stream=stream).text == "Hello world"


def test_a_conversation_returns_to_its_replica_after_a_restart(models):
    served = models["restarted"].wait_for_healthy()
    home = served.home_of()
    home.stop()
    served.wait_for_healthy(1)
    assert served.home_of() is not home
    assert served.metric("retries_total") == 0
    home.start()
    assert served.wait_for_healthy().home_of() is home


def test_a_breaker_opens_after_three_failures_and_closes_after_a_trial(models):
    served = models["breaker"].wait_for_healthy()
    home = served.home_of()
    home.play(Fault.ERROR)
    for _ in range(3):
        assert served.chat().text == "Hello world"
    assert len(home.calls) == 3
    assert served.home_of() is not home
    served.gateway.wait_for(lambda: served.home_of() is home, "the trial")
    assert served.home_of() is home


def test_with_every_breaker_open_a_request_still_tries_one(models):
    served = models["all-open"].wait_for_healthy()
    served.play(Fault.ERROR)
    for _ in range(8):
        assert served.chat().failure == (502, "backend_error")
    assert min(len(replica.calls) for replica in served.replicas) >= 3
    served.forget()
    assert served.chat().text == "Hello world"


def test_retries_of_a_failing_backend_run_out_of_budget(models, background):
    served = models["budget"]
    served.play(Fault.ERROR)
    for answer in [background(served.chat) for _ in range(50)]:
        assert answer.result().failure == (502, "backend_error")
    retries = len(served.calls) - 50
    assert 20 <= retries <= 20 + 50 / 5
    assert served.metric("retries_total", kind="retry") == retries


def test_a_busy_replica_is_passed_over_but_not_counted_as_broken(models, stream):
    served = models["busy"].wait_for_healthy()
    home = served.home_of()
    home.play(Fault.OVERLOADED)
    for _ in range(5):
        assert served.chat(stream=stream).text == "Hello world"
    assert len(home.calls) == 5


def test_a_replica_that_serves_another_model_gets_no_requests(models):
    served = models["mixed"].wait_for_healthy(2)
    stray, first, _ = served.replicas
    for number in range(10):
        assert served.home_of(f"Question {number}") is not stray
    first.stop()
    served.wait_for_healthy(1)
    for number in range(10):
        assert served.home_of(f"Question {number}") is not stray
    assert f"{stray.url} gets no requests" in served.gateway.stderr


def test_a_replica_that_describes_itself_wrongly_is_unhealthy(models):
    served = models["odd"].wait_for_healthy()
    served.backend.info = {"max_stop_sequences": []}
    assert served.wait_for_healthy(1).home_of() is not served.backend


def test_an_answer_is_never_continued_by_another_model(models):
    served = models["rolled"].wait_for_healthy()
    new, old = served.replicas
    text = next(text for text in map(str, range(99)) if served.home_of(text) is old)
    old.play("Hel", Gate())
    with served.open_stream(text) as stream:
        stream.read_text("Hel")
        new.file = "new.gguf"
        served.wait_for_healthy(1)
        old.stop()
        assert stream.finish().failure == (200, "backend_error")
    assert not new.calls
    assert served.home_of(text) is new


def test_calls_leave_a_frozen_replica(models, background):
    served = models["frozen"].wait_for_healthy()
    home = served.home_of()
    home.play("Hel", Gate())
    (other,) = set(served.replicas) - {home}
    other.play_by(lambda call: ["lo"] if call.prompt.endswith("Hel") else ["Hel", "lo"])
    with served.open_stream() as begun:
        begun.read_text("Hel")
        with frozen(home):
            late = [background(served.chat, stream=stream) for stream in (False, True)]
            assert begun.finish().outcome == ("Hello", "stop")
            assert [answer.result().text for answer in late] == ["Hello", "Hello"]
            served.wait_for_healthy(1)


def test_a_replica_that_misses_checks_but_still_writes_keeps_its_calls(models, background):
    served = models["frozen"].wait_for_healthy()
    home = served.home_of()
    gate = Gate(pings=True)
    home.play(gate, "mine")
    answers = [background(served.chat, stream=stream) for stream in (False, True)]
    served.wait_for_calls(2)
    answer_checks = home.handle

    async def ignore(exchange):
        pass

    home.handle = ignore
    served.wait_for_healthy(1)
    home.handle = answer_checks
    gate.open()
    assert [answer.result().text for answer in answers] == ["mine", "mine"]


@pytest.mark.parametrize("before", [(), ("Hel",)])
def test_a_stream_leaves_a_replica_that_passes_checks_but_writes_nothing(models, before):
    served = models["hung"].wait_for_healthy()
    served.play_each([*before, Gate(pings=True)], ["lo"])
    assert served.chat(stream=True).text == "".join(before) + "lo"


@pytest.fixture
def primary(models):
    models["spare"].forget()
    models["spare"].play("Spare")
    models["primary"].wait_for_healthy().forget()
    return models["primary"]


def test_a_fallback_is_named_and_never_cached(primary, models, stream):
    text = f"Fall back {stream}"
    primary.play(Fault.OVERLOADED)
    for _ in range(2):
        answer = primary.chat(text, stream=stream)
        assert (answer.text, answer.cache) == ("Spare", "bypass")
        assert {record["model"] for record in answer.records} == {"spare"}
    primary.forget()
    answer = primary.chat(text, stream=stream)
    assert (answer.text, answer.cache) == ("Hello world", "miss")
    assert "x-gateway-fallback" not in answer.headers
    assert models["spare"].chat(text).cache == "miss"


def test_a_fallback_is_named_on_tgis_routes(primary):
    primary.play(Fault.OVERLOADED)
    reply = primary.gateway.http.post("/models/primary/generate", json={"inputs": "Hi"})
    assert reply.json()["generated_text"] == "Spare"
    assert reply.headers["x-gateway-fallback"] == "spare"


def test_a_frozen_model_falls_back(primary):
    with frozen(primary.backend):
        assert primary.chat("Frozen").text == "Spare"


def test_a_fallback_never_finishes_an_answer_or_hides_a_mistake(primary, models):
    primary.play("Hel", Fault.ERROR)
    assert primary.chat("Broken", stream=True).failure == (200, "backend_error")
    primary.play(Fault.INVALID)
    assert primary.chat("Invalid").status == 400
    assert not models["spare"].calls


def test_an_unstreamed_answer_falls_back_even_after_some_text(primary, models):
    served = models["llama-primary"]
    served.play("Hel", Fault.ERROR)
    assert served.chat(stop="END").text == "Spare"
    assert served.backend.call.stream


def test_a_request_that_does_not_suit_the_fallback_gets_the_first_error(primary, models):
    primary.play(Fault.OVERLOADED)
    assert primary.complete([40, 41]).failure == (429, "overloaded")
    assert primary.chat("Long " * 100).failure == (429, "overloaded")
    assert not models["spare"].calls
