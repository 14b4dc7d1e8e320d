"""Puts tools and past calls into the prompt: through the template if it can, else as plain text."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, product

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.errors import GatewayError
from gateway.core.request import Json
from gateway.raw.model.sandbox import TooCostly
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.parsing import FAMILIES, Family, detect_family

_PLAIN_FAMILY = FAMILIES["hermes"]
_INTRODUCTION = "You can call these functions. Each line describes one, with a JSON schema:"
_INSTRUCTION = (
    "To call one, write the following with its name and arguments, then wait for the result. "
    "If you need none, answer as usual."
)
_BRIDGE = {"role": "assistant", "content": "OK."}
_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_REASONING = ("thinking", "reasoning_content")

_QUESTION = {"role": "user", "content": "?"}
_EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}
_ID = "call_" + "0" * 24
_FIRST = {"id": _ID, "type": "function", "function": _EXAMPLE}
_SECOND = _FIRST | {"function": _EXAMPLE | {"name": "probe_second"}}
_CALL: Json = {"role": "assistant", "content": "", "tool_calls": [_FIRST]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "probe_result"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}}
_TOOL = {"name": "probe_tool", "description": "c", "parameters": _PARAMETERS}

_SPOKEN = _CALL | {"content": "x"}

# For each of these habits, a history that tests for it: a template with the habit refuses that
# history, or leaves its calls out.
_TRIALS: dict[str, list[Json]] = {
    "single_calls": [_CALL | {"tool_calls": [_FIRST, _SECOND]}, _RESULT, _RESULT],
    "no_text": [_SPOKEN, _RESULT],
    "no_text_with_thought": [_SPOKEN | dict.fromkeys(_REASONING, "y"), _RESULT],
    "answered_results": [_CALL, _RESULT, _QUESTION],
}


class _Habits(Struct, frozen=True):
    """What a template needs of past calls, beyond what transformers documents."""

    text_arguments: bool  # DeepSeek's templates need arguments as JSON text, not as an object
    null_content: bool  # DeepSeek's look for calls only in a turn whose content is null
    short_ids: bool  # Mistral's refuse a call id unless it has nine characters
    named_ids: bool  # Kimi's write the id where the model writes the function's name
    single_calls: bool = False  # Llama's refuse a turn's second call, and gpt-oss's omit it
    no_text: bool = False  # DeepSeek R1's omit the calls of a turn that has text
    no_text_with_thought: bool = False  # gpt-oss's refuse calls beside both text and a thought
    answered_results: bool = False  # Mistral's refuse a user's turn right after a result

    def fit(self, messages: list[Json]) -> list[Json]:
        fitted: list[Json] = []
        numbers = count()
        for message, results in _with_results(messages):
            if "tool_calls" in message:
                fitted += self._exchange(message, results, numbers)
                continue
            after_result = bool(fitted) and fitted[-1]["role"] == "tool"
            if self.answered_results and after_result and message["role"] == "user":
                fitted.append(_BRIDGE)
            fitted.append(self._stray(message))
        return fitted

    def _exchange(self, turn: Json, results: list[Json], numbers: Iterator[int]) -> list[Json]:
        """A turn with calls, and the results that follow it."""
        calls = [self._call(call, next(numbers)) for call in turn["tool_calls"]]
        waiting: defaultdict[object, deque[int]] = defaultdict(deque)  # ids may repeat
        for place, call in enumerate(turn["tool_calls"]):
            waiting[call["id"]].append(place)
        placed = []
        for result in results:
            if places := waiting[result.get("tool_call_id", "")]:
                place = places.popleft()
                placed.append((place, result | {"tool_call_id": calls[place]["id"]}))
            else:
                placed.append((len(calls) - 1, self._stray(result)))
        silent: Json = {"role": "assistant", "content": None if self.null_content else ""}
        crowded = self.no_text_with_thought and any(map(turn.get, _REASONING))
        if self.no_text or crowded or not turn["content"]:
            turn = turn | {"content": silent["content"]}
        if not self.single_calls:
            return [turn | {"tool_calls": calls}, *[result for _, result in placed]]
        turns = [
            (place, (silent if place else turn) | {"tool_calls": [call]})
            for place, call in enumerate(calls)
        ]
        return [message for _, message in sorted(turns + placed, key=lambda one: one[0])]

    def _call(self, call: Json, number: int) -> Json:
        function = call["function"]
        if self.text_arguments:
            function = function | {"arguments": _json(function["arguments"])}
        id = f"functions.{function['name']}:{number}" if self.named_ids else self._id(call["id"])
        return call | {"id": id, "function": function}

    def _stray(self, message: Json) -> Json:
        """A message that answers no call of the turn before it."""
        if "tool_call_id" not in message:
            return message
        return message | {"tool_call_id": self._id(message["tool_call_id"])}

    def _id(self, id: str) -> str:
        fits = not self.short_ids or len(id) == 9
        return id if fits else hashlib.sha256(id.encode()).hexdigest()[:9]


class Tooling:
    """What a template can do with tools, found by rendering small conversations."""

    def __init__(
        self, template: ChatTemplate, family: str | None, default: ChatTemplate | None = None
    ) -> None:
        """`default` is the model's usual template, where `template` is one kept for tools."""
        known = FAMILIES[family] if family else detect_family(template.source)
        self._default = default or template
        self._template = template if known else self._default
        self.known = known is not None
        self.family: Family = known or _PLAIN_FAMILY  # for answers without tools
        self._habits = self._find_habits() if known else None
        if not family and self._writes_another_syntax():
            known, self._habits, self._template = None, None, self._default
        self._lists_tools = bool(known) and "probe_tool" in self._try([_QUESTION], [_TOOL])
        self._needs_tools = not self._try([_QUESTION])
        system = {"role": "system", "content": "probe_system"}
        self._has_system = "probe_system" in self._try([system, _QUESTION])
        self._example = self._native_example() or _plain_call(_EXAMPLE)
        # If the template cannot show tools or calls, the prompt describes the plain syntax, and
        # the model will write that instead of its family's.
        native = self._lists_tools or self._habits
        self.call_family = self.family if native else _PLAIN_FAMILY

    def render(self, chat: TemplateInput, tools: Sequence[Json]) -> str:
        if not tools and self._needs_tools:
            return self._default.render(replace(chat, messages=_history_in_words(chat.messages)))
        messages = (self._habits.fit if self._habits else _history_in_words)(chat.messages)
        if tools and not self._lists_tools:
            messages, tools = self._with_description(messages, tools), ()
        chat = replace(chat, messages=messages)
        try:
            return self._template.render(chat, tools)
        except TooCostly:
            raise
        except GatewayError:
            # Templates that spell out a schema themselves fail on many that are valid.
            for adapt in (_completed, _flattened) if tools else ():
                with suppress(GatewayError):
                    return self._template.render(chat, [*map(adapt, tools)])
            raise

    def _try(self, messages: list[Json], tools: Sequence[Json] = (), opens: bool = True) -> str:
        return self._template.attempt(TemplateInput(messages, add_generation_prompt=opens), tools)

    def _find_habits(self) -> _Habits | None:
        for text_arguments, null_content, short_ids in product((False, True), repeat=3):
            habits = _Habits(text_arguments, null_content, short_ids, self.family.named_ids)
            if self._shows(habits, [_CALL, _RESULT]):
                break
        else:
            return None
        for name, history in _TRIALS.items():
            changed = replace(habits, **{name: True})
            if not self._shows(habits, history) and self._shows(changed, history):
                habits = changed
        return habits

    def _shows(self, habits: _Habits, history: list[Json]) -> bool:
        """Whether the prompt holds the history's calls and result, and not in Python's spelling."""
        prompt = self._try(habits.fit([_QUESTION, *history]), [_TOOL])
        names = [call["function"]["name"] for call in history[0]["tool_calls"]]
        shows_all = all(one in prompt for one in (*names, "parameter_name", "probe_result"))
        return shows_all and "{'parameter_name'" not in prompt

    def _call_turn(self) -> str:
        turn = (
            self._try(self._habits.fit([_QUESTION, _CALL]), [_TOOL], False) if self._habits else ""
        )
        return turn.rpartition("?")[2].rpartition("</think>")[2]

    def _writes_another_syntax(self) -> bool:
        """A template may hold a family's sign and still write its calls in some other way."""
        family, turn = self.family, self._call_turn()
        if family.bare_calls or family.headers or "parameter_name" not in turn:
            return False
        return not any(opener in turn for opener in family.openers)

    def _native_example(self) -> str:
        """A call as the template writes it: the turn, from its first call marker to its last."""
        turn = self._call_turn()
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


def _completed(tool: Json) -> Json:
    """The tool, with defaults for the fields that OpenAI lets a caller leave out."""
    parameters = {"type": "object", "properties": {}} | tool.get("parameters", {})
    return tool | {"description": tool.get("description", ""), "parameters": parameters}


def _flattened(tool: Json) -> Json:
    """The tool, with only a type and a description for each parameter.

    The rest of a parameter's schema goes into its description, as JSON.
    """
    tool = _completed(tool)
    if not isinstance(properties := tool["parameters"]["properties"], dict):
        return tool
    flat = {name: _flat(schema) for name, schema in properties.items()}
    return tool | {"parameters": tool["parameters"] | {"properties": flat}}


def _flat(schema: object) -> Json:
    rest = dict(schema) if isinstance(schema, dict) else {}
    kind = {"type": rest.pop("type")} if rest.get("type") in _TYPES else {}
    return kind | {
        "description": f"{rest.pop('description', '')} {_json(rest) if rest else ''}".strip()
    }


def _plain_call(function: Json) -> str:
    return f"<tool_call>\n{_json(function)}\n</tool_call>"


def _with_results(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message, and if it has calls, the results that follow it."""
    groups: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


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
