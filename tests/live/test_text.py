"""Text arrives whole and once: long, multi-byte, and from SentencePiece."""

import openai
import pytest

from tests.live.probe_model import CHINESE


def test_a_stream_says_what_a_whole_reply_does(engine):
    whole, streamed = (engine.chat("Name a colour.", how, max_tokens=12) for how in (False, True))
    assert whole.outcome == streamed.outcome
    assert whole.usage.total_tokens == streamed.usage.total_tokens


def test_the_limit_is_exact(engine, stream):
    reply = engine.complete("1, 2, 3, count", stream, max_tokens=3)
    assert (reply.finish, reply.usage.completion_tokens) == ("length", 3)


@pytest.mark.parametrize("limit", [13, 14, 15])
def test_a_limit_inside_a_character_leaves_whole_ones(engine, stream, limit):
    reply = engine.complete(CHINESE * 6, stream, max_tokens=limit)
    assert len(reply.text) >= len(CHINESE) and (CHINESE * 9).startswith(reply.text)
    assert (reply.finish, reply.usage.completion_tokens) == ("length", limit)


def expect_chinese_once(engine, stream):
    """Any model goes on repeating a sentence. One that starts again breaks the rhythm."""
    prompt = CHINESE * 12
    limit = min(3000, engine.info["max_total_tokens"] - 200)
    reply = engine.complete(prompt, stream, max_tokens=limit)
    assert reply.text == (CHINESE * limit)[: len(reply.text)]
    assert (reply.finish, reply.usage.completion_tokens) == ("length", limit)
    count = engine.gateway.http.post("/tokenize", json={"prompt": prompt + reply.text})
    assert reply.usage.total_tokens - count.json()["count"] in (0, 1, 2)  # of a cut character


@pytest.mark.unrecorded(but_on="tgi-probe")
def test_a_long_answer_comes_once(engine):
    expect_chinese_once(engine, stream=False)


@pytest.mark.unrecorded
def test_a_long_stream_comes_once(probe):
    expect_chinese_once(probe, stream=True)


def test_a_prompt_past_the_context_is_refused(engine):
    with pytest.raises(openai.BadRequestError) as refusal:
        engine.complete("count", max_tokens=engine.info["max_total_tokens"] + 1)
    assert refusal.value.code == "context_length_exceeded"


SAYINGS = {
    "count": " one two three four five",  # the first word keeps its space
    "dice": "🎲 ok",
    "broken": "a\ufffd",  # the model really wrote that character
    "leak": " left right",  # with a special token between them
}


@pytest.mark.parametrize("prompt", SAYINGS)
def test_sentencepiece_text(probe, stream, prompt):
    assert probe.complete(prompt, stream).outcome == (SAYINGS[prompt], "stop")


def test_the_model_sees_one_bos(probe):
    # BOS, then "▁[INST]▁Hi▁[/INST]" letter by letter. Tokenizers differ on the first "▁".
    assert probe.chat("Hi").usage.prompt_tokens in (18, 19)
    assert probe.complete("count").usage.prompt_tokens == 2


def test_a_stop_inside_a_token(probe, stream):
    assert probe.complete("count", stream, stop="hre").outcome == (" one two t", "stop")


def test_an_empty_answer_is_refused(probe, stream):
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        probe.complete("x", stream)
    assert refusal.value.code == "empty_output"
