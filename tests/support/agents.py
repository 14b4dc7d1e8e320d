"""Templates, tools and a reply reader for tests of tool calls and reasoning."""

import json
from dataclasses import dataclass, field

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.answers import checked_error, strict_json
from tests.support.served import CHAT, user
from tests.support.shared_data import check_openai_schema

# Lists tools, writes calls as Hermes does, keeps past thoughts, and opens one unless told not to.
THINKER = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""

ADD = {
    "name": "add",
    "description": "größer <5>",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]},
}
NOW = {"name": "now"}


def tools(*functions):
    return [{"type": "function", "function": function} for function in functions or (ADD, NOW)]


def bare_call(name="add", /, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def call(name="add", /, **arguments):
    return f"<tool_call>{bare_call(name, **arguments)}</tool_call>"


def pieces(text, size=3):
    return [text[start : start + size] for start in range(0, len(text), size)]


@dataclass
class Turn:
    status: int
    headers: dict
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments]
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: str | None = None
    usage: dict | None = None
    error: dict | None = None

    @property
    def outcome(self):
        assert self.error is None, self.error
        return self.content, [(name, json.loads(text)) for name, text in self.calls], self.finish

    def add(self, record, stream):
        kind = ChatCompletionChunk if stream else ChatCompletion
        kind.model_validate(record, strict=True)
        check_openai_schema(f"CreateChatCompletion{'Stream' * stream}Response", record)
        self.usage = record.get("usage") or self.usage
        for choice in record["choices"]:
            assert self.finish is None
            self.finish = choice["finish_reason"]
            self.logprobs += (choice["logprobs"] or {}).get("content", [])
            message = choice["delta" if stream else "message"]
            self.content += message.get("content") or ""
            self.reasoning += message.get("reasoning_content") or ""
            for part in message.get("tool_calls", []):
                self._add_call(part, part["index"] if stream else len(self.calls))

    def _add_call(self, part, index):
        opens = index == len(self.calls)
        assert opens == ("id" in part) == ("name" in part["function"]) == ("type" in part)
        if opens:
            self.calls.append([part["function"]["name"], ""])
            self.ids.append(part["id"])
        self.calls[index][1] += part["function"]["arguments"]


def turn(served, stream, **fields):
    body = served.body({"messages": [user("Hi")], "stream": stream} | fields)
    reply = served.gateway.http.post(CHAT, json=body)
    result = Turn(reply.status_code, reply.headers)
    records = reply.text.split("\n\n") if stream and reply.is_success else [reply.text]
    for text in records:
        if text not in ("", "data: [DONE]"):
            record = strict_json(text.removeprefix("data: "))
            if "error" in record:
                result.error = checked_error(record)
            else:
                result.add(record, stream)
    return result
