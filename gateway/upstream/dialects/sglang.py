"""SGLang, with either front end, through its native /generate."""

import random
import re
from collections.abc import Mapping
from dataclasses import replace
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
from gateway.upstream.dialects.alignment import Aligner, align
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
    model_cards,
    parse_version,
    positive,
    status_error,
    unreadable_image,
)

_OVER_INPUT = re.compile(
    r"\((\d+) tokens\) (?:exceeds the maximum allowed|is longer than the model's context) "
    r"length \((\d+)"
)
_OVER_TOTAL = re.compile(
    r"context length (?:is|of) (\d+) .*?(\d+) tokens from the input .*?(\d+) tokens"
)
_BAD_IMAGE = re.compile("while loading (?:multimodal|image) data", re.IGNORECASE)
_NO_LOGPROBS = (
    "The backend's speculative decoding gives no logprobs. Start the gateway with nan_check: "
    "false and with the model's tokenizer, and ask for no logprobs."
)
_EVERY_TOKEN = 2**30  # the `top_k` that it takes to mean no limit

# What the dialect keeps of /server_info. That route waits for the scheduler, so it is not asked
# on every health check.
_SETTINGS = (
    *("version", "dtype", "revision", "max_req_len", "max_req_input_len"),
    *("speculative_algorithm", "enable_deterministic_inference", "grammar_backend"),
    *("incremental_streaming_output", "allow_auto_truncate"),
)

# The first version that honours each value. Older ones accept most of them, to no effect.
_SINCE = {"repetition_penalty": (0, 5, 10), "cache_salt": (0, 5, 11), "seed": (1, 0)}


class SGLang(Dialect):
    name = "sglang"
    oldest_checked = "0.4.10"

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        hints = {"top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"}
        hints |= {"ignore_eos", "min_tokens"}
        hints |= {name for name, since in _SINCE.items() if version >= since}
        return Capabilities(
            hints=frozenset(hints),
            token_ids=True,
            checks_ids=False,
            stops=32,
            stop_ids=True,
            logit_bias=True,
            top_logprobs=True,
            prompt_logprobs=True,
            prompt_top_logprobs=True,
            regex=True,
            json_schema=True,
            adapters=True,
            needs_placeholders=True,
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        prefix, info = await _model_info(fetch, wanted.known)
        if info is None:
            return None
        path = info["model_path"]
        cards = model_cards(await fetch("/v1/models", None), "sglang")
        base = info.get("served_model_name") or next(iter(cards), path)
        cards.setdefault(base, {})
        name = choose_model(list(cards), wanted, base)
        if wanted.known:
            server = wanted.known.extra["server"]
        else:
            everything = await fetch(f"{prefix}server_info", None) or {}
            server = {setting: everything.get(setting) for setting in _SETTINGS}
            server["places"] = _places(everything)
        # Weights can be replaced while it runs.
        weights = (last_part(path), server["revision"], info.get("weight_version"))
        limits = (cards[base].get("max_model_len"), server["max_req_len"])  # memory may be short
        adapter = name if cards[name].get("parent") else None
        vision = bool(info.get("has_image_understanding"))  # other models ignore images in silence
        facts = Facts(
            model_id=name,
            version=server["version"] or "unknown",
            revision="@".join(str(part) for part in weights if part),
            dtype=None if server["dtype"] == "auto" else server["dtype"],
            repository=info.get("tokenizer_path") or path,
            repository_revision=server["revision"],
            context=min(filter(None, limits), default=None),
            max_input=server["max_req_input_len"],
            places=server["places"],
            extra={
                "server": server,
                "prefix": prefix,
                "adapter": adapter,
                "vision": vision,
                "generates": info.get("is_generation", True),
            },
        )
        return cls(facts)

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._server = facts.extra["server"]
        self.can = replace(self.can, images=facts.extra.get("vision", False))
        self._version = parse_version(facts.version)
        self._deterministic = self._server["enable_deterministic_inference"]
        if self._deterministic:
            self.can = replace(self.can, hints=self.can.hints | {"seed"})
        elif self._server["speculative_algorithm"]:
            self.can = replace(self.can, hints=self.can.hints - {"seed"})
        # Before 0.5.10, an event's text is always the whole answer so far, and it may have no ids.
        self._ids_follow_text = self._version >= (0, 5, 10)

    def advice(self) -> list[str]:
        server, lines = self._server, []
        if server["incremental_streaming_output"] is False:
            lines.append(
                "Start SGLang with --incremental-streaming-output, or each streamed event "
                "repeats the whole answer so far."
            )
        if server["allow_auto_truncate"]:
            lines.append(
                "Start SGLang without --allow-auto-truncate, or it spends time on cut prompts "
                "whose answers the gateway has to refuse."
            )
        if server["grammar_backend"] == "outlines":
            lines.append(
                "Start SGLang with --grammar-backend xgrammar, or the gateway cannot send its own "
                "grammars, which keep JSON answers from running on."
            )
        uno = server["speculative_algorithm"] == "UNO"  # which cannot be deterministic
        if "seed" not in self.can.hints and self._version >= (0, 5, 3) and not uno:
            lines.append("Start SGLang with --enable-deterministic-inference, or it ignores seed.")
        if uno:
            lines.append("Set nan_check: false, as SGLang's UNO speculation refuses logprobs.")
        return lines

    def _needs_logprobs(self, call: BackendCall) -> bool:
        """Logprobs also list the tokens. Without them, that takes ids and the vocabulary."""
        return call.logprobs or call.prefill or not (call.vocabulary and self._ids_follow_text)

    def encode(self, call: BackendCall) -> tuple[str, Json]:
        prompt, salt = call.prompt, call.sampling.cache_salt
        body: Json = {"input_ids" if prompt.ids else "text": prompt.ids_or_text}
        body["sampling_params"] = self._parameters(call) | (call.constraint or {})
        body["stream"] = call.stream
        if prompt.images:  # anything but a data: URL could be taken for a path, or fetched
            body["image_data"] = [placed.image.url for placed in prompt.images]
        if self._needs_logprobs(call):
            body |= {
                "return_logprob": True,
                "return_text_in_logprobs": True,
                "top_logprobs_num": call.top_logprobs,
                "logprob_start_len": 0 if call.prefill else -1,
            }
        if salt and "cache_salt" in self.can.hints:
            body["cache_salt" if self._version >= (0, 5, 23) else "extra_key"] = salt
        if adapter := call.adapter or self.facts.extra["adapter"]:
            body["lora_path"] = adapter
        return "/generate", body

    def _parameters(self, call: BackendCall) -> Json:
        sampling = call.sampling
        # The server reserves a little of the context, and refuses a limit that reaches into it.
        # Null asks for all the room that there is.
        fills = (call.prompt.tokens or 0) + (call.max_tokens or 0) == self.facts.context
        parameters: Json = {
            "max_new_tokens": None if fills else call.max_tokens,
            # What is left out comes from the server's --preferred-sampling-params.
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_k": min(sampling.top_k, _EVERY_TOKEN - 1) or -1,
            "top_p": max(sampling.top_p, 1e-7),
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop": call.stops,
            "stop_token_ids": call.stop_ids,
            "no_stop_trim": True,
            "skip_special_tokens": True,  # their absence from the text is what flags them
        }
        if sampling.seed is not None and "seed" in self.can.hints:
            parameters["sampling_seed"] = sampling.seed % 2**63
            # If any request in a batch has a top_k, the whole batch uses a different sampler, which
            # draws other tokens from the same seed. A top_k that excludes nothing makes sure that
            # a seeded request always gets that sampler.
            if not sampling.top_k:
                parameters["top_k"] = _EVERY_TOKEN - 1
        elif self._deterministic:  # it would use 42, and every choice would be the same
            parameters["sampling_seed"] = random.getrandbits(63)
        if sampling.logit_bias:
            parameters["logit_bias"] = {str(id): bias for id, bias in sampling.logit_bias.items()}
        if sampling.ignore_eos:
            parameters["ignore_eos"] = True
        if least := sampling.min_tokens:
            parameters["min_new_tokens"] = min(least, call.max_tokens or least)
        return parameters

    def constraint(self, format: Format) -> Json:
        return fields.for_sglang(format, gbnf=self._server["grammar_backend"] != "outlines")

    def decoder(self, call: BackendCall) -> Decoder:
        cut_at = self.facts.max_input if self._server["allow_auto_truncate"] else None
        return _SGLangDecoder(call, self._needs_logprobs(call), self._ids_follow_text, cut_at)

    def error(self, status: int, reply: Any) -> GatewayError:
        return _error(status, reply)

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        reply = await fetch("/tokenize", {"prompt": text})
        return list(reply["tokens"]) if reply else None

    async def detokenize(self, fetch: Fetch, ids: list[int]) -> str | None:
        reply = await fetch("/detokenize", {"tokens": ids, "skip_special_tokens": False})
        return str(reply["text"]) if reply else None


def _places(server_info: Json) -> int | None:
    """Each data-parallel scheduler reports the limit that it worked out from its memory."""
    states = server_info.get("internal_states") or ()
    each = [positive(state.get("effective_max_running_requests_per_dp")) for state in states]
    if each and all(each):
        return sum(filter(None, each))
    return positive(server_info.get("max_running_requests"))


async def _model_info(fetch: Fetch, known: Facts | None) -> tuple[str, Json | None]:
    """The prefix of the server's info routes, and the reply of its model_info route.

    This is also the health check, because /health would generate a token.
    """
    prefixes = ["/", "/get_"]  # the second before 0.5.6
    prefixes.sort(key=lambda prefix: not (known and known.extra["prefix"] == prefix))
    for prefix in prefixes:
        info = await fetch(f"{prefix}model_info", None)
        if isinstance(info, dict) and "model_path" in info:
            return prefix, info
    return "/", None


def _error(status: int, reply: Any) -> GatewayError:
    """The message is `error`, or `message` inside it or in its place."""
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    message = str(error.get("message") if isinstance(error, dict) else error)
    if _BAD_IMAGE.search(message):
        return unreadable_image()
    if status == 400:
        if found := _OVER_INPUT.search(message):
            return prompt_too_long(found[1], found[2])
        if found := _OVER_TOTAL.search(message):
            return prompt_too_long(found[2], found[1], found[3])
        if "does not support returned logprobs" in message:
            return unsupported("logprobs", _NO_LOGPROBS)
        if "LoRA adapter" in message:
            return invalid("adapter_id", "The backend has no such adapter. Load it there first.")
    return status_error(status, message)


class _SGLangDecoder(Decoder):
    """A server's flag decides whether a record has the whole answer so far, or only what is new."""

    def __init__(
        self, call: BackendCall, has_logprobs: bool, ids_follow_text: bool, cut_at: int | None
    ) -> None:
        super().__init__(call)
        self._cut_at = cut_at
        self._has_logprobs = has_logprobs
        self._ids_follow_text = ids_follow_text
        self._aligner = Aligner(call, has_logprobs)
        self._count = 0
        self._characters = 0

    def event(self, event: Any) -> Step:
        if "error" in event:  # a stream answers 200 even to a request that it refuses
            raise _error(event["error"].get("code") or 400, event)
        meta = event["meta_info"]
        cause = _cause(meta["finish_reason"])
        seen = meta["prompt_tokens"]
        if self.call.prompt.images:  # only the server knows their tokens
            if self._cut_at and seen >= self._cut_at:
                raise prompt_too_long("too many", self._cut_at)
        elif seen < (self.call.prompt.tokens or 0):  # under --allow-auto-truncate
            raise prompt_too_long(self.call.prompt.tokens or 0, seen)
        total, text = meta["completion_tokens"], event["text"]
        # The text cannot tell: "ha" and then "ha" would look the same in both modes.
        if not self._ids_follow_text or len(event["output_ids"]) >= total:
            text = text[self._characters :]
        if self._has_logprobs:
            tokens = _tokens(meta, "output", self._new(meta["output_token_logprobs"], total))
        else:
            ids = event["output_ids"]
            tokens = [Token("", id) for id in ids[self._new(ids, total)]]
        self._count += len(tokens)
        self._characters += len(text)
        if self._count != total:
            raise backend_error("left tokens out of its reply")
        tokens = self._aligner.feed(tokens, text, cause)
        return Step(tokens, cause, seen, cached_tokens=meta.get("cached_tokens"))

    def _new(self, entries: list[Any], total: int) -> slice:
        """The new part of a list, which may hold the whole answer so far or only what is new.

        Each list is judged on its own: 0.5.10 repeats the logprobs while it sends only new text.
        """
        return slice(self._count, total) if len(entries) >= total else slice(total - self._count)

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        step = self.event(reply)
        if self.call.prefill and reply["meta_info"].get("input_token_logprobs"):
            prefill = _tokens(reply["meta_info"], "input", slice(None))
            for token, id in zip(prefill, self.call.prompt.ids or (), strict=False):
                token.id = token.id or id  # it writes 0 for the vocabulary's last token
            text = self.call.prompt.text
            step.prefill = align(prefill, text) if text else prefill
        return step


def _cause(reason: Json | None) -> Cause | None:
    if reason is None:
        return None
    if reason["type"] == "length":
        return "length"
    if reason["type"] != "stop":  # an abort, which comes with status 200 and partial text
        raise _error(reason.get("status_code") or 500, reason)
    if reason["matched"] == "NaN happened":
        raise nan_output()
    return "stop" if isinstance(reason["matched"], str) else "eos"


def _tokens(meta: Json, side: str, wanted: slice) -> list[Token]:
    entries = meta[f"{side}_token_logprobs"][wanted]
    tokens = [Token(text or "", id, logprob(score)) for score, id, text in entries]
    for token, top in zip(tokens, (meta.get(f"{side}_top_logprobs") or [])[wanted], strict=False):
        # NaN and minus infinity are both null. Beside a finite logprob it can only be the latter.
        token.top = [
            Token(text or "", id, LOGPROB_FLOOR if score is None else logprob(score))
            for score, id, text in top or ()
        ]
    return tokens
