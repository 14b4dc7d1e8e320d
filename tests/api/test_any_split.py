"""However the backend's tokens fall into reads, every wire format gives the same answer."""

import json
import random
from functools import reduce
from itertools import groupby

import pytest

from tests.support.agents import ADD, THINKER, call, pieces, tools
from tests.support.backends.script import Framing
from tests.support.backends.tgi import Tgi
from tests.support.model import tiny_model
from tests.support.served import CHAT, COMPLETIONS, NO_CACHE, PLAIN, serve, user

TEXT = f"<think>hm</think>So.{call(a=1)}Then € more.{call(a=22)}Done. STOP unseen"
BODIES = {
    CHAT: {"messages": [user("Hi")], "tools": tools(), "logprobs": True, "stop": " STOP"},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 999, "logprobs": 0, "stop": " STOP"},
    "/v1/responses": {
        "input": "Hi",
        "tools": [{"type": "function", **ADD}],
        "include": ["message.output_text.logprobs"],
        "stop": " STOP",
    },
    "/v1/messages": {
        "messages": [user("Hi")],
        "tools": [{"name": "add", "input_schema": ADD["parameters"]}],
        "stop_sequences": [" STOP"],
    },
    "/": {"inputs": "Hi", "parameters": {"max_new_tokens": 999, "stop": [" STOP"]}},
}
MADE_ANEW = {
    "id",
    "item_id",
    "call_id",
    "created",
    "created_at",
    "completed_at",
    "store",
    "sequence_number",
}
GROWS = {"content", "reasoning_content", "arguments", "delta", "text", "logprobs", "tokens"}
GROWS |= {"token_logprobs", "top_logprobs", "text_offset", "thinking", "partial_json"}


@pytest.fixture(scope="module")
def running():
    with serve(Tgi(model=tiny_model(THINKER)), **PLAIN | {"cache": "all"}) as served:
        yield served


def stable(value):
    if isinstance(value, dict):
        return {name: stable(one) for name, one in value.items() if name not in MADE_ANEW}
    return [stable(one) for one in value] if isinstance(value, list) else value


def kind_of(event):
    """The same for events that only continue each other."""
    if event.get("type") == "content_block_delta":
        return event["index"], event["delta"]["type"]
    if "choices" not in event:
        return event["type"] if event.get("type", "").endswith(".delta") else object()
    (choice,) = event["choices"]
    delta = choice.get("delta", {})
    calls = [one["index"] for one in delta.get("tool_calls", ())]
    return sorted(delta), calls, choice["finish_reason"]


def joined(first, second, name=None):
    if first is None or second is None:
        return first if second is None else second
    if isinstance(first, dict):
        return {key: joined(first.get(key), second.get(key), key) for key in first | second}
    if name in GROWS:
        return first + second
    return [joined(first[0], second[0])] if isinstance(first, list) else first


def events_of(reply):
    """The stream, with each run of like events made one."""
    lines = [line for line in reply.text.split("\n") if line.startswith("data: {")]
    runs = groupby([stable(json.loads(line[6:])) for line in lines], kind_of)
    return [reduce(joined, run) for _, run in runs]


def ask(served, route, stream, cache="no-store"):
    body = BODIES[route] | {"stream": stream}
    reply = served.gateway.http.post(route, json=body, headers={"cache-control": cache})
    assert reply.status_code == 200 and '"error":{' not in reply.text, reply.text
    return events_of(reply) if stream else stable(reply.json())


@pytest.mark.parametrize("size", [1, 4, 11])
@pytest.mark.parametrize("route", BODIES)
def test_reads_of_any_size_and_the_cache_give_the_same_events(running, route, size):
    served, chance = running.fresh(), random.Random(size)
    served.backend.play(*pieces(TEXT, size))
    served.backend.framing = Framing(write_size=10**6)  # a pause before each event
    expected, whole = ask(served, route, stream=True), ask(served, route, stream=False)
    for events_per_write in (1000, *chance.sample(range(2, 30), 4)):
        served.backend.framing = Framing(events_per_write=events_per_write)
        assert ask(served, route, stream=True) == expected
    for filled_by_stream in (False, True):
        ask(served, route, filled_by_stream, cache="no-cache")
        calls = len(served.backend.calls)
        assert ask(served, route, stream=True, cache="") == expected
        assert ask(served, route, stream=False, cache="") == whole
        assert len(served.backend.calls) == calls


def test_responses_keeps_the_order_in_which_the_model_wrote(running):
    served = running.fresh()
    served.backend.play(*pieces(TEXT, 1))
    served.backend.framing = Framing(events_per_write=1000)
    streamed = ask(served, "/v1/responses", stream=True)[-1]["response"]
    assert streamed == ask(served, "/v1/responses", stream=False)
    said = [item.get("arguments") or item["content"][0]["text"] for item in streamed["output"]]
    assert said == ["hm", "So.", '{"a": 1}', "Then € more.", '{"a": 22}', "Done."]
    for part in [item["content"][0] for item in streamed["output"] if item["type"] == "message"]:
        assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("after", "rest"), [("\nSo.", ["\nSo."]), ("!!x", [])])
def test_text_that_could_begin_a_stop_stays_before_its_call(running, stream, after, rest):
    served = running.fresh()
    served.backend.play(*pieces(f"Let me check.{call(a=1)}{after}", 1))
    body = BODIES["/v1/responses"] | {"stop": ".!!", "stream": stream}
    reply = served.gateway.http.post("/v1/responses", json=body, headers=NO_CACHE)
    output = (events_of(reply)[-1]["response"] if stream else reply.json())["output"]
    said = [item.get("arguments") or item["content"][0]["text"] for item in output]
    assert [text.strip() for text in said] == ["Let me check.", '{"a": 1}', *map(str.strip, rest)]


def test_a_completions_finish_has_a_chunk_of_its_own(running):
    served = running.fresh()
    for cache in ("miss", "hit"):
        answer = served.complete("A new prompt", stream=True)
        *texts, last = [choice for record in answer.records for choice in record["choices"]]
        assert (answer.cache, last["text"], last["finish_reason"]) == (cache, "", "stop")
        assert "".join(choice["text"] for choice in texts) == "Hello world"
