"""What real engines said, and the means to replay it and to hold scripted engines to it.

A recording has one JSON object per line: a `name`, a `request` (`method`, `path`, `body`) and a
`response` (`status`, `headers`, and the `body` as text). To add a case, write a line that has no
response yet. Then send every request again to a running engine:

    python -m tests.support.recordings URL NAME [TEXT=PLACEHOLDER ...]

Each TEXT, such as a folder on your machine, is stored as its PLACEHOLDER.
"""

import json
import sys
from pathlib import Path

import httpx

from tests.support.backends.script import Raw
from tests.support.shared_data import json_lines

FOLDER = Path(__file__).parents[1] / "data" / "recordings"
KEPT_HEADERS = ("content-type", "retry-after", "x-prompt-tokens")


def load(name):
    """The lines of one recording, by name."""
    return {row["name"]: row for row in json_lines(FOLDER / f"{name}.jsonl")}


def save(path, rows, placeholders):
    lines = "".join(
        json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows
    )
    for text, placeholder in placeholders.items():
        lines = lines.replace(text, placeholder)
    path.parent.mkdir(exist_ok=True)
    path.write_text(lines, encoding="utf-8", errors="backslashreplace")


def as_response(reply, content):
    headers = {name: reply.headers[name] for name in KEPT_HEADERS if name in reply.headers}
    body = content.decode(errors="surrogateescape")  # an engine may cut a character
    return {"status": reply.status_code, "headers": headers, "body": body}


def send(url, request):
    """The response of a real or scripted engine to a recorded request."""
    with httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False) as client:
        reply = client.request(request["method"], request["path"], json=request.get("body"))
    return as_response(reply, reply.content)


def replayed(row):
    """A script's only step, which answers as the real engine did."""
    response = row["response"]
    return Raw(response["status"], response["body"], response["headers"])


def records(response):
    """The JSON values of a response: each event of a stream, or the one body. Text stays text."""
    kind, body = response["headers"].get("content-type", ""), response["body"]
    if "event-stream" in kind:
        parts = [line[5:].strip() for line in body.split("\n") if line.startswith("data:")]
    else:
        parts = body.strip().split("\n") if "ndjson" in kind else [body]
    return [_parsed(part) for part in parts]


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


def outline(value, path=""):
    """Every path in a JSON value with the type found there, such as `.tokens[].id: number`."""
    if isinstance(value, dict):
        inner = [outline(one, f"{path}.{name}") for name, one in value.items()]
        return {f"{path}: object"}.union(*inner)
    if isinstance(value, list):
        return {f"{path}: array"}.union(*[outline(one, f"{path}[]") for one in value])
    kinds = {str: "string", bool: "boolean", type(None): "null"}
    return {f"{path}: {kinds.get(type(value), 'number')}"}


def assert_agrees(backend, row, essentials, unread=()):
    """Sends a recorded request to a scripted engine, which must answer as the real one did.

    The status, the content type, the headers' names and the fields' names and types must be the
    same, but for the paths that start with one of `unread`. So must `essentials(record)`, the
    values that matter, for each record.
    """

    def view(response):
        found = records(response)
        return {
            "status": response["status"],
            "type": response["headers"].get("content-type", "").partition(";")[0],
            "headers": sorted(response["headers"]),
            "fields": [
                sorted(path for path in outline(one) if not path.startswith(tuple(unread)))
                for one in found
            ],
            "values": [essentials(one) for one in found],
        }

    assert view(send(backend.url, row["request"])) == view(row["response"])


def main(url, name, *replacements):
    placeholders = dict(one.rsplit("=", 1) for one in replacements)
    rows = list(load(name).values())
    for row in rows:
        request = json.dumps(row["request"])
        for text, placeholder in placeholders.items():
            request = request.replace(placeholder, text)
        row["response"] = send(url, json.loads(request))
    save(FOLDER / f"{name}.jsonl", rows, placeholders)


if __name__ == "__main__":
    main(*sys.argv[1:])
