"""One reply of a chat route: its steps in, clean deltas out."""

import math
from itertools import groupby

import orjson

from gateway.core.events import Delta, Deltas, Finish, Part, Step, Token, ToolCallPart
from gateway.core.messages import Reasoning
from gateway.core.request import Request, Tools
from gateway.core.trace import AttemptRecord
from gateway.core.usage import Usage
from gateway.hosted.model import HostedModel
from gateway.raw.logprobs import describe
from gateway.raw.output.cleaner import Cleaner
from gateway.resources.threads import take_turn
from gateway.upstream.dialects.openai import Calling, ChatStep, Thinking

_CHARACTERS_PER_TOKEN = 4  # for what the server does not count
_TOKENS_PER_TURN = 64


class Answer:
    """Calls are held until the end, since their pieces may come mixed, or prove broken."""

    def __init__(
        self,
        request: Request,
        model: HostedModel,
        index: int,
        usage: Usage,
        record: AttemptRecord | None,
    ) -> None:
        self._request, self._index, self._usage, self._record = request, index, usage, record
        keeps_tokens = request.logprobs is not None or record is not None
        self.cleaner = Cleaner(model.markers, request.stops, None, keeps_tokens)
        self._passes_unknown = model.backends.options.on_unknown_tool == "pass"
        self._calls: dict[int, list[Calling]] = {}
        self._last: Step | None = None
        self._earlier_tokens = usage.completion_tokens  # of rejected attempts
        self._tokens = self._thought_tokens = 0  # estimates

    async def read(self, step: Step) -> Deltas:
        self._last = step
        for kind, run in groupby(step.tokens, type):
            if self.cleaner.cause:
                break
            tokens = list(run)
            self._count(tokens, kind is Thinking)
            if kind is Thinking:
                yield Delta(self._index, [Reasoning("".join([token.text for token in tokens]))])
            elif kind is Token:
                async for delta in self._clean(Step(tokens)):
                    yield delta
            for piece in tokens:
                if isinstance(piece, Calling):
                    self._calls.setdefault(piece.call, []).append(piece)
        if step.end and not self.cleaner.cause:
            async for delta in self._clean(Step([], step.end)):
                yield delta

    def _count(self, tokens: list[Token], are_thoughts: bool) -> None:
        """A piece of a stream is usually one token, but a long one cannot be."""
        count = sum([max(1, len(token.text) // _CHARACTERS_PER_TOKEN) for token in tokens])
        self._tokens += count
        self._thought_tokens += count * are_thoughts
        self._usage.completion_tokens = self._earlier_tokens + self._tokens
        if self._record is not None and type(tokens[0]) is Token:
            self._record.tokens += tokens

    async def _clean(self, step: Step) -> Deltas:
        cleaner, alternatives = self.cleaner, self._request.logprobs
        parts = cleaner.feed(step)
        while True:
            delta, is_behind = Delta(self._index, parts), cleaner.behind
            if alternatives is not None or self._record is not None:
                tokens, more = cleaner.take_tokens(_TOKENS_PER_TURN)
                is_behind = is_behind or more
                if alternatives is not None:
                    describe(tokens, alternatives, None)
                    delta.tokens = tokens
            if delta.parts or delta.tokens:
                yield delta
            if not is_behind:
                return
            await take_turn()
            parts = cleaner.resume() if cleaner.behind else ()

    def finish(self) -> Delta:
        cleaner, last = self.cleaner, self._last
        assert cleaner.cause and last
        prompt_tokens = last.prompt_tokens or self._usage.prompt_tokens
        finish = Finish(cleaner.cause, prompt_tokens, self._tokens, stop=cleaner.stop)
        finish.cached_tokens, finish.reasoning_tokens = last.cached_tokens, self._thought_tokens
        if isinstance(last, ChatStep) and cleaner.cause != "stop":
            finish.completion_tokens = last.completion_tokens or self._tokens
            thought = last.reasoning_tokens or self._thought_tokens
            finish.reasoning_tokens = min(thought, finish.completion_tokens)
        self._usage.prompt_tokens = prompt_tokens
        self._usage.completion_tokens = self._earlier_tokens + finish.completion_tokens
        calls = self._whole_calls(finish)
        finish.calls = len(calls)
        is_cut_in_thought = cleaner.cause == "length" and finish.reasoning_tokens > 0
        finish.empty = cleaner.empty and not (calls or is_cut_in_thought or finish.problem)
        if (record := self._record) is not None:
            record.tokens_read, record.end = cleaner.count, cleaner.cause
            record.stop = cleaner.stop if cleaner.trimmed else None
        return Delta(self._index, calls, finish=finish)

    def _whole_calls(self, finish: Finish) -> list[Part]:
        tools = self._request.tools
        if tools is None or finish.cause == "stop":
            return []
        calls: list[Part] = []
        wanted = list(self._calls.values())[: None if tools.parallel else 1]
        for pieces in wanted:
            name = next((piece.name for piece in pieces if piece.name), "")
            arguments = "".join([piece.text for piece in pieces])
            is_cut = finish.cause == "length" and pieces is wanted[-1]
            if not is_cut:
                arguments = arguments.strip() or "{}"
            if not self._may_call(name, tools):
                finish.problem = f"it calls {name[:128]!r}, which is not one of the tools"
            elif not (is_cut or _is_object(arguments)):
                finish.problem = f"the arguments of {name} are not a JSON object"
            if finish.problem:
                return []
            calls.append(ToolCallPart(len(calls), name, arguments))
        return calls

    def _may_call(self, name: str, tools: Tools) -> bool:
        if any(function["name"] == name for function in tools.allowed):
            return True
        is_unknown = bool(name) and all(function["name"] != name for function in tools.offered)
        return is_unknown and self._passes_unknown and not tools.required


def estimated_tokens(characters: int) -> int:
    return math.ceil(characters / _CHARACTERS_PER_TOKEN)


def _is_object(text: str) -> bool:
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False
