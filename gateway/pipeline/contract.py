"""What a finished answer must be: its format, and the tool calls that were asked for."""

from dataclasses import dataclass

from gateway import grammar
from gateway.core.events import Delta
from gateway.core.request import Format, Json, Request, Tools
from gateway.grammar.budget import Budget
from gateway.grammar.calls import call_format
from gateway.grammar.check import TOO_LONG, JsonCheck, RegexCheck
from gateway.grammar.work import Exhausted, Meter

_JUDGING_STEPS = 300_000  # which a request's choices share
_JUDGING_STEPS_PER_CHARACTER = 30
_QUICK_CHARACTERS = 2048
_GRAMMAR_BYTES_PER_CHARACTER = 10  # of the schema: its outline, and the engine's grammar
_OBJECT = frozenset({"object"})


@dataclass(frozen=True, slots=True)
class Breach:
    param: str
    problem: str


class Contract:
    """Compiling one may be slow. It refuses formats and strict tools that cannot be enforced, one
    by one or together. Of a forced tool that is not strict, it enforces what it can.
    """

    def __init__(self, format: Format | None, tools: Tools | None, choices: int = 1) -> None:
        self._forced = bool(tools and tools.required)
        self._format = None if self._forced else format
        self._steps = _JUDGING_STEPS // choices
        budget = Budget()
        schemas = _schemas(budget, format, tools)
        self._check = grammar.compile_check(format) if format else None
        self._arguments = {
            name: JsonCheck(budget.validators[text], _OBJECT) for name, text in schemas.items()
        }
        # The backend's grammar. With tools it would rule out a call, so a first try goes without.
        self.grammar = call_format(schemas) if self._forced else format
        self.open_first = bool(tools and self._format)
        # An estimate. Requests with the same schemas share most of these.
        self.held_bytes = budget.held_bytes
        if isinstance(self._check, RegexCheck):
            self.held_bytes += self._check.held_bytes
        if self._forced:
            self.held_bytes += _GRAMMAR_BYTES_PER_CHARACTER * sum(map(len, schemas.values()))

    def is_quick(self, answer: Delta) -> bool:
        """Whether the answer may be judged on the event loop."""
        length = answer.characters
        checks = [self._check, *(self._arguments.get(call.name or "") for call in answer.calls)]
        return length <= _QUICK_CHARACTERS and all(one.is_quick(length) for one in checks if one)

    def judge(self, answer: Delta) -> Breach | None:
        """Also marks an answer that the token limit left unfinished as not worth caching."""
        try:
            with Meter(self._steps + _JUDGING_STEPS_PER_CHARACTER * answer.characters):
                return self._judge(answer)
        except Exhausted:
            return Breach(
                self._format.param if self._format and not answer.calls else "tools", TOO_LONG
            )

    def _judge(self, answer: Delta) -> Breach | None:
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


def contract_for(request: Request) -> Contract | None:
    if not (request.format or request.tools):
        return None
    return Contract(request.format, request.tools, request.choices)


def needs_compiling(request: Request) -> bool:
    """Most agents' tools are neither strict nor forced, and their contract takes no time."""
    if request.format or not (tools := request.tools):
        return bool(request.format)
    return tools.required or any(one.get("strict") for one in tools.allowed)


def _schemas(budget: Budget, format: Format | None, tools: Tools | None) -> dict[str, str]:
    """The text of the schema that each checked function's arguments must fit."""
    functions = tools.allowed if tools else []
    strict = {one["name"]: _arguments(one) for one in functions if one.get("strict")}
    own = [(None, format)] if format and format.regex is None else []
    texts = dict(zip(strict, budget.require([*own, *strict.items()])[len(own) :], strict=True))
    if not (tools and tools.required):
        return texts
    return {
        one["name"]: texts.get(one["name"]) or budget.afford(_arguments(one)) for one in functions
    }


def _arguments(function: Json) -> Format:
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    return Format(schema={"type": "object"} | schema, param="tools")
