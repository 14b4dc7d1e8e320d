"""Stands between the gateway and an engine to record them, or plays the engine's part later.

A replayed request must be the recorded one, so a change in what the gateway sends has to be shown
to the real engine first. Only a grammar's text and a seed's value may differ.
"""

import json
from functools import cache

import httpx

from tests.support import recordings
from tests.support.backends.server import Server
from tests.support.shared_data import json_lines

FOLDER = recordings.FOLDER / "live"
MODEL_FOLDER = "/models"  # stands for the folder that holds the probe model
_MAY_DIFFER = frozenset(
    {"grammar", "structured_outputs", "json_schema", "regex", "ebnf", "format", "sampling_seed"}
)


def _masked(value):
    if not isinstance(value, dict):
        return value
    return {name: "…" if name in _MAY_DIFFER else _masked(one) for name, one in value.items()}


def _request(exchange):
    body = _masked(json.loads(exchange.body)) if exchange.body else None
    return {"method": exchange.method, "path": exchange.path, "body": body}


def _asks_beyond_text(exchange):
    """Discovery tries vectors and images. The recorded engines ran text models, and lack that."""
    tries_image = exchange.path == "/tokenize" and b"![](data:" in exchange.body
    return tries_image or exchange.path in ("/v1/embeddings", "/v1/rerank")


class Recorder(Server):
    """`test` names the test that is running. While it is None, calls pass unrecorded."""

    def __init__(self, engine_url):
        super().__init__()
        self.test = "start"
        self.tests = []
        self.rows = []
        self._engine_url = engine_url

    async def handle(self, exchange):
        row = {"name": self.test, "request": _request(exchange)}
        kept = ("content-type", "authorization")
        headers = {name: value for name, value in exchange.headers.items() if name in kept}
        asked = {"content": bytes(exchange.body), "headers": headers}
        async with (
            httpx.AsyncClient(timeout=None, trust_env=False, verify=False) as client,
            client.stream(exchange.method, self._engine_url + exchange.path, **asked) as reply,
        ):
            content = bytearray()
            try:
                await self._relay(reply, content, exchange)
            finally:  # the gateway hangs up once it has what it needs
                self._keep(row | {"response": recordings.as_response(reply, content)})

    async def _relay(self, reply, content, exchange):
        kind = reply.headers.get("content-type", "")
        if reply.status_code == 200 and ("event-stream" in kind or "ndjson" in kind):
            exchange.begin_stream(kind)
            async for part in reply.aiter_bytes():
                content += part
                await exchange.send_chunk(part.decode(errors="surrogateescape"))
            await exchange.send_chunk("", last=True)
        else:
            content += await reply.aread()
            await exchange.send(**recordings.as_response(reply, content))

    def _keep(self, row):
        repeated = any(row["request"] == earlier["request"] for earlier in self.rows)
        is_check = row["request"]["method"] == "GET"
        if row["name"] and not (is_check and repeated):
            self.rows.append(row)


class Player(Server):
    def __init__(self, rows):
        super().__init__()
        self.test = "start"
        self.unknown = []  # requests that the real engine was never sent
        self._rows = rows
        self._unplayed = list(rows)

    async def handle(self, exchange):
        request = _request(exchange)
        if _asks_beyond_text(exchange):
            return await exchange.send(404)
        same = [row for row in self._unplayed if row["request"] == request]
        if row := next((row for row in same if row["name"] == self.test), None):
            self._unplayed.remove(row)
        elif not (row := next((row for row in self._rows if row["request"] == request), None)):
            self.unknown.append(request)
            return await exchange.send(500, "not in the recording")
        return await exchange.send(**row["response"])


def names():
    return sorted(path.stem for path in FOLDER.glob("*.jsonl"))


@cache
def tests_of(name):
    return frozenset(json_lines(FOLDER / f"{name}.jsonl")[0]["tests"])


def save(name, flags, tests, rows, model_folder):
    """The first line holds the gateway's flags, and the tests that ran."""
    placeholders = {str(model_folder.parent): MODEL_FOLDER} if model_folder else {}
    recordings.save(
        FOLDER / f"{name}.jsonl", [{"flags": flags, "tests": tests}, *rows], placeholders
    )


def load(name, model_folder):
    lines = json.dumps(json_lines(FOLDER / f"{name}.jsonl"))
    here = lines.replace(f"{MODEL_FOLDER}/{model_folder.name}", str(model_folder))
    head, *rows = json.loads(here)
    return head["flags"], rows
