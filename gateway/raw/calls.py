"""The backend call for each prompt of a job. All are checked before any is made."""

import asyncio
from functools import partial

from gateway.core.errors import invalid, prompt_too_long
from gateway.core.request import BackendCall, Chat, Prompt, RawPrompt
from gateway.raw.prompt import Encoder
from gateway.upstream.attempts import consult
from gateway.raw.failover import count_by_generating
from gateway.pipeline.job import Job


async def prepare_calls(job: Job) -> list[BackendCall]:
    request, profile = job.request, job.profile
    encoder = Encoder(profile, partial(consult, job.model))
    ids = profile.markers.special_ids if profile.dialect.can.stop_ids else {}
    ends = () if job.sampling.ignore_eos else profile.extra_ends
    endings = dict.fromkeys((*request.stops, *ends))
    stop_ids = tuple(ids[stop] for stop in endings if stop in ids)
    wanted = [stop for stop in endings if stop not in ids]
    stops = tuple(stop for stop in wanted if _can_give(job, stop))[: profile.dialect.can.stops]
    prefill = request.prefill != "no"
    # A stop that the backend is not given can only save time if the gateway sees it arrive.
    stream = (request.stream or len(stops) < len(wanted)) and not prefill
    logprobs = job.model.options.nan_check or request.logprobs is not None
    stream = stream or (profile.dialect.can.whole_needs_logprobs and not logprobs)
    markers = tuple(sorted(profile.chat_markers.parsed)) if isinstance(request.input, Chat) else ()
    calls: list[BackendCall] = []
    for source in job.prompts:
        if calls:
            await asyncio.sleep(0)  # a batch of prompts must not hold up other requests
        prompt = await _prompt(job, encoder, source)
        limit = _limit(job, prompt)
        if limit is not None and job.sampling.min_tokens > limit:
            raise invalid("min_tokens", f"min_tokens: should be at most the limit of {limit}.")
        call = BackendCall(
            prompt,
            job.sampling,
            limit,
            stream,
            stops,
            top_logprobs=request.logprobs or 0,
            prefill=prefill,
            adapter=request.adapter,
            stop_ids=stop_ids,
            resumable=_resumable(job, prompt, limit),
            logprobs=logprobs,
            shows_logprobs=request.logprobs is not None,
            markers=markers,
            vocabulary=profile.tokenizing.vocabulary,
        )
        calls.append(call)
    return calls


def _resumable(job: Job, prompt: Prompt, limit: int | None) -> bool:
    most = job.profile.max_input
    fits = most is None or (prompt.tokens or 0) + (limit or 0) - 1 <= most
    return fits and not job.profile.encoder_decoder


def _can_give(job: Job, stop: str) -> bool:
    can, markers = job.profile.dialect.can, job.profile.markers
    if can.stop_ids and markers.inside(stop):  # its text has no special tokens to match
        return False
    profile, request = job.profile, job.request
    # A backend would also stop inside a thought or a call, where the caller's stops do not apply.
    parsed = isinstance(request.input, Chat) and (profile.thinks or request.tools)
    if parsed and stop not in profile.extra_ends:
        return False
    return len(stop) <= can.stop_length and not markers.within_a_marker(stop)


async def _prompt(job: Job, encoder: Encoder, source: RawPrompt) -> Prompt:
    if job.request.truncate and isinstance(source, str):
        source = await encoder.truncated(source, job.request.truncate)
    prompt = await encoder.prompt(source, rendered=isinstance(job.request.input, Chat))
    if prompt.ids == []:
        raise invalid("prompt", "The prompt is empty, and this model needs at least one token.")
    unbounded = prompt.tokens is None and job.request.max_tokens is None
    if unbounded and job.profile.dialect.can.needs_limit:
        return Prompt(prompt.text, None, await count_by_generating(job, prompt))
    return prompt


def _limit(job: Job, prompt: Prompt) -> int | None:
    """The caller's own limit must fit the context, as at OpenAI. A default shrinks to fit."""
    profile, asked = job.profile, job.request.max_tokens
    default: int | None = profile.defaults.get("max_tokens", job.request.default_max_tokens)
    if prompt.tokens and profile.max_input and prompt.tokens > profile.max_input:
        raise prompt_too_long(prompt.tokens, profile.max_input)
    if prompt.tokens is None or profile.context is None:
        return default if asked is None else asked
    room = profile.context - prompt.tokens
    if asked is None:
        return min(room, default or room)
    if asked > room:
        raise prompt_too_long(prompt.tokens, profile.context, asked)
    return asked
