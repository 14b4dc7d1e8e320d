"""Recorded traffic, replayed: real engines' output and real clients' requests."""

import json
from pathlib import Path

import pytest

from tests.support.backends.script import Raw
from tests.support.backends.tgi import Tgi
from tests.support.model import CHATML
from tests.support.served import PLAIN, serve_many
from tests.support.shared_data import json_lines, shared_file

DATA = Path(__file__).parents[1] / "data"
TGI_SHARD = {row["name"]: row for row in json_lines(DATA / "tgi-shard.jsonl")}
CLIENT_REQUESTS = json_lines(DATA / "client-requests.jsonl")
CAPITAL = "The capital of France is Paris."


@pytest.fixture(scope="module")
def fleet():
    # The recorded ids are other models', so this gateway must have no tokenizer.
    models = {"tgi": (Tgi(info={"model_id": "/data/model"}), {"chat_template": CHATML})}
    with serve_many(models, **PLAIN) as fleet:
        yield fleet


def tgi_reply(tokens, text, finish, stream):
    """Wraps a shard's tokens as the router would."""
    tokens = [t | {"logprob": None if t["logprob"] == "nan" else t["logprob"]} for t in tokens]
    details = {"finish_reason": finish, "generated_tokens": len(tokens), "seed": None}
    if not stream:
        body = {"generated_text": text, "details": details | {"prefill": [], "tokens": tokens}}
        return Raw(
            200, json.dumps(body), {"content-type": "application/json", "x-prompt-tokens": 2}
        )
    events = [{"token": token, "generated_text": None, "details": None} for token in tokens]
    events[-1] |= {"generated_text": text, "details": details | {"input_length": 2}}
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return Raw(200, body, {"content-type": "text/event-stream"})


def result(answer):
    return answer.error["code"] if answer.error else answer.outcome


def test_tgis_snapshots_come_through_whole(fleet, stream):
    served, refused = fleet["tgi"], 0
    for row in json_lines(shared_file("tgi-snapshots.jsonl")):
        tokens = row["tokens"]
        served.backend.play(tgi_reply(tokens, row["generated_text"], row["finish_reason"], stream))
        answer = served.complete(max_tokens=len(tokens), stream=stream)
        if any(token["logprob"] is None for token in tokens):
            refused += 1
            assert result(answer) == "nan_output", row["name"]
            continue
        text = "".join(token["text"] for token in tokens if not token["special"])
        assert (answer.text, answer.counts[1]) == (text, len(tokens)), row["name"]
        if not tokens[-1]["special"]:
            assert answer.choice.finish == (
                "length" if row["finish_reason"] == "length" else "stop"
            )
    assert refused == 6


SHARD_RESULTS = {
    "cjk": ("龘龘。你好", "length"),
    "emoji_cut_2": (" Hi", "length"),
    "emoji_cut_3": (" Hi 😀", "length"),
    "emoji_cut_4": (" Hi 😀", "length"),
    "empty_output": "empty_output",
    "grammar_regex": ("Paris, 211", "stop"),
    "grammar_regex_open_ended": "format_violation",
    "greedy_eos": (CAPITAL, "stop"),
    "length": ("The capital of", "length"),
    "length_on_eos_token": (CAPITAL, "stop"),
    "stop_7": (" 5, 6, ", "stop"),
    "stop_7_on_last_token": (" 5, 6, ", "stop"),
    "stop_across_tokens": (" 5, ", "stop"),
    "stop_before_newline": ("", "stop"),
    "stop_first_token": ("", "stop"),
    "stop_im_end": (CAPITAL, "stop"),
    "stop_mid_token_missed": ("The capital of France is ", "stop"),
    "stop_token_suffix": ("The capital of France is Pa", "stop"),
    "stop_trailing_space_missed": ("The ", "stop"),
    "temperature_1e-40": "nan_output",
    "temperature_1e-40_stop_special": "nan_output",
}


@pytest.mark.parametrize("name", SHARD_RESULTS)
def test_tgi_shard_output(fleet, stream, name):
    asked, output = TGI_SHARD[name]["request"], TGI_SHARD[name]["result"]
    finish = output["finish_reason"].removeprefix("FINISH_REASON_").lower()
    served = fleet["tgi"]
    served.backend.play(tgi_reply(output["tokens"], output["generated_text"], finish, stream))
    pattern = asked["parameters"].get("grammar")
    answer = served.complete(
        max_tokens=asked["max_new_tokens"],
        stop=asked["stop_sequences"],
        response_format=pattern and {"type": "regex", "value": pattern},
        stream=stream,
    )
    assert result(answer) == SHARD_RESULTS[name]


def test_what_real_clients_send_is_served(served):
    person = json.dumps({"name": "Ada", "age": 36, "homes": [], "city": "Oslo"})
    for row in CLIENT_REQUESTS:
        wanted = json.dumps(row["body"].get("response_format"))
        if '"regex"' in wanted and not served.backend.takes_regex:
            continue
        text = person.replace(', "city": "Oslo"', "") if "homes" in wanted else person
        text = "Plan\n\nCode:" if '"regex"' in wanted else text
        served.backend.play(text)
        answer = served.post(row["path"], row["body"] | {"model": served.name}, row["headers"])
        assert {choice.text for choice in answer.choices} == {text}, row["scenario"]
