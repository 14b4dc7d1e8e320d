"""Mutated requests and mutated backend replies never give a 500. FUZZ_ROUNDS makes runs longer."""

import copy
import json
import os
import random
import re
from pathlib import Path

import pytest

from tests.support.backends.engines import ENGINES, every_engine
from tests.support.backends.server import Exchange
from tests.support.served import CHAT, COMPLETIONS, PLAIN, serve_many, user

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
LINES = (Path(__file__).parents[1] / "data/client-requests.jsonl").read_text().splitlines()
REQUESTS = [(one["path"], one["body"]) for one in map(json.loads, LINES)] + [
    ("/generate", {"inputs": "Hi", "parameters": {"details": True, "truncate": 1, "stop": ["x"]}}),
    (
        "/generate_stream",
        {"inputs": "Hi", "parameters": {"grammar": {"type": "json", "value": {}}}},
    ),
    ("/v1/responses", {"input": [user("Hi")], "instructions": "Be brief", "stream": True}),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": True}),
    ("/detokenize", {"tokens": [40, 41]}),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 3, 0.5, -1e308, 1e308, 2**31, 2**63, 2**64, -(2**63) - 1),
    *("", " ", "1", "\0", "\ud83d", "<|im_end|>", "{{ x }}", "(", "é" * 300),
    *([], {}, [None], [[]], [-1], [""], {"": None}, {"type": "x"}, {"1": 1e308}),
]


def places(value):
    """Every container in `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(value, chance, donors=()):
    root = [copy.deepcopy(value)]
    for _ in range(chance.choice([1, 1, 2, 3])):
        parent, key = chance.choice(list(places(root)))
        kind = chance.random()
        if kind < 0.15 and parent is not root:
            del parent[key]
        elif kind < 0.4 and donors and isinstance(root[0], dict):
            donor = chance.choice(donors)
            name = chance.choice(list(donor))
            root[0][name] = copy.deepcopy(donor[name])
        else:
            parent[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    return root[0]


@pytest.fixture(scope="module")
def fleet():
    # With no checks after the first, only replies to generations are mutated.
    with serve_many(every_engine(), **PLAIN | {"health_interval": 3600}) as served:
        yield served


def status_of(served, path, content):
    reply = served.gateway.http.post(f"/models/{served.name}{path}", content=content)
    failed = reply.status_code == 500 or "The gateway failed" in reply.text
    assert not failed, f"{path} {content[:2000]}\n{served.gateway.stderr[-600:]}"
    return reply.status_code


@pytest.mark.parametrize("engine", ENGINES)
def test_mutated_requests(fleet, engine):
    served, chance, statuses = fleet[engine], random.Random(engine), set()
    for _ in range(ROUNDS):
        path, body = chance.choice(REQUESTS)
        donors = [other for route, other in REQUESTS if route == path]
        content = json.dumps(mutated(body, chance, donors)).encode()
        if chance.random() < 0.1:
            place = chance.randrange(len(content))
            content = content[:place] + chance.randbytes(1) + content[place + 1 :]
        statuses.add(status_of(served, path, content))
    assert {200, 400} <= statuses


@pytest.mark.parametrize("engine", ENGINES)
def test_mutated_replies(fleet, engine, monkeypatch):
    served, chance, statuses = fleet[engine], random.Random(engine), set()
    served.backend.play("Hello", b"\xe2\x82", b"\xac", " world")
    send, send_chunk, sent = Exchange.send, Exchange.send_chunk, []

    def spoil(exchange, text, odds):
        record = re.search(r"\{.*\}", text)
        if record and exchange.path in served.backend.generation_paths and chance.random() < odds:
            text = text.replace(record[0], json.dumps(mutated(json.loads(record[0]), chance)))
            sent.append(text)
        return text

    def spoiled_reply(exchange, status, body="", headers=None):
        return send(exchange, status, spoil(exchange, body, 0.9), headers)

    def spoiled_chunk(exchange, text, last=False):
        return send_chunk(exchange, spoil(exchange, text, 0.3), last)

    monkeypatch.setattr(Exchange, "send", spoiled_reply)
    monkeypatch.setattr(Exchange, "send_chunk", spoiled_chunk)
    for _ in range(ROUNDS):
        path, body = chance.choice(
            [
                (CHAT, {"messages": [user("Hi")]}),
                (CHAT, {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 1}),
                (COMPLETIONS, {"prompt": "Hi", "logprobs": 0, "echo": True}),
                (COMPLETIONS, {"prompt": "Hi", "logprobs": 1, "stop": "ld"}),
                ("/generate", {"inputs": "Hi", "parameters": {"details": True}}),
            ]
        )
        sent.clear()
        content = json.dumps(body | {"stream": chance.random() < 0.5})
        try:
            statuses.add(status_of(served, path, content))
        except AssertionError as failure:
            failure.add_note(f"The backend sent {sent}")
            raise
    assert {200, 502} <= statuses
