"""Whatever a backend sends, and however it is split, the result is an answer or a clean error."""

import json
import random
from itertools import pairwise

import pytest

from gateway.core.errors import BackendFault
from gateway.upstream.dialects import framing
from gateway.upstream.dialects.framing import Framer, parse_json

FRAGMENTS = [
    *(b"data:", b"data: ", b"event: x", b":", b"[DONE]", b"{", b'{"a":1}', b" ", b"\xef\xbb\xbf"),
    *(b"\n", b"\n", b"\n\n", b"\r", b"\r\n", b"\r\n\r\n", "€\u2028".encode(), b"\xff", b"\0"),
]
JSON_FRAGMENTS = [
    *(b"[", b"]", b"{", b"}", b'"a":', b",", b'"', b"\\ud83d", b"\\ude00", b"\xe2\x82", b"\\"),
    *(b"NaN", b"-Infinity", b"null", b"1e999", b"9" * 30, b"9" * 5000, b"[" * 2000),
]


def split(data, chance):
    cuts = sorted({0, len(data), *chance.choices(range(len(data) + 1), k=chance.randint(0, 9))})
    return [data[start:end] for start, end in pairwise(cuts)]


def records_of(chunks):
    framer = Framer()
    return [record for chunk in (*chunks, b"") for record in framer.feed(chunk)]


@pytest.mark.parametrize(
    "stream",
    [
        b'data: {"a":1}\n\ndata: {"b":2}\n\ndata: [DONE]\n\n',
        b': ping\r\n\r\nevent: x\r\ndata:{"a":\r\ndata:1}\r\n\r\nid: 1\rdata:{"b":2}\r\r',
        b'{"a":1}\n{"b":2}',
        b'data:\n\ndata: {"a":1}\n\ndata: {"b":2}',
    ],
)
def test_every_style_gives_the_same_records(stream):
    for chunks in ([stream], [bytes([byte]) for byte in stream]):
        assert list(map(parse_json, records_of(chunks))) == [{"a": 1}, {"b": 2}]


def test_any_split_gives_the_same_records(rounds=5000):
    chance = random.Random(rounds)
    for _ in range(rounds):
        data = b"".join(chance.choices(FRAGMENTS, k=chance.randint(1, 20)))
        assert records_of(split(data, chance)) == records_of([data]), data


@pytest.mark.parametrize("chunk", [b"x" * 100, b"data: x\n" * 10, b"data:\n" * 10])
def test_an_event_that_never_ends_is_a_fault(monkeypatch, chunk):
    monkeypatch.setattr(framing, "MAX_RECORD_BYTES", 1000)
    with pytest.raises(BackendFault, match="never ends"):
        records_of([chunk] * 100)


def test_garbage_is_a_fault_or_else_valid_unicode(rounds=5000):
    chance, parsed = random.Random(rounds), 0
    for _ in range(rounds):
        inner = b"".join(chance.choices(JSON_FRAGMENTS, k=chance.randint(0, 4)))
        try:
            value = parse_json(chance.choice([b"%s", b'"%s"', b"[NaN,%s]"]) % inner)
        except BackendFault:
            continue
        parsed += bool(json.dumps(value, ensure_ascii=False).encode())
    assert 0 < parsed < rounds
