"""A request bound to a model: what is forwarded, what is named as ignored, and what is refused."""

import hashlib

import orjson
from msgspec import Struct
from msgspec.structs import asdict, replace

from gateway.core.caller import Caller
from gateway.core.errors import invalid, unsupported
from gateway.core.messages import Message, Text
from gateway.core.request import GREEDY_BELOW, Chat, RawPrompt, Request, Sampling
from gateway.core.trace import Trace
from gateway.raw.description import describe
from gateway.raw.images.rendering import Illustrated, for_images, illustrate
from gateway.raw.lower_bound import refuse_surely_too_long
from gateway.raw.model.guard import unmark
from gateway.raw.model.profile import Profile, for_infill
from gateway.raw.prompt import render
from gateway.upstream.dialects.base import Capabilities
from gateway.upstream.replica import Replica

_NEUTRAL = asdict(Sampling())


class Prepared(Struct):
    request: Request
    caller: Caller
    profile: Profile
    prompts: tuple[RawPrompt, ...]  # rendered, if the request is a chat
    sampling: Sampling
    ignored: tuple[str, ...]
    adjusted: tuple[str, ...] = ()  # as `name=value`
    is_chat: bool = False  # as it came: a raw prompt that was made a user's turn is none
    described: bool = False  # the prompt shows the format
    broke_off: tuple[Replica, ...] = ()  # an answer that starts again avoids these
    illustrated: Illustrated | None = None  # of a chat with images, which `prompts` only names


def prepare(request: Request, caller: Caller, profile: Profile) -> Prepared:
    can = profile.dialect.can
    _refuse_unsupported(request, can, profile.dialect.name)
    if caller.large_body:
        refuse_surely_too_long(request, profile)
    ignored = [*request.ignored]
    sampling = _sampling(request, profile, ignored)
    if (
        caller.name
        and "cache_salt" in can.hints
        and not profile.backends.options.share_prefix_cache
    ):
        sampling = replace(sampling, cache_salt=_salt(caller.name, sampling.cache_salt))
    if request.prefill == "if_available" and not can.prompt_logprobs:
        request = replace(request, prefill="no")
    is_chat, options = isinstance(request.input, Chat), profile.backends.options
    if request.may_template and options.template_inputs:
        request = _as_user_turn(request)
    adjusted: list[str] = []
    if request.reasoning_effort:
        request = _with_effort(request, request.reasoning_effort, profile, ignored, adjusted)
    shown = (
        describe(request.format) if request.format and is_chat and options.describe_format else ""
    )
    illustrated = None
    if isinstance(request.input, Chat):
        if profile.dialect.facts.dropped:
            _refuse_unreadable(request, profile)
        if images := request.input.images:
            profile = for_images(profile, images)
            illustrated = illustrate(profile, request.input, request.tools, shown)
            prompts: tuple[RawPrompt, ...] = (illustrated.shown(),)
        else:
            prompts = (render(profile, request.input, request.tools, shown, caller.memo),)
    elif request.suffix:
        profile = for_infill(profile)
        assert profile.infill
        prompts = profile.infill.prompts(request.input, request.suffix)
    else:
        prompts = request.input
    prepared = Prepared(
        request, caller, profile, prompts, sampling, (*ignored,), (*adjusted,), is_chat, bool(shown)
    )
    prepared.illustrated = illustrated
    if caller.trace is not None:
        _record(prepared, caller.trace)
    return prepared


def _sampling(request: Request, profile: Profile, ignored: list[str]) -> Sampling:
    """The values that the engine honours. The names of the others are added to `ignored`."""
    hints, values = profile.dialect.can.hints, {}
    if request.format or (request.tools and request.tools.required):
        hints -= {"ignore_eos", "min_tokens"}  # a finished grammar allows only the end token
    for name, value in (profile.defaults | request.sampling).items():
        if name in hints or name in ("temperature", "logit_bias"):
            values[name] = value
        elif name != "max_tokens" and value != _NEUTRAL[name]:
            ignored.append(name)
    sampling, vocabulary = Sampling(**values), profile.tokenizing.vocabulary
    if sampling.logit_bias and vocabulary and max(sampling.logit_bias) >= vocabulary.size:
        raise invalid("logit_bias", f"Token ids must be below {vocabulary.size}.")
    return sampling


def _salt(key_name: str, given: str | None) -> str:
    """No caller can choose another key's. It is made of the name, which outlasts a rotation."""
    return hashlib.sha256(orjson.dumps(["cache_salt", key_name, given])).hexdigest()[:32]


def _as_user_turn(request: Request) -> Request:
    if request.truncate:  # it would cut the template's opening off
        raise unsupported("truncate", "truncate cannot be used with template_inputs.")
    assert isinstance(request.input, tuple)
    return replace(request, input=Chat([Message("user", [Text(str(request.input[0]))])]))


def _with_effort(
    request: Request, asked: str, profile: Profile, ignored: list[str], adjusted: list[str]
) -> Request:
    """The request, with its effort among the chat's variables. The caller's own override it."""
    chat, template = request.input, profile.template
    if not (isinstance(chat, Chat) and template and template.effort(asked)):
        ignored.append("reasoning_effort")
        return request
    level = template.nearest_effort(asked)
    if level != asked and "reasoning_effort" not in chat.variables:
        adjusted.append(f"reasoning_effort={level}")
    variables = template.effort(level) | {
        name: value for name, value in template.effort(asked).items() if type(value) is bool
    }
    return replace(request, input=replace(chat, variables=variables | chat.variables))


def without_description(prepared: Prepared) -> str | Illustrated:
    """The prompt of a chat whose format does not fit the context."""
    request, profile = prepared.request, prepared.profile
    assert isinstance(request.input, Chat)
    prompt = (illustrate if prepared.illustrated else render)(profile, request.input, request.tools)
    if (trace := prepared.caller.trace) is not None:
        text = prompt if isinstance(prompt, str) else prompt.shown()
        trace.prompts = [unmark(text) if profile.sends_ids else text]
        trace.notes.append("The format is not shown to the model, since it would not fit.")
    return prompt


def _record(prepared: Prepared, trace: Trace) -> None:
    chat, profile = prepared.request.input, prepared.profile
    trace.prompts = list(prepared.prompts)
    if 0 < prepared.sampling.temperature < GREEDY_BELOW:
        trace.notes.append(f"Decoded greedily, because the temperature is below {GREEDY_BELOW}.")
    if prepared.request.suffix and profile.sends_ids:
        trace.prompts = [unmark(str(prompt)) for prompt in prepared.prompts]
    if not isinstance(chat, Chat):
        return
    if profile.sends_ids:
        trace.prompts = [unmark(str(prepared.prompts[0]))]
    if any(_spells_a_special_token(message, profile) for message in chat.messages):
        trace.notes.append(
            "A message spells a special token. The model gets that spelling as plain text."
        )


def _spells_a_special_token(message: Message, profile: Profile) -> bool:
    guard = profile.assistant_guard if message.role == "assistant" else profile.guard
    return bool(guard.protect(message.text) != message.text)


def _refuse_unsupported(request: Request, can: Capabilities, engine: str) -> None:
    """These would make the answer wrong if they were left out."""
    backend = f"This {engine} backend"
    if request.sampling.get("logit_bias") and not can.logit_bias:
        raise unsupported("logit_bias", f"{backend} cannot bias tokens. Leave out logit_bias.")
    if request.adapter and not can.adapters:
        raise unsupported("adapter_id", f"{backend} cannot choose an adapter per request.")
    if format := request.format:
        kind, able = ("JSON", can.json_schema) if format.regex is None else ("a regex", can.regex)
        if not able:
            raise unsupported(
                format.param,
                f"{backend} cannot enforce {kind}. Leave out {format.param}, or use a newer or "
                "another backend.",
            )
    if request.tools and request.tools.required and not can.json_schema:
        raise unsupported("tool_choice", f'{backend} cannot force a call. Use "auto".')
    if request.prefill == "required" and not can.prompt_logprobs:
        raise unsupported(
            "echo" if request.echo else "decoder_input_details",
            f"{backend} cannot score a prompt. Serve the model with vLLM, SGLang or TGI for that.",
        )
    if request.logprobs and not can.top_logprobs:
        raise unsupported("top_logprobs", f"{backend} gives no alternative tokens. Ask for 0.")
    if request.logprobs and request.echo and not can.prompt_top_logprobs:
        # A list with only the given token would make every continuation look greedy.
        raise unsupported(
            "logprobs",
            f"{backend} gives no alternatives for prompt tokens. Send logprobs: 0 with echo, or "
            "serve the model with vLLM or SGLang.",
        )


def _refuse_unreadable(request: Request, profile: Profile) -> None:
    """Where the engine drops the markers of calls or thoughts, they would arrive as content."""
    tools, tooling, template = request.tools, profile.tooling, profile.template
    if not (tooling and template) or (tools and tools.required):
        return
    dropped = profile.dialect.facts.dropped
    backend = f"This {profile.dialect.name} backend drops the model's marker"
    thoughts = {marker for pair in tooling.family.thoughts for marker in pair}
    lost = dropped & (tooling.call_family.markers - thoughts - tooling.call_family.ends)
    if tools and tools.allowed and lost:
        raise unsupported(
            "tools",
            f"{backend} {min(lost)}, so its calls cannot be read. Force a call with tool_choice, "
            "or serve the model with llama.cpp.",
        )
    lost = frozenset(marker for marker in dropped & thoughts if marker in template.source)
    if lost and not request.format:
        raise unsupported(
            "messages",
            f"{backend} {min(lost)}, so its thoughts cannot be told from its answer. Serve the "
            "model with llama.cpp.",
        )
