"""Logprobs, scoring, seeds, usage, and the engines' own fields."""

import math

import pytest

PROMPT = "1, 2, 3, count"


def test_logprobs_spell_the_answer(engine, stream):
    reply = engine.complete(PROMPT, stream, max_tokens=4, logprobs=2)
    assert "".join(token for token, _, _ in reply.logprobs) == reply.text
    for token, logprob, top in reply.logprobs:
        assert top[token] == logprob == max(top.values())
        assert len(top) == 2 and sum(map(math.exp, top.values())) < 1.001


def test_a_stream_has_the_logprobs_of_a_whole_reply(engine):
    whole, streamed = (
        engine.complete("🎲 ok 🎲 ok 🎲 ok dice", how, max_tokens=7, logprobs=1).logprobs
        for how in (False, True)
    )
    assert [entry[0] for entry in whole] == [entry[0] for entry in streamed]
    assert [entry[1] for entry in whole] == pytest.approx([one[1] for one in streamed], abs=0.1)


def test_alternatives_keep_their_space(probe, stream):
    ((token, logprob, top),) = probe.complete("count", stream, max_tokens=1, logprobs=4).logprobs
    assert token == " one" and logprob == pytest.approx(0, abs=0.01)
    expected = {" one": 0, "}": -8, " other": -9, " word": -10}
    assert top == pytest.approx(expected, abs=0.1)


def test_a_prompt_is_scored_as_it_was_generated(engine):
    engine.needs("prompt_logprobs")
    written = engine.complete(PROMPT, max_tokens=3, logprobs=0)
    scored = engine.complete(PROMPT + written.text, max_tokens=0, logprobs=0, echo=True)
    assert scored.text == PROMPT + written.text and scored.logprobs[0][1] is None
    expected = [logprob for _, logprob, _ in written.logprobs]
    assert [one[1] for one in scored.logprobs[-3:]] == pytest.approx(expected, abs=0.1)


def test_a_seed_repeats_and_another_differs(chat_model):
    def sample(seed):
        return chat_model.complete("Once upon", max_tokens=12, temperature=1.5, seed=seed).text

    sample(7)  # the engine's prefix cache shifts the logits a little, so it is filled first
    assert sample(7) == sample(7) != sample(8)


def test_cached_tokens_are_the_engines(engine, stream):
    prompt = "The same long opening. " * 30 + PROMPT
    usage = [engine.complete(prompt, stream, max_tokens=1).usage for _ in range(2)][-1]
    if usage.prompt_tokens_details is None:
        pytest.skip("this server does not count its prefix cache's hits")
    assert 0 < usage.prompt_tokens_details.cached_tokens <= usage.prompt_tokens


@pytest.mark.parametrize("field", ["ignore_eos", "min_tokens"])
def test_an_answer_can_be_made_to_go_on(probe, stream, field):
    wanted = {"ignore_eos": True, "min_tokens": 9}[field]
    reply = probe.complete("count", stream, max_tokens=9, extra_body={field: wanted})
    assert reply.text.startswith(" one two three four five") and "</s>" not in reply.text
    went_on = (reply.finish, reply.usage.completion_tokens) == ("length", 9)
    assert went_on is (field not in reply.ignored)
