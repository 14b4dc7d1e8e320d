"""vLLM, with either front end. Its /v1/completions applies no template, so it is a raw route."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gateway.core.errors import (
    GatewayError,
    backend_error,
    invalid,
    nan_output,
    prompt_too_long,
    unsupported,
)
from gateway.core.events import LOGPROB_FLOOR, Cause, Step, Token
from gateway.core.request import BackendCall, Format, Json
from gateway.grammar import fields
from gateway.upstream.dialects import vllm_images
from gateway.upstream.dialects.alignment import BROKEN, Aligner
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
    looping,
    model_cards,
    parse_version,
    status_error,
)

_OVER_CONTEXT = re.compile(r"maximum context length is (\d+) tokens.*?(\d+) input tokens", re.S)
_FILLS_CONTEXT = re.compile(r"prompt \(length (\d+)\).*?maximum model length of (\d+)")
_OVER_LOGPROBS = re.compile(r"logprobs of \d+, which is greater than max allowed: (\d+)")
_RUST = "vllm-frontend-rs"  # the `owned_by` of the Rust front end


@dataclass
class _Seen:
    """What answers have shown of a server's flags. It is left out when `Facts` are compared."""

    omits_cached_tokens: bool = field(default=False, compare=False)


class Vllm(Dialect):
    name = "vllm"
    oldest_checked = "0.8.5"
    for_images = "A vision model needs vLLM 0.35 or later, with its Python front end."

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        penalties = {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        hints = {"top_p", "top_k", "min_p", "seed", "ignore_eos", "min_tokens", *penalties}
        return Capabilities(
            hints=frozenset(hints | ({"cache_salt"} if version >= (0, 10, 2) else set())),
            token_ids=True,
            stops=4,
            stop_ids=True,
            logit_bias=True,
            top_logprobs=True,
            prompt_logprobs=True,
            prompt_top_logprobs=True,
            regex=version >= (0, 11, 0),  # earlier versions ignore `structured_outputs`
            json_schema=version >= (0, 11, 0),
            adapters=True,
            images=version >= vllm_images.FIRST_VERSION,
            needs_placeholders=True,
            images_need_ids=True,
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        listing = await fetch("/v1/models", None)
        cards = model_cards(listing, "vllm") or model_cards(listing, _RUST)
        if not cards:
            return None
        await fetch("/health", None)  # the list is still served when the engine has died
        base = next(iter(cards.values()))  # the rest are its other names, and its adapters
        name = choose_model(list(cards), wanted, base["id"])
        if wanted.known:
            version = wanted.known.version
        else:
            version = (await fetch("/version", None) or {}).get("version", "unknown")
        root = base.get("root") or base["id"]
        weights = [root, cards[name]["root"]] if cards[name].get("parent") else [root]
        extra = {"rust": base["owned_by"] == _RUST, "gbnf": True, "seen": _Seen()}
        facts = Facts(
            model_id=name,
            version="unknown" if version.startswith("0.1.dev") else version,  # built with no tags
            revision="+".join(map(last_part, weights)),  # a served name can outlive its weights
            repository=root,
            context=base["max_model_len"],
            extra=wanted.known.extra if wanted.known else extra,
        )
        return cls(facts)

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        if facts.extra.get("rust"):
            self.can = replace(self.can, images=False)
        self._gives_ids = parse_version(facts.version) >= (0, 10, 2)

    def advice(self) -> list[str]:
        lines = []
        always_counts = parse_version(self.facts.version) >= (0, 35)  # older ones leave out a 0
        if always_counts and self.facts.extra["seen"].omits_cached_tokens:
            lines.append(
                "Start vLLM with --enable-prompt-tokens-details, or usage has no cached_tokens."
            )
        if not self.facts.extra["gbnf"]:
            lines.append(
                "Start vLLM with --structured-outputs-config.backend auto, or the gateway cannot "
                "send its own grammars, which keep JSON answers from running on."
            )
        return lines

    def _needs_logprobs(self, call: BackendCall) -> bool:
        """Logprobs also list the tokens. Without them, that takes ids and the vocabulary."""
        return call.logprobs or call.vocabulary is None or not self._gives_ids

    def encode(self, call: BackendCall) -> tuple[str, Json]:
        sampling = call.sampling
        limit = call.max_tokens or self.facts.context
        body: Json = {
            "model": call.adapter or self.facts.model_id,
            "prompt": call.prompt.ids_or_text,
            "add_special_tokens": call.prompt.ids is None,  # text was counted with them
            "stream": call.stream,
            "max_tokens": limit,  # null would mean 16
            # What is left out comes from the model's generation_config.json.
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_k": min(sampling.top_k, 2**31 - 1) or -1,  # 0 is refused before 0.9
            "top_p": max(sampling.top_p, 1e-7),
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop": call.stops,
            "stop_token_ids": call.stop_ids,
            "include_stop_str_in_output": True,  # else the text lags behind the tokens
            "skip_special_tokens": True,  # their absence from the text is what flags them
            "return_token_ids": True,
            "return_tokens_as_token_ids": False,
        }
        if self._needs_logprobs(call):
            body["logprobs"] = call.top_logprobs
        if call.stream:
            body["stream_options"] = {"include_usage": True}
        if sampling.ignore_eos:
            body["ignore_eos"] = True
        if sampling.min_tokens:
            body["min_tokens"] = min(sampling.min_tokens, limit or sampling.min_tokens)
        if sampling.cache_salt and "cache_salt" in self.can.hints:
            body["cache_salt"] = sampling.cache_salt
        if sampling.seed is not None:
            body["seed"] = sampling.seed % 2**63  # -1 would mean none
        if sampling.logit_bias:
            body["logit_bias"] = {str(id): bias for id, bias in sampling.logit_bias.items()}
        if call.prefill:
            body["prompt_logprobs"] = call.top_logprobs
        body |= call.constraint or {}
        if call.prompt.images:
            return vllm_images.PATH, vllm_images.body_for(call, body)
        return "/v1/completions", body

    def constraint(self, format: Format) -> Json:
        return fields.for_vllm(format, gbnf=self.facts.extra["gbnf"])

    def decoder(self, call: BackendCall) -> Decoder:
        kind = _TokenRouteDecoder if call.prompt.images else _VllmDecoder
        return kind(call, self._needs_logprobs(call), self)

    def error(self, status: int, reply: Any) -> GatewayError:
        message = _message(reply)
        if status == 404 and "The model `" in message and f"`{self.facts.model_id}`" not in message:
            return invalid("adapter_id", "The backend has no such adapter. Load it there first.")
        if "does not support grammar specifications" in message:
            # Only this error shows which grammar backend it has. The retry gets a new constraint.
            self.facts = replace(self.facts, extra={**self.facts.extra, "gbnf": False})
            return backend_error("takes no grammars, so it will get JSON schemas from now on")
        return vllm_images.refusal_of_images(message) or _error(status, message)

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        reply = await fetch("/tokenize", {"model": self.facts.model_id, "prompt": text})
        return list(reply["tokens"]) if reply else None

    async def detokenize(self, fetch: Fetch, ids: list[int]) -> str | None:
        reply = await fetch("/detokenize", {"model": self.facts.model_id, "tokens": ids})
        return str(reply["prompt"]) if reply else None


def _message(reply: Any) -> str:
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    return str(error.get("message") if isinstance(error, dict) else error)


def _error(status: int, message: str) -> GatewayError:
    if message.startswith("Out of range float values"):  # its own reply could not be encoded
        return nan_output()
    if found := _OVER_CONTEXT.search(message):
        return prompt_too_long(found[2], int(found[1]) - (found[1] == found[2]))
    if found := _FILLS_CONTEXT.search(message):
        return prompt_too_long(found[1], int(found[2]) - 1)
    if message.startswith("max_tokens must be at least 1"):  # it lowered our limit to 0
        full = "The prompt is too long: it leaves no room for an answer. Shorten it."
        return GatewayError("context_length_exceeded", full)
    if found := _OVER_LOGPROBS.search(message):
        return unsupported(
            "top_logprobs",
            f"The backend gives at most {found[1]} top_logprobs. Ask for fewer, or start vLLM "
            "with a higher --max-logprobs.",
        )
    return status_error(status, message)


class _VllmDecoder(Decoder):
    """A stream's usage comes after its end, so the last tokens wait for it."""

    def __init__(self, call: BackendCall, has_logprobs: bool, dialect: Vllm) -> None:
        super().__init__(call)
        self._has_logprobs = has_logprobs
        self._error = dialect.error
        self._rust: bool = dialect.facts.extra["rust"]
        self._floors_nan = self._rust or bool(call.prompt.images)
        self._seen: _Seen = dialect.facts.extra["seen"]
        self._aligner = Aligner(call, has_logprobs)
        self._may_echo = call.prompt.text.endswith(BROKEN)
        self._held: list[Token] = []
        self._cause: Cause | None = None

    def event(self, event: Any) -> Step:
        if "error" in event:
            raise self._error(event["error"]["code"], event)
        if not event["choices"]:
            return self._last_step(event["usage"]) if self._cause else Step([])
        choice = event["choices"][0]
        self._read(choice)
        prompt_tokens = len(choice.get("prompt_token_ids") or ()) or None
        if self._cause or (self._rust and self._may_have_ended(choice["text"])):
            return Step([], None, prompt_tokens)
        tokens, self._held = self._held, []
        return Step(tokens, None, prompt_tokens)

    def _read(self, choice: Json) -> None:
        self._cause = _cause(choice)
        text = self._without_prompt(choice["text"]) if self._may_echo else choice["text"]
        self._held += self._aligner.feed(self._tokens(choice), text, self._cause)
        if self._cause == "eos" and self._held:
            self._held[-1].special = True

    def _without_prompt(self, text: str) -> str:
        """A prompt that ends in U+FFFD is repeated, less its special tokens, in the first text."""
        self._may_echo = not text
        count = self.call.prompt.text.count(BROKEN)
        return text.split(BROKEN, count)[-1] if text.count(BROKEN) >= count else text

    def _may_have_ended(self, text: str) -> bool:
        """The Rust front end gives the finish reason a record of its own, after the last token."""
        if not self._held:
            return False
        stops = self.call.stops if text else ()
        at_a_stop = any(text.endswith(stop) or stop.endswith(text) for stop in stops)
        return at_a_stop or self._held[-1].special

    def _last_step(self, usage: Json) -> Step:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        self._seen.omits_cached_tokens = cached is None
        return Step(self._held, self._cause, usage["prompt_tokens"], cached_tokens=cached)

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        if "error" in reply:
            raise self._error(reply["error"]["code"], reply)
        choice = reply["choices"][0]
        self._read(choice)
        step = self._last_step(reply["usage"])
        if rows := choice.get("prompt_logprobs"):
            first_id, *_ = choice.get("prompt_token_ids") or self.call.prompt.ids or [None]
            others = [_scored(row) for row in rows[1:]]
            first = Token(_first_piece(self.call.prompt.text, others), first_id, None)
            step.prefill = [first, *others]
        return step

    def _tokens(self, choice: Json) -> list[Token]:
        if not self._has_logprobs:
            return [Token("", id) for id in choice["token_ids"]]
        if choice.get("token_ids") == []:  # the Rust front end's first and last records
            return []
        lists = choice["logprobs"]
        ids = choice.get("token_ids") or [None] * len(lists["tokens"])
        rows = zip(lists["tokens"], ids, lists["token_logprobs"], strict=True)
        tokens = [Token(text, id, logprob(score)) for text, id, score in rows]
        if self._floors_nan:  # to -9999, which is too unlikely for a token that was chosen
            for token in tokens:
                token.logprob = None if token.logprob == LOGPROB_FLOOR else token.logprob
        if self.call.top_logprobs:
            for token, top in zip(tokens, lists["top_logprobs"], strict=True):
                token.top = _ranked([Token(text, None, logprob(top[text])) for text in top])
        return tokens


class _TokenRouteDecoder(_VllmDecoder):
    def parse(self, data: bytes) -> Any:
        return vllm_images.as_completion(super().parse(data), self.call)


def _cause(choice: Json) -> Cause | None:
    match choice["finish_reason"]:
        case None:
            return None
        case "length":
            return "length"
        case "stop":
            return "stop" if isinstance(choice.get("stop_reason"), str) else "eos"
        case "repetition":
            raise looping()
        case reason:
            raise backend_error("gave up on the answer", f"finish reason {reason}")


def _scored(row: Json) -> Token:
    """A prompt position lists its own token first, then the likeliest ones."""
    listed = [(one["decoded_token"], int(id), _ranked_logprob(one)) for id, one in row.items()]
    return Token(*listed[0], top=_ranked([Token(*one) for one in listed]))


def _ranked_logprob(entry: Json) -> float | None:
    """The Rust front end writes NaN as -9999, like minus infinity. Only NaN has the rank 0."""
    return None if entry.get("rank") == 0 else logprob(entry["logprob"])


def _first_piece(prompt: str, others: list[Token]) -> str:
    """The first token has no row, so its text is what the others leave of the prompt."""
    rest = "".join([token.text for token in others])
    return prompt.removesuffix(rest) if prompt.endswith(rest) else ""


def _ranked(tokens: list[Token]) -> list[Token]:
    """Sorts by logprob, because vLLM lists the chosen token first, however unlikely it was."""
    return sorted(tokens, key=lambda token: -(token.logprob or 0))
