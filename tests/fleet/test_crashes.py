"""A request that kills replicas, or fails on all of them, harms nobody else."""

import asyncio
import threading
import time

import pytest

from tests.fleet.replicas import frozen, serve_models
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import Fault, Gate, Pause
from tests.support.backends.tgi import Tgi

BARRED = (503, "backend_unavailable")
SLOW_ANSWER = [step for _ in range(40) for step in (" la", Pause(0.05))]


class Mortal:
    """Dies of a prompt with "POISON" in it, in the way that the word after it names."""

    dead = False

    async def handle(self, exchange):
        if b"POISON-tokenizer" in exchange.body:
            await self._die(0)
        await super().handle(exchange)

    async def generate(self, call, tokens, exchange):
        if "POISON-late" in call.prompt:
            await self._die(1.5)
        elif (
            "POISON-lingering" in call.prompt
        ):  # its server fails the call, and ends a little later
            self._stop_in(0.3)
            self.play(Fault.ERROR)
            tokens = self.tokens_for(call, exchange)
        elif "POISON-midway" in call.prompt:
            self._stop_in(0.1)
            tokens._steps = iter(["Hello", " world", Gate()])
        elif "POISON" in call.prompt:
            await self._die(0)
        await super().generate(call, tokens, exchange)

    async def _die(self, seconds):
        self._stop_in(seconds)
        await asyncio.Future()

    def _stop_in(self, seconds):
        if not self.dead:
            self.dead = True
            self.dying = threading.Timer(seconds, self.stop)
            self.dying.start()

    def revive(self):
        if self.dead:
            self.dying.join()
        self.dead = False
        self.start()


class MortalTgi(Mortal, Tgi):
    pass


class MortalLlamaCpp(Mortal, LlamaCpp):
    pass


def mortal(count, engine=MortalTgi, **settings):
    return [engine() for _ in range(count)], settings


@pytest.fixture(scope="module")
def models():
    listed = {
        "six": mortal(6, fallback="spare"),
        "two": mortal(2, fallback="spare"),
        "unretried": mortal(4, retries=0),
        "tokenizing": mortal(4, MortalLlamaCpp),
        "freezing": mortal(3, health_timeout=1),
        "spare": mortal(1),
    }
    keys = [{"name": name, "key": name} for name in ("ann", "bob")]
    with serve_models(listed, keys=keys, log_format="json", health_interval=0.5) as served:
        yield served


def key(name):
    return {"authorization": f"Bearer {name}"}


@pytest.fixture
def well(models):
    def well(name):
        for served in (models["spare"], models[name]):
            served.headers = key("ann")
            for replica in served.replicas:
                replica.revive()
            served.wait_for_healthy().forget()
        served.warm()
        return served

    return well


@pytest.fixture
def poison(request):
    return f"POISON in {request.node.name}"


def deaths(*models):
    return sum(replica.dead for served in models for replica in served.replicas)


def test_ten_tries_kill_two_of_six_and_those_beside_them_are_answered(
    well, models, background, poison
):
    served = well("six")
    served.play(*SLOW_ANSWER)
    beside = [
        background(served.chat, f"Question {number}", stream=number % 2 == 0, max_tokens=40)
        for number in range(48)
    ]
    served.wait_for_calls(48)
    refusals = [served.chat(poison, stream=number % 2 == 1) for number in range(10)]
    assert {answer.failure for answer in refusals} == {BARRED}
    assert all(0 < int(answer.headers["retry-after"]) <= 60 for answer in refusals)
    answers = [answer.result() for answer in beside]
    assert {answer.text for answer in answers} == {" la" * 40}
    assert deaths(served) == 2 and not models["spare"].calls
    lines = [served.gateway.log_line(answer) for answer in (refusals[0], refusals[1], *answers)]
    killer, repeat, *others = [[one["outcome"] for one in line["attempts"]] for line in lines]
    assert (killer, repeat) == (["died", "died"], [])
    assert ["died", "ok"] in others
    assert "of the key 'ann' was running at the deaths of" in served.gateway.stderr


def test_those_that_were_beside_it_twice_are_answered(well, background, poison):
    """With only one other replica, everyone meets again there, and then goes to the fallback."""
    served = well("two")
    served.hold()
    beside = [background(served.chat, f"Question {number}") for number in range(6)]
    served.wait_for_calls(6)
    assert served.chat(poison).failure == BARRED
    assert {answer.result().text for answer in beside} == {"Hello world"}
    lines = [served.gateway.log_line(answer.result()) for answer in beside]
    assert 2 in [[one["outcome"] for one in line["attempts"]].count("died") for line in lines]


@pytest.mark.parametrize("manner", ["late", "lingering", "midway"])
def test_any_manner_of_death(well, models, background, stream, manner):
    served = well("six")
    served.play(*SLOW_ANSWER)
    beside = [background(served.chat, f"Question {n}", max_tokens=40) for n in range(18)]
    served.wait_for_calls(18)
    for _ in range(3):
        answer = served.chat(f"POISON-{manner} {stream}", stream=stream)
        assert answer.failure[1] == "backend_unavailable"
    assert {answer.result().text for answer in beside} == {" la" * 40}
    assert deaths(served, models["spare"]) == 2


@pytest.mark.parametrize("shape", ["choices", "prompts", "repeats"])
def test_many_calls_at_once_kill_two(well, models, background, poison, shape):
    served = well("six")
    if shape == "choices":
        answers = [served.chat(poison, n=16)]
    elif shape == "prompts":
        answers = [served.complete([f"{poison} {number}" for number in range(16)])]
    else:
        late = poison.replace("POISON", "POISON-midway")
        answers = [one.result() for one in [background(served.chat, late) for _ in range(10)]]
    assert {answer.failure for answer in answers} == {BARRED}
    assert deaths(served, models["spare"]) == 2


def test_deaths_add_up_over_repeats(well, poison):
    served = well("unretried")
    served.gateway.wait_for(lambda: "Two backend" in served.chat(poison).error["message"], "a bar")
    assert deaths(served) == 2


def test_only_the_same_request_of_the_same_key_is_barred(well, poison):
    served = well("six")
    assert served.chat(poison).failure == BARRED
    well("six")
    for replica in served.replicas:
        replica.generate = super(Mortal, replica).generate  # the engine has been mended
    try:
        assert served.chat(poison, user="another").failure == BARRED
        assert served.chat(poison, max_tokens=9).text == "Hello world"
        assert served.chat(poison, headers=key("bob")).text == "Hello world"
    finally:
        for replica in served.replicas:
            del replica.generate


def test_a_text_that_kills_the_tokenizer(well):
    served = well("tokenizing")
    assert {served.chat("POISON-tokenizer").failure for _ in range(5)} == {BARRED}
    assert deaths(served) == 2


def test_replicas_that_die_one_soon_after_another_bar_nobody(well, background):
    served = well("six")
    served.play(*SLOW_ANSWER)
    running = [background(served.chat, f"Question {n}", max_tokens=40, n=2) for n in range(24)]
    served.wait_for_calls(48)
    for replica in served.replicas[:3]:
        replica.stop()
        time.sleep(0.02)
    assert {one.text for answer in running for one in answer.result().choices} == {" la" * 40}


def test_a_freeze_and_then_a_crash_bar_nobody(well, background):
    served = well("freezing")
    gate = served.hold()
    answer = background(served.chat)
    served.wait_for_calls(1)
    (first,) = [replica for replica in served.replicas if replica.calls]
    with frozen(first):
        served.wait_for_calls(2)
        (second,) = [one for one in served.replicas if one.calls and one is not first]
        second.stop()
        served.wait_for_calls(3)
        gate.open()
        assert answer.result().text == "done"


def test_a_connection_that_has_only_expired_costs_no_retry(well):
    served = well("unretried")
    served.play_each([Fault.RESET], ["fine"])
    assert served.chat().text == "fine"
    assert sorted(len(replica.calls) for replica in served.replicas) == [0, 0, 0, 2]


@pytest.mark.parametrize("name", ["six", "unretried"])
def test_a_keys_failing_requests_close_no_replica_to_others(well, background, name):
    served = well(name)
    served.headers = key("bob")
    homes = {text: served.home_of(text) for text in map(str, range(12))}
    served.play(Fault.ERROR)
    failing = [
        background(served.chat, f"Bad {number % 4}", n=16, headers=key("ann"), logit_bias={})
        for number in range(12)
    ]
    for answer in failing:
        answer.result()
    assert len(served.calls) >= 12
    assert {text: served.home_of(text) for text in homes} == homes
    assert served.metric("replicas", state="healthy") == len(served.replicas)
