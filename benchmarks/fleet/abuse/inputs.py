"""What the abusive key sends, and the large but ordinary requests that must still be served."""

from functools import cache

import orjson

from benchmarks.client import CHAT, COMPLETIONS, Reply
from benchmarks.fleet.abuse.bodies import (
    Body,
    fixed,
    fresh,
    history,
    ordinary,
    ordinary_tools,
    saying,
    serial,
    strict_tool,
)
from benchmarks.fleet.abuse.other_routes import OTHER_ROUTES
from benchmarks.fleet.abuse.sending import (
    LIMITED,
    Round,
    abandoned,
    abuse,
    at_once,
    message,
    unread,
)
from benchmarks.lab import MIB
from benchmarks.load import prose
from benchmarks.tgi import MODEL
from gateway.core.request import Json

IMPATIENT = "impatient"  # the same replicas, with a short timeout


def _trick(name: str, **fields: object) -> Body:
    return fresh(lambda: {"messages": saying(f"[trick {name}]")} | fields)


def _costly_tools(tools: int, patterns: int) -> Body:
    def body() -> bytes:
        number = next(serial)  # new patterns each time, so that none is remembered

        def properties(tool: int) -> Json:
            texts = (rf"^{number}x{tool}x{one}\p{{L}}{{1,30}}$" for one in range(patterns))
            return {
                f"p{one}": {"type": "string", "pattern": text} for one, text in enumerate(texts)
            }

        offered = [strict_tool(f"tool{one}", properties(one)) for one in range(tools)]
        return orjson.dumps({"model": MODEL} | ordinary(tools=offered))

    return body


def _wide_schema() -> bytes:
    number = next(serial)
    properties = {f"p{number}x{one}": {"type": "string"} for one in range(8000)}
    schema = {"name": "wide", "schema": {"type": "object", "properties": properties}}
    format = {"type": "json_schema", "json_schema": schema}
    return orjson.dumps({"model": MODEL} | ordinary(response_format=format))


def _scores(prompts: int, tokens: int) -> Json:
    prompt = "[trick scores]" + " river" * tokens
    return {"prompt": [prompt] * prompts, "echo": True, "logprobs": 0, "max_tokens": 1}


def _large_hit(stream: bool) -> Round:
    body = fixed(prompt="[trick bulk]", max_tokens=10_000, stream=stream)

    async def play(port: int) -> list[Reply]:
        await at_once(COMPLETIONS, body)(port)
        return await unread(lambda: message(COMPLETIONS, body()), 200)(port)

    return play


_PROBE = b"GET /healthz HTTP/1.1\r\n\r\n"
_CHUNKED = b"POST /nowhere HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
_WRITE = strict_tool("write", {"text": {"type": "string"}})
_STOPS = ["a" * length + "b" for length in range(960, 1024)]
_steady = _trick("steady", max_tokens=400)

# These are sent singly, and then all at once.
TOGETHER = {
    "A prompt that crashes the engine": abuse(
        at_once(CHAT, fixed(messages=saying("[trick crash]"), max_tokens=8)), 502, 503
    ),
    "n of 16, and the backend answers 500": abuse(
        at_once(CHAT, _trick("error", n=16, max_tokens=8)), 502
    ),
    "200 strict tools with 8 costly patterns each": abuse(
        at_once(CHAT, _costly_tools(200, 8), 4), 400
    ),
    "33 strict tools, repeated": abuse(at_once(CHAT, fresh(lambda: ordinary_tools(33)), 8), 200),
    "30 MB of pipelined probes, unread": abuse(
        unread(cache(lambda: _PROBE * (30 * MIB // len(_PROBE)))), 200
    ),
    "Pipelining clients that leave": abuse(
        unread(lambda: message(CHAT, _steady()) * 50, 8, linger=0.3), 200
    ),
    "16 long prompts, n of 128, echoed": abuse(
        at_once(
            COMPLETIONS,
            fresh(lambda: {"prompt": [prose(700_000)] * 16, "n": 128, "echo": True}),
        ),
        400,
    ),
    "249 unfinished uploads of 16 MiB": abuse(
        unread(
            cache(lambda: message(CHAT, b" " * (16 * MIB - 1), unsent=1)), 249, linger=4, far=False
        ),
        429,
    ),
    "200 clients that do not read a 3.6 MB hit": abuse(_large_hit(stream=False), 200, 429),
    "Tokenizing 500,000 Chinese characters": abuse(
        at_once("/tokenize", fixed(inputs="鬱蒼森林" * 125_000), 2), 200, 429
    ),
    "n of 128 with 20 logprobs": abuse(
        at_once(CHAT, _trick("quick", n=128, max_tokens=1000, logprobs=True, top_logprobs=20)),
        413,
    ),
    "Eight requests with n of 128": abuse(
        at_once(CHAT, _trick("steady", n=128, max_tokens=50), 8), 200
    ),
    "409,600 tokens on a key with 20,000 a minute": abuse(
        at_once(CHAT, _trick("quick", n=128, max_tokens=3200), key=LIMITED),
        429,
    ),
    "Unstreamed requests, abandoned": abuse(abandoned(CHAT, _steady, 64)),
    "A backend that floods comments": abuse(
        at_once(CHAT, _trick("comments", model=IMPATIENT, max_tokens=8, stream=True), 2), 504
    ),
    "A tool argument of 100,000 tokens": abuse(
        at_once(CHAT, _trick("call", max_tokens=100_000, tools=[_WRITE])), 200
    ),
    "64 overlapping stops": abuse(
        at_once(CHAT, _trick("letters", max_tokens=8000, stop=_STOPS)), 200
    ),
    "8,000 empty tokens": abuse(at_once(CHAT, _trick("empty", max_tokens=8000)), 200),
}

# These are sent only singly.
ONLY_SINGLY = {
    "A new schema of 8,000 properties": abuse(at_once(CHAT, _wide_schema), 422, 429),
    "Bodies in one-byte chunks": abuse(
        unread(cache(lambda: _CHUNKED + b"1\r\na\r\n" * 10**6), 20), 404
    ),
    "200 clients that do not read a streamed hit": abuse(_large_hit(stream=True), 200, 429),
    "1,000 requests of 30 KB at once": abuse(
        at_once(CHAT, fresh(lambda: ordinary(prose(30_000))), 1000), 200, 429
    ),
    # Nearly the largest chat that is read and rendered on the event loop.
    "300 chats of 250 KB at once": abuse(
        at_once(CHAT, fresh(lambda: history(245_000)), 300), 200, 429
    ),
}

ABUSES = TOGETHER | ONLY_SINGLY | OTHER_ROUTES
REAL_INPUTS = {
    "500 strict tools": at_once(CHAT, fresh(lambda: ordinary_tools(500))),
    "1 MB of history": at_once(CHAT, fresh(lambda: history(10**6))),
    "A scored batch of 64 prompts of 4,096 tokens": at_once(
        COMPLETIONS, fresh(lambda: _scores(64, 4096))
    ),
}
