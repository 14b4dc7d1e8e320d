"""The first backend call for each prompt of a request. All are checked before any is made."""

from gateway.core.errors import Overflow, invalid, prompt_too_long
from gateway.core.garbage import drop_frames
from gateway.core.memo import NO_MEMO
from gateway.core.request import BackendCall, Chat, Prompt, RawPrompt
from gateway.raw.failover import count_by_generating
from gateway.raw.images.prompt import counted, image_prompt
from gateway.raw.images.rendering import Illustrated
from gateway.raw.output.stops import BackendStops, for_backend
from gateway.raw.prepared import Prepared, without_description
from gateway.raw.prompt import Encoder
from gateway.resources.threads import in_thread, take_turn

Source = RawPrompt | Illustrated

_WHOLE_ALTERNATIVES = 4096
_LEAST_ROOM = 1024  # tokens for the answer; with fewer, the client had better shorten its history
_BYTES_PER_TOKEN = 3  # a low guess, for a prompt that nothing can count


async def first_calls(prepared: Prepared) -> list[BackendCall]:
    request, profile = prepared.request, prepared.profile
    is_chat = isinstance(request.input, Chat)
    stops = for_backend(
        request.stops,
        () if prepared.sampling.ignore_eos else profile.extra_ends,
        profile.markers,
        profile.dialect.can,
        parsed=is_chat and bool(profile.thinks or request.tools),
    )
    logprobs = profile.backends.options.nan_check or request.logprobs is not None
    encoder = Encoder(profile, prepared.caller.memo if is_chat else NO_MEMO)
    calls: list[BackendCall] = []
    for source in prepared.prompts:
        if calls:
            await take_turn(len(source))  # a batch of prompts must not hold up other requests
        make = _described if prepared.described else _prompt
        prompt = await make(prepared, encoder, prepared.illustrated or source)
        limit = _limit(prepared, prompt)
        if limit is not None and prepared.sampling.min_tokens > limit:
            raise invalid("min_tokens", f"min_tokens: should be at most the limit of {limit}.")
        call = BackendCall(
            prompt,
            prepared.sampling,
            limit,
            _streams(prepared, stops, logprobs, limit),
            stops.texts,
            top_logprobs=request.logprobs or 0,
            prefill=request.prefill != "no",
            adapter=request.adapter,
            stop_ids=stops.ids,
            resumable=_resumable(prepared, prompt, limit),
            logprobs=logprobs,
            shows_logprobs=request.logprobs is not None,
            markers=profile.chat_markers.parsed_in_order if is_chat else (),
            vocabulary=profile.tokenizing.vocabulary,
        )
        calls.append(call)
    return calls


def _streams(prepared: Prepared, stops: BackendStops, logprobs: bool, limit: int | None) -> bool:
    """One reply is cheaper to read than many events, so a stream needs a reason."""
    if prepared.profile.dialect.can.whole_needs_logprobs and not logprobs:
        return True
    request = prepared.request
    # A whole reply could be neither counted nor cut short while it is being written.
    large = bool(request.logprobs) and (limit or 0) * (request.logprobs or 0) > _WHOLE_ALTERNATIVES
    watched = not stops.complete or prepared.caller.metered or large
    return (request.stream or watched) and request.prefill == "no"


def _resumable(prepared: Prepared, prompt: Prompt, limit: int | None) -> bool:
    most = prepared.profile.max_input
    fits = most is None or (prompt.tokens or 0) + (limit or 0) - 1 <= most
    return fits and not prepared.profile.encoder_decoder


async def _prompt(prepared: Prepared, encoder: Encoder, source: Source) -> Prompt:
    if isinstance(source, Illustrated):
        return await _with_images(prepared, source)
    if prepared.request.truncate and isinstance(source, str):
        source = await encoder.truncated(source, prepared.request.truncate)
    rendered = isinstance(prepared.request.input, Chat) or bool(prepared.request.suffix)
    prompt = await encoder.prompt(source, rendered)
    if prompt.ids is not None and not prompt.ids:
        raise invalid("prompt", "The prompt is empty, and this model needs at least one token.")
    needs_count = prompt.tokens is None and prepared.profile.dialect.can.needs_limit
    if needs_count and (prepared.request.max_tokens is None or is_ceiling(prepared)):
        return Prompt(prompt.text, None, await count_by_generating(prepared, prompt))
    return prompt


async def _with_images(prepared: Prepared, illustrated: Illustrated) -> Prompt:
    """Counting costs a backend call, so it is done only if something depends on the count."""
    prompt = await image_prompt(prepared, illustrated)
    needs_limit = prepared.request.max_tokens is None and prepared.profile.dialect.can.needs_limit
    if needs_limit or is_ceiling(prepared) or prepared.caller.metered:
        return await counted(prepared, prompt)
    return prompt


async def _described(prepared: Prepared, encoder: Encoder, source: Source) -> Prompt:
    """The prompt that shows the format, unless that leaves the answer too little room."""
    context = prepared.profile.context
    try:
        prompt = await _prompt(prepared, encoder, source)
        if context is None:
            return prompt
        tokens = prompt.tokens or len(prompt.text.encode()) // _BYTES_PER_TOKEN
        limit = _limit(prepared, Prompt("", None, tokens))
        if limit == prepared.request.max_tokens or context - tokens >= min(
            _LEAST_ROOM, context // 4
        ):
            return prompt
    except Overflow as error:
        drop_frames(error)
    return await _prompt(prepared, encoder, await in_thread(without_description, prepared))


def is_ceiling(prepared: Prepared) -> bool:
    """Whether a chat's limit is above half the context, and may be more than the room left."""
    asked, context = prepared.request.max_tokens, prepared.profile.context
    if not (asked and context and 2 * asked > context and prepared.is_chat):
        return False
    most_tokens = 4 * len(prepared.prompts[0]) + 16  # a token for each byte, and the backend's own
    return most_tokens + asked > context or prepared.illustrated is not None


def _limit(prepared: Prepared, prompt: Prompt) -> int | None:
    """The caller's own limit must fit the context, as at OpenAI. A default or a ceiling shrinks."""
    profile, asked = prepared.profile, prepared.request.max_tokens
    default: int | None = profile.defaults.get("max_tokens", prepared.request.default_max_tokens)
    if prompt.tokens and profile.max_input and prompt.tokens > profile.max_input:
        raise prompt_too_long(prompt.tokens, profile.max_input)
    if prompt.tokens is None or profile.context is None:
        return default if asked is None else asked
    room = profile.context - prompt.tokens
    if asked is None:
        return min(room, default or room)
    if asked <= room:
        return asked
    if room >= _LEAST_ROOM and profile.backends.options.clamp_max_tokens and is_ceiling(prepared):
        return room
    raise prompt_too_long(prompt.tokens, profile.context, asked)
