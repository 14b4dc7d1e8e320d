"""An answer that breaks off goes on from another replica, as if nothing had happened."""

import random

import pytest

from tests.fleet.replicas import serve_models, several
from tests.support.backends.llamacpp import LlamaCpp
from tests.support.backends.script import Fault, Gate, Token
from tests.support.backends.tgi import Tgi
from tests.support.model import chatml, tiny_model

PROMPT = chatml(("user", "Hi"))
ENGINES = {
    "tgi": (Tgi, {}),
    "tgi-1.4": (lambda: Tgi("1.4.5"), {}),
    "llamacpp": (LlamaCpp, {}),
    "llamacpp-tokenizer": (LlamaCpp, {"tokenizer": str(tiny_model().folder)}),
}
BREAKS = [Fault.RESET, Fault.CLOSE, Fault.GARBAGE, Fault.ERROR, Fault.OVERLOADED]
EURO = [b"\xe2\x82", b"\xac"]
DIGITS = {"type": "regex", "value": "[0-9]+"}


@pytest.fixture(scope="module")
def models():
    listed = {
        name: several(3, engine, cache="deterministic", **own)
        for name, (engine, own) in ENGINES.items()
    }
    listed |= {"off": several(2, failover=False), "killed": several(2)}
    with serve_models(listed, health_interval=1) as served:
        yield {name: model.wait_for_healthy() for name, model in served.items()}


@pytest.fixture(params=ENGINES)
def served(models, request):
    """Each replica has just answered, so no breaker is open."""
    model = models[request.param]
    model.warm()
    return model


def play_model(served, pieces, breaks=()):
    """Like a greedy model, each call writes what follows its prompt. `breaks` are used up in
    order: each is how many tokens a call writes, and the fault that then ends it."""
    tokens = [Token(piece, -(place + 1) / 64) for place, piece in enumerate(pieces)]
    waiting = list(breaks)

    def script(call):
        written = call.prompt.partition("<|im_start|>assistant\n")[2].encode()
        starts = [b"".join(token.utf8 for token in tokens[:at]) for at in range(len(tokens) + 1)]
        rest = tokens[starts.index(written) :]
        if not waiting:
            return rest
        count, fault = waiting.pop(0)
        return [*rest[:count], fault]

    served.play_by(script)


def seen(answer):
    return answer.choices, answer.counts


@pytest.mark.parametrize("seed", range(3))
def test_a_break_anywhere_changes_nothing(served, seed):
    chance = random.Random(seed)
    words = [["Hello"], [" world"], [" la"], ["E"], ["N"], ["D"], ["<"], ["\n"], EURO]
    words.append([bytes([byte]) for byte in "😀".encode()])
    for _ in range(12):
        pieces = ["Hello", *(p for word in chance.choices(words, k=8) for p in word)]
        fields = {
            "stream": True,
            "logprobs": True,
            "top_logprobs": chance.choice([0, 2]),
            "stop": chance.choice([None, ["END", "€E"], ["ND", " la\n", "😀<"]]),
            "max_tokens": chance.choice([None, chance.randint(1, len(pieces) + 1)]),
        }
        play_model(served, pieces)
        expected = served.chat(**fields)
        breaks = [(chance.randint(0, len(pieces)), chance.choice(BREAKS))]
        play_model(served, pieces, breaks)
        assert seen(served.chat(**fields)) == seen(expected), (pieces, fields, breaks)


def test_a_killed_replica_is_replaced_in_mid_stream(models):
    served = models["killed"]
    home = served.home_of()
    served.play_each(["Hello", Gate()], [" world"])
    with served.open_stream(max_tokens=9) as stream:
        stream.read_text("Hello")
        home.stop()
        answer = stream.finish()
    assert answer.outcome == ("Hello world", "stop")
    (second,) = [replica.call for replica in served.replicas if replica is not home]
    assert (second.prompt, second.max_tokens) == (PROMPT + "Hello", 8)
    assert answer.counts == (len(home.call.prompt_ids), 3)
    assert served.metric("retries_total", kind="failover") == 1


@pytest.mark.parametrize(
    ("rest", "outcome"), [("D", ("Hello", "stop")), ("T", ("HelloENT la", "stop"))]
)
def test_text_held_for_a_stop_survives(served, stream, rest, outcome):
    play_model(served, ["Hello", "E", "N", rest, " la"], [(3, Fault.ERROR)])
    assert served.chat(stream=stream, stop="END").outcome == outcome
    assert len(served.calls) == 2


def test_a_character_that_was_cut_in_two_is_written_once(served):
    play_model(served, ["Hello", *EURO, *EURO], [(4, Fault.ERROR)])
    answer = served.chat(stream=True)
    assert (answer.text, answer.counts[1]) == ("Hello€€", 6)
    assert {call.prompt for call in served.calls} == {PROMPT, PROMPT + "Hello€"}


def test_the_token_limit_spans_both_replicas(served):
    play_model(served, [" la"] * 9, [(2, Fault.ERROR)])
    answer = served.chat(stream=True, max_tokens=5)
    assert (answer.outcome, answer.counts[1]) == ((" la" * 5, "length"), 5)


def test_two_breaks_are_survived_and_a_third_is_an_error_event(served):
    play_model(served, [" la"] * 5, [(1, Fault.ERROR)] * 2)
    assert served.chat(stream=True).text == " la" * 5
    served.warm()
    play_model(served, [" la"] * 5, [(1, Fault.ERROR)] * 3)
    answer = served.chat(stream=True)
    assert (answer.failure, answer.text_so_far) == ((200, "backend_error"), " la" * 3)


def test_each_choice_fails_over_alone(served):
    play_model(served, ["Hello", " world", " la"], [(1, Fault.ERROR), (2, Fault.CLOSE)])
    answer = served.chat(stream=True, n=3)
    assert [choice.text for choice in answer.choices] == ["Hello world la"] * 3
    assert answer.counts == (len(tiny_model().encode(PROMPT)), 12)
    assert len(served.calls) == 5


def test_sharers_and_the_cache_get_the_whole_answer(served):
    gate = Gate()
    served.play_each(["Hello", gate, Fault.RESET], [" world"])
    with served.open_stream(temperature=0) as first, served.open_stream(temperature=0) as second:
        first.read_text("Hello")
        second.read_text("Hello")
        gate.open()
        assert first.finish().text == second.finish().text == "Hello world"
    again = served.chat(temperature=0)
    assert (again.text, again.cache, again.counts[1]) == ("Hello world", "hit", 3)
    assert len(served.calls) == 2


def test_a_stream_under_a_grammar_gets_the_error_event(served):
    served.play_each(["1", Fault.ERROR], ["2"])
    answer = served.chat(stream=True, response_format=DIGITS)
    assert (answer.failure, answer.text_so_far) == ((200, "backend_error"), "1")
    assert len(served.calls) == 1


@pytest.mark.parametrize("stop", [None, list("abcde")], ids=["whole call", "streamed call"])
def test_an_unstreamed_answer_under_a_grammar_starts_again(served, stop):
    served.play_each(["1", Fault.ERROR], ["2", "3"])
    assert served.chat(response_format=DIGITS, stop=stop).text == "23"
    assert [call.prompt for call in served.calls] == [PROMPT, PROMPT]
    assert max(len(replica.calls) for replica in served.replicas) == 1


def test_failover_can_be_turned_off(models):
    served = models["off"]
    served.play_each(["Hello", Fault.ERROR], [" world"])
    assert served.chat(stream=True).failure == (200, "backend_error")
    assert len(served.calls) == 1
