"""Reads one choice's raw steps, and yields its clean deltas."""

from asyncio import CancelledError
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Literal

from msgspec.structs import replace

from gateway import telemetry
from gateway.core.events import LOGPROB_FLOOR, Delta, Deltas, Finish, Step, Steps, Token
from gateway.core.request import BackendCall, Chat
from gateway.raw.prompt import Encoder
from gateway.raw.model.vocabulary import Vocabulary
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.splitter import Splitter
from gateway.raw.parsing import Parser
from gateway.upstream.attempts import consult
from gateway.raw.failover import count_by_generating, generate
from gateway.pipeline.job import Job
from gateway.raw.scoring import scored_prompt, spell_alternatives


async def cleaned(job: Job, call: BackendCall, index: int, deadline: float) -> Deltas:
    request, profile, trace = job.request, job.profile, job.origin.trace
    splitter = _splitter(job, call)
    markers = profile.chat_markers if splitter else profile.markers
    if job.sampling.ignore_eos:
        markers = markers.without_ends
    keep_tokens = request.logprobs is not None or trace is not None
    cleaner = Cleaner(markers, request.stops, call.max_tokens, keep_tokens, splitter)
    prompt_tokens, cached_tokens = call.prompt.tokens, None
    delta = Delta(index, echo=await _echo(job, index) if request.echo else "")
    unscored, abandoned = call.prefill, False
    steps = _steps(job, call, index, deadline)
    if trace is not None:
        steps = trace.attempt(steps, job, index, cleaner, splitter)
    try:
        async with aclosing(steps):
            async for step in steps:
                prompt_tokens = step.prompt_tokens or prompt_tokens
                if step.cached_tokens is not None:
                    cached_tokens = step.cached_tokens
                delta.text = cleaner.feed(step)
                if request.logprobs is not None:
                    delta.tokens = cleaner.take_tokens()
                    _describe(delta.tokens, request.logprobs, profile.tokenizing.vocabulary)
                if splitter and splitter.has_news:
                    delta.reasoning, delta.calls = splitter.take()
                if unscored:
                    delta.prefill, unscored = scored_prompt(job, call, index, step.prefill), False
                if cleaner.cause:
                    break  # which closes the connection if the backend is still writing
                if delta.text or delta.tokens or delta.reasoning or delta.calls:
                    yield delta
                    delta = Delta(index)
        if prompt_tokens is None:
            prompt_tokens = await count_by_generating(job, call.prompt)
    except CancelledError:
        abandoned = True  # the backend has read the prompt, even if no token has come
        raise
    finally:
        if splitter:
            splitter.parser.close()
        if job.origin.charge and (cleaner.count or cleaner.cause or abandoned):
            job.origin.charge(cleaner.count + (0 if index % request.n else prompt_tokens or 0))
    assert cleaner.cause
    empty = cleaner.empty and request.prefill != "required"
    delta.finish = Finish(cleaner.cause, prompt_tokens, cleaner.count, step.seed, empty)
    delta.finish.cached_tokens = cached_tokens and min(cached_tokens, prompt_tokens)
    if splitter:
        delta.finish.reasoning_tokens = cleaner.thought_count if splitter.reasoned else 0
        delta.finish.calls, delta.finish.problem = splitter.calls, cleaner.problem
    if cleaner.trimmed:
        telemetry.repairs(profile.name, "stop_trimmed").inc()
    if cleaner.stripped:
        telemetry.repairs(profile.name, "special_token_stripped").inc()
    yield delta


def _splitter(job: Job, call: BackendCall) -> Splitter | None:
    request, tooling = job.request, job.profile.tooling
    if not (tooling and isinstance(request.input, Chat)):
        return None
    tools, prompt = request.tools, str(job.prompts[0])
    constraint: Literal["json", "text", "call"] | None = None
    if tools and tools.required:
        constraint = "call"
    elif request.format and call.constraint:
        constraint = "json" if request.format.regex is None else "text"
        spelled = (request.format.regex or "").replace("\\", "")
        if any(closer in spelled for _, closer in tooling.family.thoughts):
            return None  # the regex describes the thought too, so all of it is the answer
    elif not (tools or tooling.known or job.profile.thinks):
        constraint = "json"  # a thought may still come first; after it, markers are real text
    if tools is None:
        return Splitter(Parser(tooling.family, (), prompt, constraint), parallel=True)
    return Splitter(Parser(tooling.call_family, tools.allowed, prompt, constraint), tools.parallel)


def _steps(job: Job, call: BackendCall, index: int, deadline: float) -> Steps:
    if call.max_tokens == 0:
        if not call.prefill:
            return _nothing()
        # No backend generates zero tokens. The cleaner drops the one that scoring needs.
        call = replace(call, max_tokens=1)
    steps = generate(job, call, job.affinity(index), deadline)
    return _without_word_mark(steps) if job.profile.encoder_decoder else steps


async def _without_word_mark(steps: Steps) -> Steps:
    """A decoder starts a text of its own, so the space of its first word is no part of it."""
    started = False
    async with aclosing(steps):
        async for step in steps:
            for token in step.tokens:
                if not started and token.text and not token.special:
                    token.text, started = token.text.removeprefix(" "), True
            yield step


async def _nothing() -> Steps:
    yield Step([], "length")


async def _echo(job: Job, index: int) -> str:
    source = job.prompts[index // job.request.n]
    if isinstance(source, str):
        return source
    return await Encoder(job.profile, partial(consult, job.model)).decode(source, "echo")


def _describe(tokens: Sequence[Token], alternatives: int, vocabulary: Vocabulary | None) -> None:
    """Give parts of a character their true bytes, and no token more alternatives than asked."""
    for token in tokens:
        token.top = token.top[:alternatives]
        if vocabulary:
            spell_alternatives(token, vocabulary)
        for one in (token, *token.top):
            if one.logprob is None:  # beside a finite logprob, a null is minus infinity
                one.logprob = LOGPROB_FLOOR
            if vocabulary and one.id is None and len(ids := vocabulary.encode(one.text)) == 1:
                one.id = ids[0]
            whole = one.text.isascii() and one.text
            if vocabulary and one.id is not None and one.utf8 is None and not whole:
                spelled = vocabulary.bytes_of(one.id)
                one.utf8 = None if spelled is None else list(spelled)
