"""SGLang 1.0, through its native /generate."""

import random
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from gateway.core.errors import GatewayError, backend_error, invalid, nan_output, prompt_too_long
from gateway.core.events import LOGPROB_FLOOR, Cause, Step, Token
from gateway.core.request import Call, Format, Json
from gateway.dialects.alignment import BROKEN, align
from gateway.dialects.base import (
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
    status_error,
)
from gateway.grammar import fields

_OVER_INPUT = re.compile(r"\((\d+) tokens\) exceeds the maximum allowed length \((\d+)")
_OVER_TOTAL = re.compile(r"context length is (\d+) .*?(\d+) tokens from the input .*?(\d+) tokens")
_MOST_HELD = 32  # tokens, so that a long run of split characters still streams

# What the dialect needs of /server_info, which has to wait for the scheduler.
_SETTINGS = (
    *("version", "dtype", "revision", "max_req_len", "max_req_input_len"),
    *("speculative_algorithm", "enable_deterministic_inference"),
)


class SGLang(Dialect):
    name = "sglang"

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        penalties = {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        return Capabilities(
            hints=frozenset({"top_p", "top_k", "min_p", "seed", *penalties}),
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
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        info = await fetch("/model_info", None)  # /health would generate, and take a second
        if not (isinstance(info, dict) and "model_path" in info):
            return None
        path = info["model_path"]
        base = info.get("served_model_name") or path
        cards = model_cards(await fetch("/v1/models", None), "sglang")
        cards.setdefault(base, {})
        name = choose_model(list(cards), wanted, base)
        if wanted.known:
            server = wanted.known.extra["server"]
        else:
            everything = await fetch("/server_info", None) or {}
            server = {setting: everything.get(setting) for setting in _SETTINGS}
        # Weights can be replaced while it runs.
        weights = (last_part(path), server["revision"], info.get("weight_version"))
        limits = (cards[base].get("max_model_len"), server["max_req_len"])  # memory may be short
        facts = Facts(
            model_id=name,
            version=server["version"] or "unknown",
            revision="@".join(str(part) for part in weights if part),
            dtype=None if server["dtype"] == "auto" else server["dtype"],
            repository=info.get("tokenizer_path") or path,
            repository_revision=server["revision"],
            context=min(filter(None, limits), default=None),
            max_input=server["max_req_input_len"],
            extra={"server": server, "adapter": name if cards[name].get("parent") else None},
        )
        return cls(facts)

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._deterministic = facts.extra["server"]["enable_deterministic_inference"]
        if facts.extra["server"]["speculative_algorithm"] and not self._deterministic:
            self.can = replace(self.can, hints=self.can.hints - {"seed"})

    def encode(self, call: Call) -> tuple[str, Json]:
        sampling, prompt = call.sampling, call.prompt
        # Null fills the context less what the server reserves, which a number may not touch.
        fills = (prompt.tokens or 0) + (call.max_tokens or 0) == self.facts.context
        parameters: Json = {
            "max_new_tokens": None if fills else call.max_tokens,
            # What is left out comes from the server's --preferred-sampling-params.
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_k": min(sampling.top_k, 2**30) or -1,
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
        if sampling.seed is not None:
            parameters["sampling_seed"] = sampling.seed % 2**63
        elif self._deterministic:  # it would use 42, and every choice would be the same
            parameters["sampling_seed"] = random.getrandbits(63)
        if sampling.logit_bias:
            parameters["logit_bias"] = {str(id): bias for id, bias in sampling.logit_bias.items()}
        body: Json = {"input_ids": prompt.ids} if prompt.ids else {"text": prompt.text}
        body |= {
            "sampling_params": parameters | (call.constraint or {}),
            "stream": call.stream,
            "return_logprob": True,  # only logprobs reveal NaN
            "return_text_in_logprobs": True,
            "top_logprobs_num": call.top_logprobs,
            "logprob_start_len": 0 if call.prefill else -1,
        }
        if adapter := call.adapter or self.facts.extra["adapter"]:
            body["lora_path"] = adapter
        return "/generate", body

    def constraint(self, format: Format) -> Json:
        return fields.for_sglang(format)

    def decoder(self, call: Call) -> Decoder:
        return _Decoder(call)

    def error(self, status: int, reply: Any) -> GatewayError:
        return _error(status, reply)

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        reply = await fetch("/tokenize", {"prompt": text})
        return list(reply["tokens"]) if reply else None

    async def detokenize(self, fetch: Fetch, ids: list[int]) -> str | None:
        reply = await fetch("/detokenize", {"tokens": ids, "skip_special_tokens": False})
        return str(reply["text"]) if reply else None


def _error(status: int, reply: Any) -> GatewayError:
    """The message is `error`, or `message` inside it or in its place."""
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    message = str(error.get("message") if isinstance(error, dict) else error)
    if status == 400:
        if found := _OVER_INPUT.search(message):
            return prompt_too_long(found[1], found[2])
        if found := _OVER_TOTAL.search(message):
            return prompt_too_long(found[2], found[1], found[3])
        if "LoRA adapter" in message:
            return invalid("adapter_id", "The backend has no such adapter. Load it there first.")
    return status_error(status, message)


class _Decoder(Decoder):
    """A server's flag decides whether a record has the whole answer so far, or only what is new."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._count = 0
        self._characters = 0
        self._held: list[Token] = []
        self._held_text = ""

    def event(self, event: Any) -> Step:
        if "error" in event:  # a stream answers 200 even to a request that it refuses
            raise _error(event["error"].get("code") or 400, event)
        meta = event["meta_info"]
        cause = _cause(meta["finish_reason"])
        seen = meta["prompt_tokens"]
        if seen < (self.call.prompt.tokens or 0):  # under --allow-auto-truncate
            raise prompt_too_long(self.call.prompt.tokens or 0, seen)
        total, text = meta["completion_tokens"], event["text"]
        # The text cannot tell: "ha" and then "ha" would look the same in both modes.
        if len(meta["output_token_logprobs"]) >= total:
            new, text = slice(self._count, total), text[self._characters :]
        else:
            new = slice(total - self._count)
        tokens = _tokens(meta, "output", new)
        self._count += len(tokens)
        self._characters += len(text)
        if self._count != total:
            raise backend_error("left tokens out of its reply")
        return Step(self._release(tokens, text, cause), cause, seen)

    def _release(self, tokens: list[Token], text: str, cause: Cause | None) -> list[Token]:
        """A record that ends inside a character lacks some text of its other tokens too."""
        tokens, text = self._held + tokens, self._held_text + text
        if not cause and 1 < len(tokens) < _MOST_HELD and tokens[-1].text.endswith(BROKEN):
            self._held, self._held_text = tokens, text
            return []
        self._held, self._held_text = [], ""
        return align(tokens, text.rstrip(BROKEN) if cause else text)

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        step = self.event(reply)
        if self.call.prefill and reply["meta_info"].get("input_token_logprobs"):
            prefill = _tokens(reply["meta_info"], "input", slice(None))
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
