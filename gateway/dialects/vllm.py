"""vLLM 0.35. Its /v1/completions applies no template, so it serves as a raw route."""

import re
from collections.abc import Mapping
from typing import Any, Self

from gateway.core.errors import (
    GatewayError,
    backend_error,
    invalid,
    nan_output,
    prompt_too_long,
    unsupported,
)
from gateway.core.events import Cause, Step, Token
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
    looping,
    model_cards,
    status_error,
)
from gateway.grammar import fields

_OVER_CONTEXT = re.compile(r"maximum context length is (\d+) tokens.*?(\d+) input tokens", re.S)
_FILLS_CONTEXT = re.compile(r"prompt \(length (\d+)\).*?maximum model length of (\d+)")
_OVER_LOGPROBS = re.compile(r"logprobs of \d+, which is greater than max allowed: (\d+)")


class Vllm(Dialect):
    name = "vllm"

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        penalties = {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        return Capabilities(
            hints=frozenset({"top_p", "top_k", "min_p", "seed", *penalties}),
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
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        cards = model_cards(await fetch("/v1/models", None), "vllm")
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
        facts = Facts(
            model_id=name,
            version="unknown" if version.startswith("0.1.dev") else version,  # built with no tags
            revision="+".join(map(last_part, weights)),  # a served name can outlive its weights
            repository=root,
            context=base["max_model_len"],
        )
        return cls(facts)

    def encode(self, call: Call) -> tuple[str, Json]:
        sampling = call.sampling
        body: Json = {
            "model": call.adapter or self.facts.model_id,
            "prompt": call.prompt.ids or call.prompt.text,
            "add_special_tokens": call.prompt.ids is None,  # text was counted with them
            "stream": call.stream,
            "max_tokens": call.max_tokens or self.facts.context,  # null would mean 16
            # What is left out comes from the model's generation_config.json.
            "temperature": 0 if sampling.greedy else sampling.temperature,
            "top_k": min(sampling.top_k, 2**31 - 1),
            "top_p": max(sampling.top_p, 1e-7),
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop": call.stops,
            "stop_token_ids": call.stop_ids,
            "include_stop_str_in_output": True,  # else the text lags behind the tokens
            "skip_special_tokens": True,  # their absence from the text is what flags them
            "logprobs": call.top_logprobs,  # only logprobs reveal NaN
            "return_token_ids": True,
            "return_tokens_as_token_ids": False,
        }
        if sampling.seed is not None:
            body["seed"] = sampling.seed % 2**63  # -1 would mean none
        if sampling.logit_bias:
            body["logit_bias"] = {str(id): bias for id, bias in sampling.logit_bias.items()}
        if call.prefill:
            body["prompt_logprobs"] = call.top_logprobs
        return "/v1/completions", body | (call.constraint or {})

    def constraint(self, format: Format) -> Json:
        return fields.for_vllm(format)

    def decoder(self, call: Call) -> Decoder:
        return _Decoder(call)

    def error(self, status: int, reply: Any) -> GatewayError:
        message = _message(reply)
        if status == 404 and "The model `" in message and f"`{self.facts.model_id}`" not in message:
            return invalid("adapter_id", "The backend has no such adapter. Load it there first.")
        return _error(status, message)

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
        return prompt_too_long(found[2], found[1])
    if found := _FILLS_CONTEXT.search(message):
        return prompt_too_long(found[1], int(found[2]) - 1)
    if found := _OVER_LOGPROBS.search(message):
        return unsupported(
            "top_logprobs",
            f"The backend gives at most {found[1]} top_logprobs. Ask for fewer, or start vLLM "
            "with a higher --max-logprobs.",
        )
    return status_error(status, message)


class _Decoder(Decoder):
    def event(self, event: Any) -> Step:
        if "error" in event:
            raise _error(event["error"]["code"], _message(event))
        if not event["choices"]:  # a server can be set to send usage unasked
            return Step([])
        choice = event["choices"][0]
        cause = _cause(choice)
        text = choice["text"].rstrip(BROKEN) if cause else choice["text"]
        tokens = align(self._tokens(choice), text)
        if cause == "eos" and tokens:
            tokens[-1].special = True
        return Step(tokens, cause, len(choice.get("prompt_token_ids") or ()) or None)

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        step = self.event(reply)
        step.prompt_tokens = reply["usage"]["prompt_tokens"]
        choice = reply["choices"][0]
        if rows := choice.get("prompt_logprobs"):
            ids = choice.get("prompt_token_ids") or self.call.prompt.ids or [None]
            others = [_scored(row) for row in rows[1:]]
            first = Token(_first_piece(self.call.prompt.text, others), ids[0], None)
            step.prefill = [first, *others]
        return step

    def _tokens(self, choice: Json) -> list[Token]:
        lists = choice["logprobs"]
        ids = choice.get("token_ids") or [None] * len(lists["tokens"])
        rows = zip(lists["tokens"], ids, lists["token_logprobs"], strict=True)
        tokens = [Token(text, id, logprob(score)) for text, id, score in rows]
        if self.call.top_logprobs:
            for token, top in zip(tokens, lists["top_logprobs"], strict=True):
                token.top = _ranked([Token(text, None, logprob(top[text])) for text in top])
        return tokens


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
    listed = [(one["decoded_token"], int(id), logprob(one["logprob"])) for id, one in row.items()]
    return Token(*listed[0], top=_ranked([Token(*one) for one in listed]))


def _first_piece(prompt: str, others: list[Token]) -> str:
    """The first token has no row, so its text is what the others leave of the prompt."""
    rest = "".join([token.text for token in others])
    return prompt.removesuffix(rest) if prompt.endswith(rest) else ""


def _ranked(tokens: list[Token]) -> list[Token]:
    """The chosen token is listed first, however unlikely it was."""
    return sorted(tokens, key=lambda token: -(token.logprob or 0))
