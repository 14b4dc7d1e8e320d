"""Every request that was recorded from a real client is served, over every engine."""

import json
import re

import pytest

from tests.support.answers import strict_json
from tests.support.backends.engines import every_engine
from tests.support.model import TOKEN_IDS, tiny_model
from tests.support.served import CHAT, COMPLETIONS, PLAIN, serve_many
from tests.support.shared_data import json_lines, shared_file

RESPONSES = "/v1/responses"
PERSON = {"name": "Ada", "age": 36, "homes": []}
MATCHES = {".+?\n\nCode:+?": "Plan\n\nCode:", "[0-9]+": "8"}
CAN_SCORE = ("vllm", "sglang")


@pytest.fixture(scope="module")
def rows():
    return json_lines(shared_file("client-requests.jsonl"))


@pytest.fixture(scope="module")
def fleet(rows):
    with serve_many(every_engine(settings={"tokenizer": str(tiny_model().folder)}), **PLAIN) as one:
        yield one


def format_of(body):
    grammar, text = body.get("parameters", {}).get("grammar"), body.get("text", {})
    return body.get("response_format") or grammar or text.get("format")


def fitting_object(schema):
    return PERSON if "homes" in json.dumps(schema) else {"city": "Oslo"}


def fitting_text(body):
    """What a model would write, under the request's format if it has one."""
    format = format_of(body)
    if not format:
        return "Eight"
    if format["type"] == "regex":
        return MATCHES[format["value"]]
    return json.dumps(fitting_object(format))


def in_the_tiny_vocabulary(body):
    """The recorded token ids are a real model's. Each becomes a digit."""
    prompt = body.get("prompt")
    if not (prompt and isinstance(prompt[0], list)):
        return body
    return body | {"prompt": [[TOKEN_IDS[b"%d" % (id % 10)] for id in ids] for ids in prompt]}


def send(served, row, body):
    path = f"/models/{served.name}{row['path']}"
    return served.gateway.http.request(row["method"], path, json=body, headers=row["headers"])


def check_choices(served, row, body):
    text = fitting_text(body)
    served.backend.play(text)
    answer = served.post(f"/models/{served.name}{row['path']}", body, row["headers"])
    prompts = len(body["prompt"]) if isinstance(body.get("prompt"), list) else 1
    expected = [(text, "stop")] * prompts * (body.get("n") or 1)
    assert [(choice.text, choice.finish) for choice in answer.choices] == expected


def check_scores(served, row, body):
    reply = send(served, row, body)
    if served.backend.dialect not in CAN_SCORE:
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_parameter")
        return
    prompt = body["prompt"]
    prompts = [served.backend.model.encode(prompt)] if isinstance(prompt, str) else prompt
    for ids, choice in zip(prompts, reply.json()["choices"], strict=True):
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (first, len(scores)) == (None, len(ids))
        assert all(score < 0 for score in scores) and all(choice["logprobs"]["top_logprobs"][1:])


def records(reply, body):
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        return [reply.json()]
    return [strict_json(one) for one in re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)]


def check_call(served, row, body):
    function = body["tools"][-1].get("function", body["tools"][-1])
    call = {"name": function["name"], "arguments": fitting_object(function)}
    served.backend.play_by(
        lambda sent: [
            json.dumps(call) if sent.grammar else f"<tool_call>{json.dumps(call)}</tool_call>"
        ]
    )
    every = records(send(served, row, body), body)
    if row["path"] == RESPONSES:
        parts = every[-1].get("response", every[-1])["output"]
    else:
        choices = [choice for record in every for choice in record["choices"]]
        assert choices[-1]["finish_reason"] == "tool_calls"
        messages = [choice.get("message", choice.get("delta")) for choice in choices]
        parts = [one["function"] for message in messages for one in message.get("tool_calls", ())]
    arguments = json.loads("".join(part.get("arguments", "") for part in parts))
    assert {"name": parts[0]["name"], "arguments": arguments} == call


def check_response(served, row, body):
    text = fitting_text(body)
    served.backend.play(text)
    last = records(send(served, row, body), body)[-1]
    response = last.get("response", last)
    (message,) = response["output"]
    assert (response["status"], message["content"][0]["text"]) == ("completed", text)


def check_tgi_reply(served, row, body):
    text = fitting_text(body)
    served.backend.play(text)
    last = records(send(served, row, body), body)[-1]
    assert (last if body.get("stream") else last[0])["generated_text"] == text


def check_lookup(served, row, body):
    reply = send(served, row, body).json()
    if row["path"] == "/tokenize":
        assert reply["tokens"] == served.backend.model.encode(body["prompt"])
    elif row["path"] == "/tokenizer_info":
        assert reply["eos_token"]
    else:
        assert served.name in [model["id"] for model in reply["data"]]


CHECKS = {
    RESPONSES: check_response,
    **dict.fromkeys((CHAT, COMPLETIONS), check_choices),
    **dict.fromkeys(("/", "/v1"), check_tgi_reply),
    **dict.fromkeys(("/v1/models", "/tokenize", "/tokenizer_info"), check_lookup),
}


def test_every_recorded_request_is_served(fleet, engine, rows, subtests):
    served = fleet[engine]
    assert rows
    for row in rows:
        with subtests.test(f"{row['client']}: {row['scenario']}"):
            body = row["body"] and in_the_tiny_vocabulary(row["body"])
            format = format_of(body or {})
            if format and format["type"] == "regex" and not served.backend.takes_regex:
                assert send(served, row, body).status_code == 400
            elif body and body.get("echo"):
                check_scores(served, row, body)
            elif body and body.get("tools"):
                check_call(served, row, body)
            else:
                CHECKS[row["path"]](served, row, body)
