"""What the abusive key sends, and the large but ordinary requests that must still be served."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count

import orjson

from benchmarks import fast_backend
from benchmarks.client import CHAT, COMPLETIONS, Reply
from benchmarks.fleet.abuse.sending import LIMITED, Body, Round, abandoned, at_once, message, unread
from benchmarks.lab import MIB
from benchmarks.load import prose
from benchmarks.tgi import MODEL
from gateway.core.request import Json

IMPATIENT = "impatient"  # the same replicas, with a short timeout

_serial = count()


@dataclass(frozen=True)
class Abuse:
    play: Round
    statuses: frozenset[int]  # those that it may get when it is sent alone
    judged_at_once: bool = True  # False where only the answer's growth shows that it is too much


def _abuse(play: Round, *statuses: int, judged_at_once: bool = True) -> Abuse:
    return Abuse(play, frozenset(statuses), judged_at_once)


def _fixed(**fields: object) -> Body:
    return cache(lambda: orjson.dumps({"model": MODEL} | fields))


def _saying(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def _fresh(make: Callable[[], Json]) -> Body:
    """Each body differs from the last, so that neither the cache nor a flight answers it."""
    rest = cache(lambda: orjson.dumps({"model": MODEL} | make())[1:])
    return lambda: b'{"user":"%d",%s' % (next(_serial), rest())


def _trick(name: str, **fields: object) -> Body:
    return _fresh(lambda: {"messages": _saying(f"[trick {name}]")} | fields)


def _ordinary(text: str = "", **fields: object) -> Json:
    return {"messages": _saying(fast_backend.order(1, 0, False) + text), "max_tokens": 8} | fields


def _tool(name: str, properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    parameters = schema | {"additionalProperties": False}
    return {
        "type": "function",
        "function": {"name": name, "strict": True, "parameters": parameters},
    }


def _costly_tools(tools: int, patterns: int) -> Body:
    def body() -> bytes:
        serial = next(_serial)  # new patterns each time, so that none is remembered

        def properties(tool: int) -> Json:
            texts = (rf"^{serial}x{tool}x{one}\p{{L}}{{1,30}}$" for one in range(patterns))
            return {
                f"p{one}": {"type": "string", "pattern": text} for one, text in enumerate(texts)
            }

        offered = [_tool(f"tool{one}", properties(one)) for one in range(tools)]
        return orjson.dumps({"model": MODEL} | _ordinary(tools=offered))

    return body


def _wide_schema() -> bytes:
    serial = next(_serial)
    properties = {f"p{serial}x{one}": {"type": "string"} for one in range(8000)}
    schema = {"name": "wide", "schema": {"type": "object", "properties": properties}}
    format = {"type": "json_schema", "json_schema": schema}
    return orjson.dumps({"model": MODEL} | _ordinary(response_format=format))


def _ordinary_tools(tools: int) -> Json:
    def properties(tool: int) -> Json:
        return {
            f"path{tool}": {"type": "string", "description": prose(120)},
            "limit": {"type": "integer", "minimum": 1},
            "mode": {"type": "string", "enum": ["read", "write"]},
            "tags": {"type": "array", "items": {"type": "string"}},
        }

    return _ordinary(tools=[_tool(f"tool{one}", properties(one)) for one in range(tools)])


def _history(size: int) -> Json:
    turns = [{"role": role, "content": prose(1000)} for role in ("assistant", "user")]
    body = _ordinary()
    return body | {"messages": body["messages"] + turns * (size // 2000)}


def _scores(prompts: int, tokens: int) -> Json:
    prompt = "[trick scores]" + " river" * tokens
    return {"prompt": [prompt] * prompts, "echo": True, "logprobs": 0, "max_tokens": 1}


def _large_hit(stream: bool) -> Round:
    body = _fixed(prompt="[trick bulk]", max_tokens=10_000, stream=stream)

    async def play(port: int) -> list[Reply]:
        await at_once(COMPLETIONS, body)(port)
        return await unread(lambda: message(COMPLETIONS, body()), 200)(port)

    return play


_PROBE = b"GET /healthz HTTP/1.1\r\n\r\n"
_CHUNKED = b"POST /nowhere HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
_WRITE = _tool("write", {"text": {"type": "string"}})
_STOPS = ["a" * length + "b" for length in range(960, 1024)]
_steady = _trick("steady", max_tokens=400)

# These are sent singly, and then all at once.
TOGETHER = {
    "A prompt that crashes the engine": _abuse(
        at_once(CHAT, _fixed(messages=_saying("[trick crash]"), max_tokens=8)), 502, 503
    ),
    "n of 16, and the backend answers 500": _abuse(
        at_once(CHAT, _trick("error", n=16, max_tokens=8)), 502
    ),
    "200 strict tools with 8 costly patterns each": _abuse(
        at_once(CHAT, _costly_tools(200, 8), 4), 400
    ),
    "33 strict tools, repeated": _abuse(at_once(CHAT, _fresh(lambda: _ordinary_tools(33)), 8), 200),
    "30 MB of pipelined probes, unread": _abuse(
        unread(cache(lambda: _PROBE * (30 * MIB // len(_PROBE)))), 200
    ),
    "Pipelining clients that leave": _abuse(
        unread(lambda: message(CHAT, _steady()) * 50, 8, linger=0.3), 200
    ),
    "16 long prompts, n of 128, echoed": _abuse(
        at_once(
            COMPLETIONS,
            _fresh(lambda: {"prompt": [prose(700_000)] * 16, "n": 128, "echo": True}),
        ),
        400,
    ),
    "249 unfinished uploads of 16 MiB": _abuse(
        unread(
            cache(lambda: message(CHAT, b" " * (16 * MIB - 1), unsent=1)), 249, linger=4, far=False
        ),
        429,
        judged_at_once=False,
    ),
    "200 clients that do not read a 3.6 MB hit": _abuse(_large_hit(stream=False), 200, 429),
    "Tokenizing 500,000 Chinese characters": _abuse(
        at_once("/tokenize", _fixed(inputs="鬱蒼森林" * 125_000), 2), 200, 429, judged_at_once=False
    ),
    "n of 128 with 20 logprobs": _abuse(
        at_once(CHAT, _trick("quick", n=128, max_tokens=1000, logprobs=True, top_logprobs=20)),
        413,
        judged_at_once=False,
    ),
    "Eight requests with n of 128": _abuse(
        at_once(CHAT, _trick("steady", n=128, max_tokens=50), 8), 200
    ),
    "409,600 tokens on a key with 20,000 a minute": _abuse(
        at_once(CHAT, _trick("quick", n=128, max_tokens=3200), key=LIMITED),
        429,
        judged_at_once=False,
    ),
    "Unstreamed requests, abandoned": _abuse(abandoned(CHAT, _steady, 64)),
    "A backend that floods comments": _abuse(
        at_once(CHAT, _trick("comments", model=IMPATIENT, max_tokens=8, stream=True), 2), 504
    ),
    "A tool argument of 100,000 tokens": _abuse(
        at_once(CHAT, _trick("call", max_tokens=100_000, tools=[_WRITE])), 200
    ),
    "64 overlapping stops": _abuse(
        at_once(CHAT, _trick("letters", max_tokens=8000, stop=_STOPS)), 200
    ),
    "8,000 empty tokens": _abuse(at_once(CHAT, _trick("empty", max_tokens=8000)), 200),
}

# These are sent only singly.
ABUSES = TOGETHER | {
    "A new schema of 8,000 properties": _abuse(
        at_once(CHAT, _wide_schema), 422, judged_at_once=False
    ),
    "Bodies in one-byte chunks": _abuse(
        unread(cache(lambda: _CHUNKED + b"1\r\na\r\n" * 10**6), 20), 404
    ),
    "200 clients that do not read a streamed hit": _abuse(_large_hit(stream=True), 200, 429),
    "1,000 requests of 30 KB at once": _abuse(
        at_once(CHAT, _fresh(lambda: _ordinary(prose(30_000))), 1000), 200, 429
    ),
}

REAL_INPUTS = {
    "500 strict tools": at_once(CHAT, _fresh(lambda: _ordinary_tools(500))),
    "1 MB of history": at_once(CHAT, _fresh(lambda: _history(10**6))),
    "A scored batch of 64 prompts of 4,096 tokens": at_once(
        COMPLETIONS, _fresh(lambda: _scores(64, 4096))
    ),
}
