"""One attempt at one choice: raw steps in, clean deltas out."""

from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Literal

from msgspec.structs import replace

from gateway.core.events import Delta, Deltas, Finish, Shortcut, Step, Steps, Token, TokenShortcut
from gateway.core.generator import Attempt
from gateway.core.request import BackendCall, Chat
from gateway.core.trace import AttemptRecord
from gateway.core.usage import Usage
from gateway.raw.failover import count_by_generating, generate
from gateway.raw.logprobs import describe, scored_prompt
from gateway.raw.model.tooling import Tooling
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.splitter import Splitter
from gateway.raw.parsing import Parser
from gateway.raw.prepared import Prepared
from gateway.raw.prompt import Encoder
from gateway.raw.thinking import Thought, may_think
from gateway.raw.word_mark import remove_word_mark, starts_a_text
from gateway.resources.threads import in_thread, take_turn

_LOGPROBS_PER_TURN = 512  # tokens and their alternatives: about a millisecond's work
_WEIGHED_EVERY = 256  # tokens. One in so many is kept from the shortcut


async def write_choice(
    prepared: Prepared, call: BackendCall, attempt: Attempt, usage: Usage
) -> Deltas:
    echo = await _echo(prepared, attempt.index) if prepared.request.echo else ""
    trace = prepared.caller.trace
    record = trace.new_attempt(attempt.index, prepared.profile.markers.ends) if trace else None
    thought = _thought(prepared, call) if call.constraint else None
    answer_call = call
    if thought:
        async with aclosing(thought.write(attempt, usage, record)) as deltas:
            async for reasoning in deltas:
                yield reasoning
        answer_call = await thought.call_for_answer() or replace(call, max_tokens=0)
        attempt = replace(attempt, waited=0)
        thought = None if answer_call is call else thought
    writer = _ChoiceWriter(prepared, answer_call, attempt.index, usage, echo, record, thought)
    shortcut = attempt.shortcut and partial(writer.pass_on, attempt.shortcut)
    steps = _steps(prepared, answer_call, attempt, record, shortcut)
    writer.has_begun = not starts_a_text(prepared, call)
    try:
        async for step in steps:
            if not writer.has_begun:
                writer.has_begun = await remove_word_mark(step, prepared.profile)
            if call.prefill and writer.awaits_scores:
                await writer.score(step.prefill)
            delta = writer.read(step)
            while writer.behind:  # a long step is read in turns, between which others run
                if delta is not None:
                    yield delta
                await take_turn()
                delta = writer.read(None)
            if writer.cleaner.cause and not step.end:
                break
            if delta is not None:
                yield delta
    finally:
        writer.close()
        await steps.aclose()  # which cancels the call if the backend is still writing
    if writer.prompt_tokens is None:
        writer.prompt_tokens = await count_by_generating(prepared, call.prompt)
    yield writer.finish()


class _ChoiceWriter:
    """Fills one delta until it has something to send. The first also gets the echo and scores."""

    def __init__(
        self,
        prepared: Prepared,
        call: BackendCall,
        index: int,
        usage: Usage,
        echo: str,
        record: AttemptRecord | None,
        thought: Thought | None,
    ) -> None:
        """The call's prompt ends with `thought`, if there is one, but that counts as answer."""
        request, profile = prepared.request, prepared.profile
        self._prepared, self._call = prepared, call
        self._splitter = _splitter(prepared, call, thought is not None)
        markers = profile.chat_markers if self._splitter else profile.markers
        if call.sampling.ignore_eos:
            markers = markers.without_ends
        self.record = record
        keep_tokens = request.logprobs is not None or record is not None
        self.cleaner = Cleaner(markers, request.stops, call.max_tokens, keep_tokens, self._splitter)
        self.prompt_tokens = thought.prompt_tokens if thought else call.prompt.tokens
        self._cached_tokens = thought.cached_tokens if thought else None
        self._seed: int | None = None
        self._alternatives = request.logprobs
        self._scored = False
        self.awaits_scores = call.prefill
        self.has_begun = False  # no word mark is left to remove
        self.behind = False  # some of the last step is still to be read
        self._delta = Delta(index, echo=echo)
        self._usage = usage
        self._earlier_tokens = usage.completion_tokens  # of a thought, and of rejected attempts
        self._thought = thought
        usage.prompt_tokens = self.prompt_tokens or 0  # it is read even if no token comes

    async def score(self, prefill: Sequence[Token]) -> None:
        delta, self.awaits_scores = self._delta, False
        scored = partial(scored_prompt, self._prepared, self._call, delta.index, prefill)
        is_long = len(prefill) * (1 + (self._alternatives or 0)) > _LOGPROBS_PER_TURN
        delta.prefill = await in_thread(scored) if is_long else scored()

    def read(self, step: Step | None) -> Delta | None:
        """The delta to send, if there is one yet. The last one is kept for `finish`.

        Without a step, it goes on with the last one.
        """
        delta, cleaner = self._delta, self.cleaner
        if step is None:
            delta.parts = cleaner.resume() if cleaner.behind else ()
        else:
            if step.end or step.prompt_tokens or step.cached_tokens is not None or self.record:
                self._note(step)
            delta.parts = cleaner.feed(step)
        self.behind = cleaner.behind
        self._usage.completion_tokens = self._earlier_tokens + cleaner.count
        if (alternatives := self._alternatives) is not None:
            delta.tokens, more = cleaner.take_tokens(1 + _LOGPROBS_PER_TURN // (2 + alternatives))
            describe(delta.tokens, alternatives, self._prepared.profile.tokenizing.vocabulary)
            self.behind = self.behind or more
            if delta.tokens and self._prepared.request.max_tokens == 1:
                self._show_distribution(delta.tokens[0])
        elif self.record is not None:  # a token is marked only as it is taken
            self.behind = cleaner.take_tokens(_LOGPROBS_PER_TURN)[1] or self.behind
        if (cleaner.cause and not self.behind) or not (delta.parts or delta.tokens):
            return None
        self._delta = Delta(delta.index)
        return delta

    def pass_on(self, shortcut: Shortcut, token: Token) -> bool:
        cleaner = self.cleaner
        if not (self.has_begun and cleaner.count % _WEIGHED_EVERY):
            return False
        if not cleaner.pass_on(token, shortcut):
            return False
        self._usage.completion_tokens += 1
        return True

    def _show_distribution(self, token: Token) -> None:
        """One token with logprobs is a question about the next token, whichever that is."""
        if token.top or not self._alternatives:
            self._scored = True
            if token.shown == "" and self.cleaner.cause != "stop":
                token.shown = None

    def _note(self, step: Step) -> None:
        self._seed = step.seed
        if step.prompt_tokens and not self._thought:
            self.prompt_tokens = self._usage.prompt_tokens = step.prompt_tokens
        if step.cached_tokens is not None and not self._thought:
            self._cached_tokens = step.cached_tokens
        if self.record is not None:
            self.record.tokens += step.tokens

    def close(self) -> None:
        """However the attempt ended."""
        cleaner, splitter, record = self.cleaner, self._splitter, self.record
        self._usage.completion_tokens = self._earlier_tokens + cleaner.count
        if splitter:
            splitter.parser.close()
        if record is not None:
            thought = self._thought.count if self._thought else 0
            record.tokens_read, record.end = thought + cleaner.count, cleaner.cause
            record.stop = cleaner.stop if cleaner.trimmed else None
            record.parsed = bool(thought or (splitter and (splitter.reasoned or splitter.calls)))

    def finish(self) -> Delta:
        cleaner, splitter, prompt_tokens = self.cleaner, self._splitter, self.prompt_tokens
        assert cleaner.cause and prompt_tokens is not None
        finish = Finish(cleaner.cause, prompt_tokens, cleaner.count, self._seed, stop=cleaner.stop)
        finish.empty = cleaner.empty and self._prepared.request.prefill != "required"
        finish.cached_tokens = self._cached_tokens and min(self._cached_tokens, prompt_tokens)
        if splitter:
            finish.reasoning_tokens = cleaner.thought_count if splitter.reasoned else 0
            finish.calls, finish.problem = splitter.calls, cleaner.problem
        if self._thought:
            finish.completion_tokens += self._thought.count
            finish.reasoning_tokens += self._thought.count
        fills_a_gap = self._prepared.request.suffix is not None  # which may need nothing
        if self._scored or (fills_a_gap and cleaner.cause == "eos"):
            finish.empty = False
        self._count_repairs()
        self._delta.finish = finish
        return self._delta

    def _count_repairs(self) -> None:
        profile = self._prepared.profile
        if self.cleaner.trimmed:
            profile.backends.metrics.repairs(profile.name, "stop_trimmed").inc()
        if self.cleaner.stripped:
            profile.backends.metrics.repairs(profile.name, "special_token_stripped").inc()


def _thought(prepared: Prepared, call: BackendCall) -> Thought | None:
    tooling = prepared.profile.tooling
    if not tooling or call.max_tokens == 0 or _regex_has_thought(call, tooling):
        return None
    family = tooling.call_family if prepared.request.tools else tooling.family
    return Thought(prepared, call, family) if may_think(prepared, family) else None


def _splitter(prepared: Prepared, call: BackendCall, after_thought: bool) -> Splitter | None:
    request, tooling = prepared.request, prepared.profile.tooling
    if not (tooling and isinstance(request.input, Chat)) or _regex_has_thought(call, tooling):
        return None
    tools, prompt = request.tools, "" if after_thought else str(prepared.prompts[0])
    expected = _expected(prepared, call, tooling)
    if tools is None:
        return Splitter(Parser(tooling.family, (), prompt, expected), parallel=True)
    forbidden = None
    if prepared.profile.backends.options.on_unknown_tool == "pass" and not tools.required:
        forbidden = {tool["name"] for tool in tools.offered}  # tool_choice has left these out
    parser = Parser(tooling.call_family, tools.allowed, prompt, expected, forbidden)
    return Splitter(parser, tools.parallel)


def _regex_has_thought(call: BackendCall, tooling: Tooling) -> bool:
    """A regex that describes the thought too makes all of it the answer."""
    if call.format is None or call.format.regex is None:
        return False
    spelled = call.format.regex.replace("\\", "")
    return any(closer in spelled for _, closer in tooling.family.thoughts)


def _expected(
    prepared: Prepared, call: BackendCall, tooling: Tooling
) -> Literal["json", "text", "call"] | None:
    """What the parser can count on the answer to be."""
    tools = prepared.request.tools
    if tools and tools.required:
        return "call"
    if call.format:
        return "json" if call.format.regex is None else "text"
    if tools or tooling.known or prepared.profile.thinks:
        return None
    return "json"  # a thought may still come first; after it, markers are real text


def _steps(
    prepared: Prepared,
    call: BackendCall,
    attempt: Attempt,
    record: AttemptRecord | None,
    shortcut: TokenShortcut | None,
) -> Steps:
    if call.max_tokens == 0:
        if not call.prefill:
            return _nothing()
        # No backend generates zero tokens. The cleaner drops the one that scoring needs.
        call = replace(call, max_tokens=1)
    return generate(prepared, call, attempt, record, shortcut)


async def _nothing() -> Steps:
    yield Step([], "length")


async def _echo(prepared: Prepared, index: int) -> str:
    source = prepared.prompts[index // prepared.request.n]
    if isinstance(source, str):
        return source
    return await Encoder(prepared.profile).decode(source, "echo")
