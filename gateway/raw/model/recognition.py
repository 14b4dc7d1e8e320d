"""What a template shows of how its model thinks, and whether its calls can be read."""

import json
from dataclasses import dataclass
from itertools import product

from gateway.core.request import Json
from gateway.raw.fitting.fitter import PROBE_TOOL
from gateway.raw.model.template import ChatTemplate, TemplateInput
from gateway.raw.model.tooling import Tooling
from gateway.raw.parsing import Family, reads_call
from gateway.raw.parsing.prompt import opening
from gateway.raw.parsing.syntax import CHANNEL, CONTROL, END, MESSAGE, START

_QUESTION = {"role": "user", "content": "probe_question"}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_LONGEST_BRIDGE = 64
_UNKNOWN = (
    "The chat template {does} in a syntax that the gateway does not know, so a call may arrive as "
    "text or fail. Force calls with tool_choice, or set family if one in docs/families.md fits."
)


@dataclass(frozen=True)
class Thinking:
    opens_itself: bool  # the model may open a thought that the prompt has not
    bridge: str  # what stands between a closed thought and the answer


def find_thinking(template: ChatTemplate, family: Family) -> Thinking:
    if family.headers:
        return Thinking(True, f"{START}assistant{CHANNEL}final{MESSAGE}")
    knows_thoughts = family.thinks_unasked or any(
        marker in template.source for marker in family.thought_markers
    )
    # A template that can open a thought has turned thinking off wherever it opens none.
    switched_on = template.attempt(TemplateInput([_QUESTION], _THINKING_ON))
    opens_itself = knows_thoughts and not opening(family, switched_on).closer
    return Thinking(opens_itself, _bridge(template, family))


def _bridge(template: ChatTemplate, family: Family) -> str:
    answer = {"role": "assistant", "content": "probe_answer"}
    answer |= dict.fromkeys(("reasoning_content", "thinking"), "probe_thought")
    turn = template.attempt(TemplateInput([_QUESTION, answer], _THINKING_ON, False))
    before, found, _ = turn.partition("probe_question")[2].partition("probe_answer")
    for closer in (*dict(family.thoughts).values(), END):
        _, closed, between = before.rpartition(closer)
        if found and closed and len(between) <= _LONGEST_BRIDGE:
            return between
    if wrapper := next(filter(CONTROL.search, dict(family.wrappers)), ""):
        return wrapper
    return "" if CONTROL.search(family.thoughts[0][1]) else "\n\n"


def syntax_warning(template: ChatTemplate, tooling: Tooling) -> str | None:
    """A template that has no tools at all is no cause: the prompt then teaches a known syntax."""
    if turn := _written_call(template):
        readable = reads_call(tooling.call_family, turn, "probe_tool", {"a": "probe_value"})
        return None if readable else _UNKNOWN.format(does="writes tool calls")
    lists_tools = "probe_tool" in template.attempt(TemplateInput([_QUESTION]), [PROBE_TOOL])
    return (
        _UNKNOWN.format(does="asks for tool calls") if lists_tools and not tooling.known else None
    )


def _written_call(template: ChatTemplate) -> str:
    """The prompt from an assistant's turn with a call on, or nothing if the call is left out."""
    arguments = {"a": "probe_value"}
    forms = product(
        (arguments, json.dumps(arguments)), ("", None), ("functions.probe_tool:0", "a" * 9)
    )
    for given, content, id in forms:
        function = {"name": "probe_tool", "arguments": given}
        call = {"id": id, "type": "function", "function": function}
        turn: Json = {"role": "assistant", "content": content, "tool_calls": [call]}
        result = {
            "role": "tool",
            "tool_call_id": id,
            "name": "probe_tool",
            "content": "probe_result",
        }
        prompt = template.attempt(TemplateInput([_QUESTION, turn, result]), [PROBE_TOOL])
        written = prompt.rpartition("probe_question")[2].partition("probe_result")[0]
        if "probe_value" in written and "{'a'" not in written:  # which is Python's spelling
            return written
    return ""
