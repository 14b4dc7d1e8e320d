"""Lets a model think before an answer that a grammar constrains.

An engine applies a grammar from the first token. So the thought is a backend call of its own,
without the grammar, and the answer is a second one, whose prompt ends with the closed thought.
"""

from collections.abc import Sequence
from contextlib import aclosing
from math import inf

from msgspec.structs import replace

from gateway.core.events import Delta, Deltas, Part, Step, Token, join_parts
from gateway.core.generator import Attempt
from gateway.core.request import BackendCall, Chat, Prompt
from gateway.core.trace import AttemptRecord
from gateway.core.usage import Usage
from gateway.raw.continuation import Transcript
from gateway.raw.failover import generate
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.splitter import Splitter
from gateway.raw.parsing import Family
from gateway.raw.parsing.prompt import opening
from gateway.raw.parsing.thought import ThoughtParser
from gateway.raw.prepared import Prepared
from gateway.raw.prompt import Encoder
from gateway.resources.threads import take_turn

_TOKENS_PER_TURN = 64


def may_think(prepared: Prepared, family: Family) -> bool:
    request, profile = prepared.request, prepared.profile
    chat, thinking = request.input, profile.thinking
    if not (thinking and isinstance(chat, Chat)) or profile.encoder_decoder:
        return False
    if request.reasoning_effort == "none" or _is_hidden(family, profile.dialect.facts.dropped):
        return False
    prompt = str(prepared.prompts[0])
    if opening(family, prompt).closer:
        return True
    is_closed = prompt[-256:].rstrip().endswith(tuple(dict(family.thoughts).values()))
    return thinking.opens_itself and not (is_closed or chat.continue_final_message)


def _is_hidden(family: Family, dropped: frozenset[str]) -> bool:
    """Whether the engine leaves no trace of a token that marks where a thought begins or ends."""
    markers = " ".join(family.inner if family.headers else family.thought_markers)
    return any(token in markers for token in dropped & family.markers)


class Thought:
    """The first part of one attempt. Tokens that turn out to be no thought are not counted."""

    def __init__(self, prepared: Prepared, call: BackendCall, family: Family) -> None:
        tools = prepared.request.tools
        self.count = 0
        self.prompt_tokens = call.prompt.tokens
        self.cached_tokens: int | None = None
        self._prepared, self._call = prepared, call
        self._parser = ThoughtParser(
            family, tools.allowed if tools else (), str(prepared.prompts[0])
        )
        self._splitter = Splitter(self._parser, parallel=True)
        markers = prepared.profile.chat_markers
        self._cleaner = Cleaner(markers, (), call.max_tokens, False, self._splitter)
        self._transcript = Transcript()
        self._reasoning: list[str] = []

    async def write(self, attempt: Attempt, usage: Usage, record: AttemptRecord | None) -> Deltas:
        free = replace(self._call, constraint=None, format=None, written_for=None)
        free = replace(free, stream=True, top_logprobs=0, shows_logprobs=False)
        earlier, usage.prompt_tokens = usage.completion_tokens, self.prompt_tokens or 0
        tokens: list[Token] = []
        try:
            async with aclosing(generate(self._prepared, free, attempt, record)) as steps:
                async for step in steps:
                    parts = await self._read(step, None if record is None else tokens)
                    usage.completion_tokens = earlier + self._cleaner.count
                    if parts:
                        self._reasoning += [part.text for part in parts]
                        yield Delta(attempt.index, parts)
                    if self._is_over:
                        break
        finally:
            self._parser.close()
            counts = (
                self._parser.opener or self._splitter.reasoned or self._is_closed or self._is_cut
            )
            self.count = self._cleaner.count if counts else 0
            usage.completion_tokens = earlier + self.count
            if record is not None and self.count:
                record.tokens += [replace(token, shown="") for token in tokens]

    @property
    def _is_over(self) -> bool:
        return self._parser.is_over or self._cleaner.cause is not None

    @property
    def _is_cut(self) -> bool:
        return self._cleaner.cause == "length" and bool(self._parser.closer)

    @property
    def _is_closed(self) -> bool:
        """By the model itself, and at the end of a token."""
        closer = self._parser.closer.encode()
        return bool(closer) and self._transcript.text.rstrip().endswith(closer)

    async def _read(self, step: Step, kept: list[Token] | None) -> list[Part]:
        """A token at a time, since those after the thought's end must not count."""
        self.prompt_tokens = step.prompt_tokens or self.prompt_tokens
        if step.cached_tokens is not None:
            self.cached_tokens = step.cached_tokens
        parts: list[Part] = []
        for number, token in enumerate(step.tokens, 1):
            parts += await self._clean(Step([token]))
            self._transcript.add(Step([token]))
            if kept is not None:
                kept.append(token)
            if self._is_over:
                return join_parts(parts)
            if number % _TOKENS_PER_TURN == 0:
                await take_turn()
        if step.end:
            parts += await self._clean(Step([], step.end))
        return join_parts(parts)

    async def _clean(self, step: Step) -> list[Part]:
        parts = [*self._cleaner.feed(step)]
        while self._cleaner.behind:
            await take_turn()
            parts += self._cleaner.resume()
        return parts

    async def call_for_answer(self) -> BackendCall | None:
        """The constrained call, or None if the thought has left no room for one."""
        call, profile, parser = self._call, self._prepared.profile, self._parser
        if not parser.closer:
            return call
        left = None if call.max_tokens is None else call.max_tokens - self.count
        if self._is_cut or (left is not None and left <= 0):
            return None
        prompt = await self._with_thought()
        if profile.max_input and (prompt.tokens or 0) > profile.max_input:
            # TGI takes a shorter prompt than its context. The answer must do without the thought.
            prompt = await self._followed_by(parser.opener + parser.closer)
        if left and prompt.tokens and profile.context:
            left = min(left, profile.context - prompt.tokens)
        if (left is not None and left <= 0) or (prompt.tokens or 0) > (profile.max_input or inf):
            return None if self.count else call
        return replace(call, prompt=prompt, max_tokens=left)

    async def _with_thought(self) -> Prompt:
        parser, transcript = self._parser, self._transcript
        if self._is_closed:
            return await self._followed_by(transcript.text.decode(), transcript.ids)
        return await self._followed_by(f"{parser.opener}{''.join(self._reasoning)}{parser.closer}")

    async def _followed_by(self, thought: str, ids: Sequence[int] | None = None) -> Prompt:
        profile, prompt = self._prepared.profile, self._call.prompt
        assert profile.thinking
        encoder, bridge = Encoder(profile), profile.thinking.bridge
        if thought[-1].isspace():
            bridge = bridge.lstrip()
        if prompt.ids is not None:
            ids = [*(await encoder.encode(thought) if ids is None else ids)]
            if bridge:  # whitespace that is encoded alone would get SentencePiece's word mark
                ids += await (
                    encoder.encode(bridge) if bridge.strip() else encoder.plain(bridge, False)
                )
        return await encoder.continued(prompt, thought + bridge, ids)
