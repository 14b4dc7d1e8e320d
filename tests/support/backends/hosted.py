"""A hosted service with OpenAI's chat route. Its replies are written out by each test."""

import json

from tests.support.backends.script import Fault, Raw
from tests.support.backends.server import Server

USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
_ROLES = {"system", "user", "assistant", "tool"}


def said(*deltas, finish="stop", usage=USAGE):
    """A stream's records. A `str` is a piece of content, and anything else a whole delta."""
    records = [chunk({"content": one} if isinstance(one, str) else one) for one in deltas]
    return [*records, chunk({}, finish), *([{"choices": [], "usage": usage}] if usage else [])]


def chunk(delta, finish=None, **fields):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish, **fields}]}


def calling(arguments, name=None, index=0, id=None):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


def refusal(status, message, headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}})
    return [Raw(status, body, {"content-type": "application/json"} | (headers or {}))]


class Hosted(Server):
    """It holds a history to OpenAI's rules, which are the strictest."""

    def __init__(self, prefix="/v1", models=("big",)):
        super().__init__()
        self.prefix, self.models = prefix, models
        self.reset()

    def reset(self):
        self.calls, self.headers = [], {}
        self.play(said("Hello", " world"))

    def play(self, *replies):
        """One for each call. The last one repeats."""
        self._replies = list(replies)

    async def handle(self, exchange):
        if exchange.path == f"{self.prefix}/models" and self.models:
            return await exchange.send_json(200, {"data": [{"id": one} for one in self.models]})
        if exchange.path != f"{self.prefix}/chat/completions":
            return await exchange.send(404)
        body, self.headers = json.loads(exchange.body), exchange.headers
        _check_history(body["messages"])
        self.calls.append(body)
        records = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        if isinstance(records[0], Raw):
            return await exchange.send(records[0].status, records[0].body, records[0].headers)
        if not body.get("stream"):
            return await _send_whole(records, exchange)
        for record in records:
            if record is Fault.RESET:
                return exchange.reset()
            await exchange.send_event(record)
        return await exchange.send_chunk("data: [DONE]\n\n", last=True)


def _check_history(messages):
    awaited = []
    for message in messages:
        assert message["role"] in _ROLES
        assert message.keys() <= {"role", "content", "name", "tool_calls", "tool_call_id"}
        if message["role"] == "tool":
            awaited.remove(message["tool_call_id"])
            assert isinstance(message["content"], str)
        else:
            assert not awaited, "every call has its result next"
            calls = message.get("tool_calls", ())
            awaited = [call["id"] for call in calls]
            assert all(0 < len(id) <= 40 for id in awaited)
            assert all(isinstance(call["function"]["arguments"], str) for call in calls)
    assert not awaited


async def _send_whole(records, exchange):
    message, choice, reply = {"role": "assistant"}, {"index": 0}, {}
    calls = []
    for record in records:
        if record is Fault.RESET:
            return exchange.reset()
        if "error" in record:  # as OpenRouter does, once it has sent the status
            return await exchange.send_json(200, record)
        reply |= record
        for part in record["choices"]:
            choice |= {name: part[name] for name in ("finish_reason", "logprobs") if part.get(name)}
            for name, value in part["delta"].items():
                if name == "tool_calls":
                    _add_call(calls, *value)
                else:
                    message[name] = message.get(name, "") + value
    message |= {"tool_calls": calls} if calls else {}
    return await exchange.send_json(200, reply | {"choices": [choice | {"message": message}]})


def _add_call(calls, piece):
    function = piece["function"]
    if "name" in function:
        calls.append({"id": f"call_{len(calls)}", "type": "function", "function": dict(function)})
    else:
        calls[piece["index"]]["function"]["arguments"] += function["arguments"]
