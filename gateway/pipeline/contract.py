"""What a finished answer must be: its format, and the tool calls that were asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gateway import grammar
from gateway.core.events import Delta
from gateway.core.request import Format, Json, Tools


@dataclass(frozen=True, slots=True)
class Breach:
    param: str
    problem: str


class Contract:
    """Compiling one may be slow, and refuses a format or a tool schema that cannot be used."""

    def __init__(self, format: Format | None, tools: Tools | None) -> None:
        self._forced = bool(tools and tools.required)
        self._format = None if self._forced else format
        self._check = grammar.compile_check(format) if format else None
        checked = (
            [one for one in tools.allowed if self._forced or one.get("strict")] if tools else []
        )
        self._arguments = {one["name"]: grammar.compile_check(_arguments(one)) for one in checked}
        # The backend's grammar. With tools it would rule out a call, so a first try goes without.
        self.grammar = _call_format(checked) if self._forced else format
        self.open_first = bool(tools and self._format)

    def judge(self, answer: Delta) -> Breach | None:
        """Also marks an answer that the token limit left unfinished as not worth caching."""
        finish = answer.finish
        assert finish
        cut = finish.cause == "length"
        if finish.problem:
            return Breach("tools", finish.problem)
        for call in answer.calls:
            if check := self._arguments.get(call.name or ""):
                problem = check.problem(call.arguments, cut and call is answer.calls[-1])
                if problem:
                    return Breach("tools", f"in the arguments of {call.name}, {problem}")
        may_be_cut = self._forced or (self._format and self._format.regex is None)
        if answer.calls or (cut and not answer.text and may_be_cut):
            finish.cacheable = not cut
            return None
        if self._forced:
            return Breach("tool_choice", "it is text, and not a call")
        if self._format and self._check:
            finish.cacheable = not cut or self._check.complete(answer.text)
            if problem := self._check.problem(answer.text, cut):
                return Breach(self._format.param, problem)
        return None


def _arguments(function: Json) -> Format:
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    return Format(schema={"type": "object"} | schema, param="tools")


def _call_format(functions: list[Json]) -> Format:
    """One call of any of the functions, as the bare JSON that every family's parser reads."""
    calls = []
    definitions: Json = {}
    for place, function in enumerate(functions):
        rename = f"f{place}x{{}}".format  # the functions' own $defs may share names
        arguments = _renamed(grammar.outline(_arguments(function), arguments=True), rename)
        definitions |= {rename(name): one for name, one in arguments.pop("$defs", {}).items()}
        name = {"type": "string", "enum": [function["name"]]}
        calls.append(
            {
                "type": "object",
                "properties": {"name": name, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema: Json = calls[0] if len(calls) == 1 else {"anyOf": calls}
    return Format(schema=schema | ({"$defs": definitions} if definitions else {}), param="tools")


def _renamed(schema: Any, rename: Callable[[str], str]) -> Any:
    if isinstance(schema, list):
        return [_renamed(one, rename) for one in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        return schema | {"$ref": "#/$defs/" + rename(schema["$ref"].removeprefix("#/$defs/"))}
    if isinstance(schema.get("enum"), list):  # its values are data, whatever they look like
        return schema
    return {name: _renamed(one, rename) for name, one in schema.items()}
