"""Every chat, Responses and Messages request that was recorded from an agent is served."""

import json

from tests.support.responses import respond
from tests.support.shared_data import json_lines, shared_file

ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
IMAGES = ("image", "image_url")


def adapted(value, live_ids):
    """With ids that the gateway knows, and without images."""
    if isinstance(value, list):
        kept = [one for one in value if not (isinstance(one, dict) and one.get("type") in IMAGES)]
        return [adapted(one, live_ids) for one in kept]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "item_reference":
        return value | {"id": live_ids[value["id"].split("_")[0]]}
    return {name: adapted(one, live_ids) for name, one in value.items()}


def texts(value):
    """What a history says, apart from reasoning."""
    if isinstance(value, list):
        return [text for one in value for text in texts(one)]
    if isinstance(value, dict):
        return texts([value.get(name) for name in ("content", "text", "output")])
    return [value] if isinstance(value, str) and "billing-header" not in value else []


def test_each_is_served_with_all_its_text(coder):
    rows = json_lines(shared_file("agent-requests.jsonl"))
    rows = [row for row in rows if row["path"].startswith(ROUTES)]
    coder.backend.play("<think>hm</think>So.")
    live_ids = {item["id"].split("_")[0]: item["id"] for item in respond(coder, False)["output"]}
    coder.backend.play_by(lambda call: ["hm</think>" * call.prompt.endswith("<think>") + "So."])
    assert len(rows) == 22
    for row in rows:
        body = adapted(row["body"], live_ids) | {"model": "coder"}
        reply = coder.gateway.http.post(row["path"], json=body)
        assert reply.status_code == 200, (row["scenario"], reply.text)
        if "_tokens" in row["path"]:
            assert reply.json()["input_tokens"] > 0
            continue
        assert json.dumps("So.") in reply.text and '"error":{' not in reply.text
        for text in texts([body.get(name) for name in ("system", "messages", "input")]):
            assert text in coder.backend.calls[-1].prompt, row["scenario"]
