"""Large JSON is read in pieces, and means the same as if it were read whole."""

import json
import random

import orjson
import pytest

from gateway.cache import key
from gateway.core import large_json
from gateway.core.request import Request

SCALARS = [0, -7, 2**63, 2**70, 0.25, -1e-9, True, None, "", 'a,"[b{', "é\n😀", "x" * 90]


def any_value(chance, depth=0):
    kind = chance.choice(["scalar", "numbers", "list", "object"][: 4 if depth < 6 else 2])
    count = chance.randrange(5)
    if kind == "list":
        return [any_value(chance, depth + 1) for _ in range(count)]
    if kind == "object":
        return {f"é{chance.randrange(9)}": any_value(chance, depth + 1) for _ in range(count)}
    return chance.choice(SCALARS) if kind == "scalar" else chance.choices(SCALARS[:8], k=9 * count)


def outcome(read, data):
    try:
        return repr(read(data))
    except orjson.JSONDecodeError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(5))
def test_any_text_gives_what_orjson_gives(seed, monkeypatch):
    monkeypatch.setattr(large_json, "LARGE_BYTES", 40)
    chance = random.Random(seed)
    for _ in range(200):
        value = {"a": any_value(chance), "b": any_value(chance)}
        style = {"indent": chance.choice([None, 2]), "ensure_ascii": chance.random() < 0.5}
        data = json.dumps(value, **style).encode()
        at = chance.randrange(len(data))
        damage = chance.choice([b",", b"]", b'"', b"\xff", b"\\ud800", b" ", b"1e999", b"\n", b""])
        for text in (data, data[:at] + damage + data[at + chance.randrange(2) :]):
            assert outcome(large_json.loads, text) == outcome(orjson.loads, text), text
        value = orjson.loads(data)
        assert orjson.loads(large_json.dumps([value, orjson.Fragment(data)])) == [value, value]


def test_no_call_is_given_much_of_a_long_list_of_ids(monkeypatch):
    sizes, whole = [], orjson.loads
    monkeypatch.setattr(orjson, "loads", lambda data: sizes.append(len(data)) or whole(data))
    body = {"prompt": [[1000] * 300_000, [7]], "suffix": "a" * 10**6}
    assert large_json.loads(orjson.dumps(body)) == body
    assert 0 < max(sizes) < large_json.LARGE_BYTES


def test_a_huge_request_keeps_its_cache_key(monkeypatch):
    prompts = ("é\n😀" * 100, [7] * 300)
    payload = {"prompt": list(prompts), "schema": {"b": 1e300, "a": [None, 1e16] * 200}}
    request = Request("/v1/completions", payload, prompts)
    whole = key.cache_key(request, prompts, "model", "caller")
    monkeypatch.setattr(key, "_LONG", 100)
    assert key.cache_key(request, prompts, "model", "caller") == whole
