"""What goes wrong on a bare engine does not through the gateway."""

import json
import re

import openai
import pytest

from tests.live.engine import TOKEN
from tests.support.commands import run_command

QUESTION = "What is 4*2 ?"


def test_a_question_gets_an_answer_that_ends(chat_model, stream):
    reply = chat_model.chat(QUESTION, stream, max_tokens=200)
    assert "8" in reply.text and reply.finish == "stop"


def test_two_clients_get_the_same_answer(engine):
    parameters = {"max_new_tokens": 6}
    theirs = engine.gateway.http.post(
        "/generate", json={"inputs": "1, 2, 3, count", "parameters": parameters}, timeout=600
    )
    assert theirs.json()["generated_text"] == engine.complete("1, 2, 3, count", max_tokens=6).text


def test_an_open_ended_regex_is_matched_or_refused(engine):
    engine.needs("regex")
    pattern = ".+?\n\nCode:+?"
    try:
        reply = engine.chat(
            "Say ok.", max_tokens=12, response_format={"type": "regex", "value": pattern}
        )
    except openai.UnprocessableEntityError as error:
        assert error.code == "format_violation"
    else:
        assert re.fullmatch(pattern, reply.text)


def test_a_stop_is_trimmed(chat_model, stream):
    reply = chat_model.complete("1, 2, 3, 4,", stream, stop=["7"], max_tokens=20)
    assert reply.outcome == (" 5, 6, ", "stop")


def test_no_end_marker_is_left(engine, stream):
    reply = engine.chat("Say hi.", stream, max_tokens=200)
    assert reply.text.strip() and reply.finish == "stop"
    assert not re.search(r"<\|\w+\|>|</s>", reply.text)


def test_a_harness_finds_its_fields_and_may_send_nulls(engine):
    assert engine.info["model_dtype"] and engine.info["model_sha"]
    nulls = dict.fromkeys(["do_sample", "stop", "details", "top_p", "watermark"])
    body = {"inputs": "1, 2, count", "parameters": nulls | {"max_new_tokens": 2}}
    reply = engine.gateway.http.post("/generate", json=body, timeout=600)
    assert reply.status_code == 200 and json.loads(reply.text)["generated_text"]


@pytest.mark.parametrize("temperature", [1e-4, 1e-40])
def test_a_tiny_temperature_is_greedy(engine, temperature):
    reply = engine.chat(QUESTION, max_tokens=4, temperature=temperature)
    assert reply.text == engine.chat(QUESTION, max_tokens=4).text


@pytest.mark.unrecorded
def test_doctor_finds_the_engine_usable(engine):
    known = ("--tokenizer", "--backend-model", "--dialect")
    pairs = zip(engine.flags[::2], engine.flags[1::2], strict=False)
    flags = [part for pair in pairs if pair[0] in known for part in pair]
    done = run_command("doctor", engine.url, *flags, env=TOKEN)
    print(done.stdout)
    assert done.exit_code == 0 and f"Dialect:  {engine.dialect.name}" in done.stdout
