"""Puts tools and past calls into the prompt: through the template if it can, else as plain text."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, product

from msgspec import Struct
from msgspec.structs import replace

from gateway.core import large_json
from gateway.core.errors import GatewayError
from gateway.core.memo import NO_MEMO, Memo, Topic
from gateway.core.request import Json
from gateway.raw.fitting.fitter import PROBE_TOOL, Fitter
from gateway.raw.fitting.rewrites import call_in_words, named_results
from gateway.raw.fitting.schemas import SchemaFitter, flattened
from gateway.raw.fitting.turns import Turns, exchanges, with_instruction
from gateway.raw.model.sandbox import TooCostly, json_text
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.parsing import FAMILIES, Family, detect_family, write_calls

_PLAIN_FAMILY = FAMILIES["hermes"]
_INTRODUCTION = "You can call these functions. Each line describes one, with a JSON schema:"
_INSTRUCTION = (
    "To call one, write the following with its name and arguments, then wait for the result. "
    "If you need none, answer as usual."
)

_QUESTION = {"role": "user", "content": "?"}
_EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}
_ID = "call_" + "0" * 24
_FIRST = {"id": _ID, "type": "function", "function": _EXAMPLE}
_CALL: Json = {"role": "assistant", "content": "", "tool_calls": [_FIRST]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "probe_result"}
_TOOL = PROBE_TOOL


class _Habits(Struct, frozen=True):
    """The form in which a template reads past calls, beyond what transformers documents."""

    named_results: bool  # some templates fail on a result without the function's name
    text_arguments: bool  # DeepSeek's need arguments as JSON text, not as an object
    null_content: bool  # DeepSeek's look for calls only in a turn whose content is null
    short_ids: bool  # Mistral's refuse a call id unless it has nine characters
    named_ids: bool  # Kimi's write the id where the model writes the function's name

    def fit(self, turns: Turns) -> Turns:
        if self == _NO_HABITS:
            return turns
        fitted: Turns = []
        numbers = count()
        for turn, results in exchanges(named_results(turns) if self.named_results else turns):
            if "tool_calls" in turn:
                calls = [self._call(call, next(numbers)) for call in turn["tool_calls"]]
                content = turn["content"] or (None if self.null_content else "")
                fitted.append(turn | {"content": content, "tool_calls": calls})
                pairs = zip(results, calls, strict=False)
                fitted += [result | {"tool_call_id": call["id"]} for result, call in pairs]
            elif "tool_call_id" in turn:
                fitted.append(turn | {"tool_call_id": self._id(turn["tool_call_id"])})
            else:
                fitted.append(turn)
        return fitted

    def _call(self, call: Json, number: int) -> Json:
        function = call["function"]
        if self.text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": json_text(function["arguments"])}
        id = f"functions.{function['name']}:{number}" if self.named_ids else self._id(call["id"])
        return call | {"id": id, "function": function}

    def _id(self, id: str) -> str:
        fits = not self.short_ids or len(id) == 9
        return id if fits else hashlib.sha256(str(id).encode()).hexdigest()[:9]


_NO_HABITS = _Habits(False, False, False, False, False)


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
        self._example = self._native_example() or call_in_words(_EXAMPLE)
        # If the template cannot show tools or calls, the prompt describes the plain syntax, and
        # the model will write that instead of its family's.
        native = self._lists_tools or self._habits
        self.call_family = self.family if native else _PLAIN_FAMILY
        spell: Callable[[Turns], Turns] | None = self._habits.fit if self._habits else None
        if self._lists_tools and not spell and self.family.past_calls:
            spell = partial(_with_written_calls, self.family)
        self._schemas = SchemaFitter(self._template)
        self._without_tools = Fitter(self._default, with_tools=False, spell=None)
        self._unlisted = Fitter(self._template, with_tools=False, spell=spell)
        self._listed = Fitter(self._template, with_tools=True, spell=spell)
        self._descriptions = Topic[str]()

    def render(self, chat: TemplateInput, tools: Sequence[Json], memo: Memo = NO_MEMO) -> str:
        if not tools:
            native = not self._needs_tools and any(map(_is_of_tools, chat.messages))
            return (self._unlisted if native else self._without_tools).render(chat, (), memo)
        if not self._lists_tools:
            describe = partial(self._description, tools)
            description = memo.recall(self._descriptions, large_json.dumps(tools), describe)
            described = with_instruction(chat.messages, description)
            return self._unlisted.render(replace(chat, messages=described), (), memo)
        try:
            return self._listed.render(chat, self._schemas.fit(tools, memo), memo)
        except TooCostly:
            raise
        except GatewayError:
            with suppress(GatewayError):  # it may have failed on one of a schema's values
                return self._listed.render(chat, [*map(flattened, tools)], memo)
            raise

    def _try(self, messages: list[Json], tools: Sequence[Json] = (), opens: bool = True) -> str:
        return self._template.attempt(TemplateInput(messages, add_generation_prompt=opens), tools)

    def _find_habits(self) -> _Habits | None:
        for named, text_arguments, null_content, short_ids in product((False, True), repeat=4):
            habits = _Habits(named, text_arguments, null_content, short_ids, self.family.named_ids)
            prompt = self._try(habits.fit([_QUESTION, _CALL, _RESULT]), [_TOOL])
            shown = all(
                one in prompt for one in ("function_name", "parameter_name", "probe_result")
            )
            if shown and "{'parameter_name'" not in prompt:  # which is Python's spelling
                return habits
        return None

    def _call_turn(self) -> str:
        turn = (
            self._try(self._habits.fit([_QUESTION, _CALL]), [_TOOL], False) if self._habits else ""
        )
        return turn.rpartition("?")[2].rpartition("</think>")[2]

    def _writes_another_syntax(self) -> bool:
        """A template may hold a family's sign and still write its calls in some other way."""
        family, turn = self.family, self._call_turn()
        if family.bare_calls or family.python or family.headers or "parameter_name" not in turn:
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

    def _description(self, tools: Sequence[Json]) -> str:
        listed = "\n".join(map(json_text, tools))
        return f"{_INTRODUCTION}\n<tools>\n{listed}\n</tools>\n\n{_INSTRUCTION}\n{self._example}"


def _with_written_calls(family: Family, turns: Turns) -> Turns:
    """For a template that lists tools and leaves it to the text of a turn to hold its calls."""
    written = [dict(turn) for turn in turns]
    for turn in written:
        if calls := turn.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            turn["content"] = (turn["content"] or "") + write_calls(family, functions)
    return written


def _is_of_tools(turn: Json) -> bool:
    return turn["role"] == "tool" or "tool_calls" in turn
