"""Reads replies of /v1/responses, and checks each against both specifications."""

import json
from functools import cache

from openresponses_types import types as open_responses

from tests.support.shared_data import check_openai_schema

ROUTE = "/v1/responses"
OPEN_RESPONSES = {"openresponses-version": "latest"}


@cache
def _open_events():
    shapes = [one for name, one in vars(open_responses).items() if name.endswith("StreamingEvent")]
    return {kind.value: one for one in shapes for kind in one.model_fields["type"].annotation}


def check_open_event(event):
    _open_events()[event["type"]].model_validate_json(json.dumps(event), strict=True)


def check_open_response(response):
    open_responses.ResponseResource.model_validate_json(json.dumps(response), strict=True)


def named_events(text):
    """Server-sent events whose names must be their data's types."""
    events = []
    for block in filter(None, text.split("\n\n")):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def split_events(text):
    events = named_events(text)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def read_events(text, only_openai=False):
    """`only_openai` is for a reply with something that Open Responses has no words for."""
    events = split_events(text)
    for event in events:
        check_openai_schema("ResponseStreamEvent", event)
        if not (only_openai or event["type"].startswith("response.reasoning_text.")):
            check_open_event(event)
    return events


def respond(served, stream, headers=None, only_openai=False, **fields):
    body = served.body({"input": "Hi"} | fields) | {"stream": stream}
    reply = served.gateway.http.post(ROUTE, json=body, headers=served.headers | (headers or {}))
    assert reply.status_code == 200, reply.text
    response = read_events(reply.text, only_openai)[-1]["response"] if stream else reply.json()
    check_openai_schema("Response", response)
    if not only_openai:
        check_open_response(response)
    return response
