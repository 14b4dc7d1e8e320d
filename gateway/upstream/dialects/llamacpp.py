"""llama.cpp's server: build b9222, and the newer one in the xllamacpp wheel."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import quote

from gateway.core.errors import (
    BackendFault,
    GatewayError,
    backend_error,
    prompt_too_long,
    unsupported,
)
from gateway.core.events import Cause, Step, Token
from gateway.core.request import BackendCall, Format, Json, Prompt
from gateway.grammar import fields
from gateway.upstream.dialects.base import (
    Capabilities,
    Decoder,
    Dialect,
    Facts,
    Fetch,
    Wanted,
    choose_model,
    last_part,
    logprob,
    positive,
    status_error,
    unreadable_image,
)
from gateway.upstream.dialects.marks import with_marks

_CAUSES: dict[str, Cause] = {"eos": "eos", "word": "stop", "limit": "length"}
_RANDOM_SEED = 2**32 - 1
_BRACKETED = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")
_FIXED_MARKER = "<__media__>"  # of builds that name none
_CACHED = "timings/cache_n"  # `tokens_cached` is what the slot holds after the answer

# Samplers that OpenAI lacks, each with the value that turns it off. A server flag may turn one on.
_OFF = {
    "dynatemp_range": 0,
    "top_n_sigma": -1,
    "xtc_probability": 0,
    "dry_multiplier": 0,
    "mirostat": 0,
}

# Without this list, the reply repeats the prompt and every setting.
_REPLY_FIELDS = (
    *("content", "tokens", "completion_probabilities"),
    *("stop", "stop_type", "tokens_predicted", "tokens_evaluated", _CACHED),
)


@dataclass
class _Media:
    """Every start of a server draws a new marker. Any probe renews it, and none is a change."""

    marker: str = field(default="", compare=False)


class LlamaCpp(Dialect):
    name = "llamacpp"
    for_images = "For a vision model, start llama-server with --mmproj."

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.can = replace(self.can, images=facts.extra.get("vision", False))

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        samplers = {"top_p", "top_k", "min_p", "typical_p"}
        penalties = {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        return Capabilities(
            hints=frozenset({*samplers, *penalties, "seed", "ignore_eos"}),
            token_ids=True,
            tokenizes_plainly=True,
            stops=0,  # its own matching loses held text at the token limit, and garbles logprobs
            logit_bias=True,
            top_logprobs=True,
            regex=True,
            json_schema=True,
            whole_needs_logprobs=True,
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        props = await fetch("/props", None)
        if not (isinstance(props, dict) and "default_generation_settings" in props):
            return None
        cards = await _cards(fetch)
        routed, known = None, wanted.known
        if props.get("role") == "router":
            names = list(cards)
            routed = choose_model(names, wanted, names[0] if len(names) == 1 else None)
            if cards[routed]["status"]["value"] != "loaded":
                # Asking the router about a model loads it. A health check must not reload a model
                # that the router has unloaded.
                if known and known.extra["routed"] == routed and props["models_autoload"]:
                    return cls(known)
                await _routed_props(fetch, routed)
                cards = await _cards(fetch)
            props = await _routed_props(fetch, routed)
        card = cards[routed] if routed else next(iter(cards.values()), {})
        facts = _described(props, card.get("meta") or {}, routed)
        if known and (known.model_id, known.revision) == (facts.model_id, facts.revision):
            drafts = known.extra["drafts"]
        else:
            drafts = await _drafts(fetch, routed)
        media = known.extra["media"] if known else _Media()
        media.marker = props.get("media_marker") or _FIXED_MARKER
        return cls(replace(facts, extra={**facts.extra, "drafts": drafts, "media": media}))

    def advice(self) -> list[str]:
        if not self.facts.extra.get("drafts"):
            return []
        return [
            "Start llama-server without --spec-type and --model-draft if callers need logprobs: "
            "builds such as b9222 give none for drafted tokens, and NaN does not show in those."
        ]

    def encode(self, call: BackendCall) -> tuple[str, Json]:
        sampling = call.sampling
        body: Json = {
            "prompt": call.prompt.ids_or_text,
            "stream": call.stream,
            "n_predict": call.max_tokens or self.facts.context,
            # Its defaults sample more narrowly than OpenAI's, so every value is sent.
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_k": min(sampling.top_k, 2**31 - 1),
            "top_p": sampling.top_p or 1.0,
            "min_p": sampling.min_p,
            "typical_p": sampling.typical_p,
            "repeat_penalty": sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
            # A finished grammar allows only the end token. Banning that too aborts the server.
            "ignore_eos": sampling.ignore_eos and not call.constraint,
            "n_probs": max(1, call.top_logprobs) if call.logprobs else 0,
            "return_progress": call.stream,  # gives cached_tokens early, in case a stop comes
            "return_tokens": True,
            "response_fields": _REPLY_FIELDS,
        }
        if call.prompt.images:
            body["prompt"] = self._with_images(call.prompt)
        if sampling.logit_bias:
            body["logit_bias"] = list(sampling.logit_bias.items())
        if call.markers:  # without this, markers that are control tokens arrive with no text
            body["preserved_tokens"] = call.markers
        switched_off = self.facts.extra.get("switched_off", {})
        return "/completion", self._addressed(body | switched_off | (call.constraint or {}))

    def _with_images(self, prompt: Prompt) -> Json:
        marker = self.facts.extra["media"].marker
        return {
            "prompt_string": with_marks(prompt, [marker] * len(prompt.images), marker),
            "multimodal_data": [placed.image.base64 for placed in prompt.images],
        }

    def _addressed(self, body: Json) -> Json:
        routed = self.facts.extra.get("routed")
        return body | {"model": routed} if routed else body

    def constraint(self, format: Format) -> Json:
        return fields.for_llamacpp(format)

    def decoder(self, call: BackendCall) -> Decoder:
        return _LlamaCppDecoder(call)

    def error(self, status: int, reply: Any) -> GatewayError:
        return _error(status, reply)

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        body = {"content": text, "add_special": not plain, "parse_special": not plain}
        reply = await fetch("/tokenize", self._addressed(body))
        return list(reply["tokens"]) if reply else None

    async def detokenize(self, fetch: Fetch, ids: list[int]) -> str | None:
        reply = await fetch("/detokenize", self._addressed({"tokens": ids}))
        return str(reply["content"]) if reply else None

    async def special_tokens(self, fetch: Fetch) -> dict[int, str]:
        """No route lists special tokens, so this finds the ids that plain text cannot produce."""
        everything = await self.detokenize(fetch, list(range(self.facts.extra["vocabulary"])))
        candidates = dict.fromkeys(_BRACKETED.findall(everything or ""))
        if not candidates:
            return {}
        text = "\n".join(candidates)
        plain = set(await self.tokenize(fetch, text, plain=True) or ())
        body = {"content": text, "parse_special": True, "with_pieces": True}
        return {
            token["id"]: token["piece"]
            for token in (await fetch("/tokenize", self._addressed(body)))["tokens"]
            if token["id"] not in plain
            and isinstance(token["piece"], str)  # part of a character comes as a list of bytes
            and token["piece"] in candidates
            and len(await self.tokenize(fetch, token["piece"], plain=True) or ()) > 1
        }


async def _cards(fetch: Fetch) -> dict[str, Json]:
    listing = await fetch("/v1/models", None) or {}
    return {card.get("id"): card for card in listing.get("data") or ()}


def _query(routed: str | None) -> str:
    return f"?model={quote(routed, safe='')}" if routed else ""


async def _routed_props(fetch: Fetch, routed: str) -> Any:
    if props := await fetch(f"/props{_query(routed)}", None):
        return props
    message = f"Its model {routed!r} is not loaded. Load it, or see the router's log."
    raise BackendFault("backend_unavailable", message)


async def _drafts(fetch: Fetch, routed: str | None) -> bool:
    """Whether it uses speculative decoding. Only /slots says so, which may be off or slow."""
    with suppress(BackendFault):
        slots = await fetch(f"/slots{_query(routed)}", None)
        return isinstance(slots, list) and any(slot.get("speculative") for slot in slots)
    return False


def _described(props: Json, meta: Json, routed: str | None) -> Facts:
    name = props.get("model_alias") or props.get("model_path") or "model"
    if name.endswith(".gguf"):  # a path differs between replicas, and is not for callers
        name = last_part(name).removesuffix(".gguf")
    defaults = props["default_generation_settings"]
    params = defaults.get("params") or {}
    switched_off = {key: off for key, off in _OFF.items() if params.get(key, off) != off}
    return Facts(
        model_id=name,
        version=str(props.get("build_info", "unknown")),
        # The server gives no checksum, but these two numbers tell quantizations apart.
        revision=f"{meta['n_params']}-{meta['size']}" if "size" in meta else None,
        dtype=props.get("model_ftype"),
        context=defaults["n_ctx"],
        places=positive(props.get("total_slots")),
        template=props.get("chat_template") or None,
        bos=props.get("bos_token") or None,
        eos=props.get("eos_token") or None,
        extra={
            "vocabulary": meta.get("n_vocab", 0),
            "routed": routed,
            "vision": bool((props.get("modalities") or {}).get("vision")),
            "switched_off": switched_off,
        },
    )


def _error(status: int, reply: Any) -> GatewayError:
    error = reply.get("error") if isinstance(reply, dict) else reply
    if not isinstance(error, dict):
        return status_error(status, str(error))
    if error.get("type") == "exceed_context_size_error":
        return prompt_too_long(error.get("n_prompt_tokens", "more"), error.get("n_ctx", "lower"))
    message = str(error.get("message"))
    if message.startswith("Failed to parse input at pos"):  # not the replica's fault
        return GatewayError(
            "backend_error",
            "The model wrote bytes that are not UTF-8, and the backend gave up on the answer. "
            "Lower the temperature, or leave out logit_bias.",
        )
    if message.startswith("Failed to load image"):
        return unreadable_image()
    if message == "Failed to tokenize prompt":  # looking into this fault renews the marker
        return backend_error("did not know the marker of an image", "it may have restarted")
    return status_error(error.get("code", status), message)


def _drafted() -> GatewayError:
    return unsupported(
        "logprobs",
        "This llamacpp backend uses speculative decoding, and gives no logprobs for drafted "
        "tokens. Leave out logprobs, or start it without --spec-type and --model-draft.",
    )


class _LlamaCppDecoder(Decoder):
    """Each entry holds whole characters, so it may span several tokens. It has the last's id."""

    def __init__(self, call: BackendCall) -> None:
        super().__init__(call)
        self._count = 0

    def event(self, event: Any) -> Step:
        if "error" in event:
            raise _error(500, event)
        if event["stop"]:
            return self._last([], event)
        if entries := event.get("completion_probabilities"):
            token = self._token(entries[-1])
            token.text = event["content"]
        elif progress := event.get("prompt_progress"):
            return Step([], cached_tokens=progress["cache"])
        elif self.call.shows_logprobs:
            raise _drafted()
        else:
            token = Token(event["content"], (event.get("tokens") or [None])[-1])
        token.span = event["tokens_predicted"] - self._count
        token.special = not token.text  # special tokens come with an id and no text
        self._count += token.span
        return Step([token] if token.span or token.text else [], None, event["tokens_evaluated"])

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        ids = reply.get("tokens") or []
        tokens = [self._token(entry) for entry in reply.get("completion_probabilities") or []]
        if not tokens and (text := reply["content"].rstrip("\ufffd")):
            tokens = [Token(text, span=reply["tokens_predicted"])]
        for token in tokens:
            if token.id is not None and ids:
                token.span = ids.index(token.id, self._count) + 1 - self._count
            self._count += token.span
        return self._last(tokens, reply)

    def _token(self, entry: Json) -> Token:
        if self.call.shows_logprobs and not entry["top_logprobs"]:  # its logprob is a made-up 0
            raise _drafted()
        top = [
            Token(one["token"], one["id"], logprob(one["logprob"]), utf8=one["bytes"])
            for one in entry["top_logprobs"][: self.call.top_logprobs]
        ]
        text = entry["token"]
        return Token(text, entry["id"], logprob(entry["logprob"]), not text, top, 1, entry["bytes"])

    def _last(self, tokens: list[Token], reply: Json) -> Step:
        cause = _CAUSES.get(reply["stop_type"])
        if cause is None:
            raise backend_error("gave up on the answer", "unknown stop_type")
        if (unseen := reply["tokens_predicted"] - self._count) > 0:  # the limit cut a character
            tokens.append(Token("", span=unseen, special=cause != "length", shown=""))
        return Step(tokens, cause, reply["tokens_evaluated"], cached_tokens=reply.get(_CACHED))
