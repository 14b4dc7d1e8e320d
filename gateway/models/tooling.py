"""Tools and their history in the prompt: by the model's template where it can, else in words."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from gateway.core.request import Chat, Json
from gateway.models.template import ChatTemplate
from gateway.parsing import FAMILIES, Family, detect_family

_PLAIN_FAMILY = FAMILIES["hermes"]
_INTRODUCTION = "You can call these functions. Each line describes one, with a JSON schema:"
_INSTRUCTION = (
    "To call one, write the following with its name and arguments, then wait for the result. "
    "If you need none, answer as usual."
)

_QUESTION = {"role": "user", "content": "?"}
_EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}
_ID = "call_" + "0" * 24
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": _EXAMPLE}],
}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "probe_result"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}}
_TOOL = {"name": "probe_tool", "description": "c", "parameters": _PARAMETERS}


@dataclass(frozen=True)
class _Habits:
    """What a template needs of past calls, beyond what transformers documents."""

    text_arguments: bool  # DeepSeek's add them to a string
    null_content: bool  # and look for calls only where content is null
    short_ids: bool  # Mistral's refuse any but nine characters

    def fit(self, message: Json) -> Json:
        if "tool_call_id" in message:
            return message | {"tool_call_id": self._id(message["tool_call_id"])}
        if "tool_calls" not in message:
            return message
        content = message["content"] or (None if self.null_content else "")
        return message | {
            "content": content,
            "tool_calls": [*map(self._call, message["tool_calls"])],
        }

    def _call(self, call: Json) -> Json:
        function = call["function"]
        if self.text_arguments:
            function = function | {"arguments": _json(function["arguments"])}
        return call | {"id": self._id(call["id"]), "function": function}

    def _id(self, id: str) -> str:
        fits = not self.short_ids or len(id) == 9
        return id if fits else hashlib.sha256(id.encode()).hexdigest()[:9]


class Tooling:
    """What a template can do with tools, found by rendering small conversations."""

    def __init__(self, template: ChatTemplate, family: str | None) -> None:
        self._template = template
        known = FAMILIES[family] if family else detect_family(template.source)
        self.known = known is not None
        self.family: Family = known or _PLAIN_FAMILY  # for answers without tools
        self._habits = self._find_habits() if known else None
        self._lists_tools = bool(known) and "probe_tool" in self._try([_QUESTION], [_TOOL])
        system = {"role": "system", "content": "probe_system"}
        self._has_system = "probe_system" in self._try([system, _QUESTION])
        self._example = self._native_example() or _plain_call(_EXAMPLE)
        # A model that is told a syntax in words writes that one.
        native = self._lists_tools or self._habits
        self.call_family = self.family if native else _PLAIN_FAMILY

    def render(self, chat: Chat, tools: Sequence[Json]) -> str:
        if self._habits:
            messages = [self._habits.fit(message) for message in chat.messages]
        else:
            messages = _history_in_words(chat.messages)
        if tools and not self._lists_tools:
            messages, tools = self._with_description(messages, tools), ()
        return self._template.render(replace(chat, messages=messages), tools)

    def _try(self, messages: list[Json], tools: Sequence[Json] = (), opens: bool = True) -> str:
        return self._template.attempt(Chat(messages, add_generation_prompt=opens), tools)

    def _find_habits(self) -> _Habits | None:
        for choices in product((False, True), repeat=3):
            habits = _Habits(*choices)
            prompt = self._try([_QUESTION, habits.fit(_CALL), habits.fit(_RESULT)], [_TOOL])
            shows_all = all(
                one in prompt for one in ("function_name", "parameter_name", "probe_result")
            )
            if (
                shows_all and "{'parameter_name'" not in prompt
            ):  # that is Python's spelling, not JSON
                return habits
        return None

    def _native_example(self) -> str:
        """A call as the template writes it: the turn, from its first call marker to its last."""
        turn = self._try([_QUESTION, self._habits.fit(_CALL)], opens=False) if self._habits else ""
        turn = turn.rpartition("?")[2].rpartition("</think>")[2]
        found = [marker for marker in self.family.markers if marker in turn]
        if not found:
            return ""
        start, end = min(map(turn.index, found)), max(turn.rindex(one) + len(one) for one in found)
        return turn[start : max(end, turn.rfind("}") + 1)]

    def _with_description(self, messages: list[Json], tools: Sequence[Json]) -> list[Json]:
        listed = "\n".join(map(_json, tools))
        text = f"{_INTRODUCTION}\n<tools>\n{listed}\n</tools>\n\n{_INSTRUCTION}\n{self._example}"
        first, *rest = messages
        if first["role"] in ("system", "developer"):
            return [first | {"content": f"{first['content']}\n\n{text}".lstrip()}, *rest]
        if self._has_system or first["role"] != "user":
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain_call(function: Json) -> str:
    return f"<tool_call>\n{_json(function)}\n</tool_call>"


def _history_in_words(messages: list[Json]) -> list[Json]:
    """Calls become assistant text and results one user turn, so that roles still alternate."""
    turns: list[tuple[Json, list[str]]] = []
    after_result = False
    for message in messages:
        texts = [message["content"]]
        is_result = message["role"] == "tool"
        if is_result:
            message, texts = {"role": "user"}, [f"<tool_response>\n{texts[0]}\n</tool_response>"]
        elif "tool_calls" in message:
            message = dict(message)
            calls = [_plain_call(call["function"]) for call in message.pop("tool_calls")]
            texts = [*filter(None, texts), *calls]
        if after_result and message["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
        after_result = is_result
    return [message | {"content": "\n".join(texts)} for message, texts in turns]
