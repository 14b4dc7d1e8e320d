"""llama.cpp's server: build b9222, and the newer one in the xllamacpp wheel."""

import re
from collections.abc import Mapping
from typing import Any, Self

from gateway.core.errors import GatewayError, backend_error, prompt_too_long
from gateway.core.events import Cause, Step, Token
from gateway.core.request import Call, Format, Json
from gateway.dialects.base import (
    Capabilities,
    Decoder,
    Dialect,
    Facts,
    Fetch,
    Wanted,
    last_part,
    logprob,
    status_error,
)
from gateway.grammar import fields

_CAUSES: dict[str, Cause] = {"eos": "eos", "word": "stop", "limit": "length"}
_RANDOM_SEED = 2**32 - 1
_BRACKETED = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")

# Without this list, the reply repeats the prompt and every setting.
_REPLY_FIELDS = (
    *("content", "tokens", "completion_probabilities"),
    *("stop", "stop_type", "tokens_predicted", "tokens_evaluated"),
)


class LlamaCpp(Dialect):
    name = "llamacpp"

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        penalties = {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        return Capabilities(
            hints=frozenset({"top_p", "top_k", "min_p", "typical_p", "seed", *penalties}),
            token_ids=True,
            tokenizes_plainly=True,
            stops=0,  # its own matching loses held text at the token limit, and garbles logprobs
            logit_bias=True,
            top_logprobs=True,
            regex=True,
            json_schema=True,
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        props = await fetch("/props", None)
        if not (isinstance(props, dict) and "default_generation_settings" in props):
            return None
        listed = (await fetch("/v1/models", None) or {}).get("data") or [{}]
        meta = listed[0].get("meta") or {}
        name = props.get("model_alias") or props.get("model_path") or "model"
        if name.endswith(".gguf"):  # a path differs between replicas, and is not for callers
            name = last_part(name).removesuffix(".gguf")
        context = props["default_generation_settings"]["n_ctx"]
        facts = Facts(
            model_id=name,
            version=str(props.get("build_info", "unknown")),
            # It gives no checksum; these tell quantizations apart.
            revision=f"{meta['n_params']}-{meta['size']}" if "size" in meta else None,
            dtype=props.get("model_ftype"),
            context=context,
            template=props.get("chat_template") or None,
            bos=props.get("bos_token") or None,
            eos=props.get("eos_token") or None,
            extra={"vocabulary": meta.get("n_vocab", 0)},
        )
        return cls(facts)

    def encode(self, call: Call) -> tuple[str, Json]:
        sampling = call.sampling
        body: Json = {
            "prompt": call.prompt.ids or call.prompt.text,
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
            "n_probs": max(1, call.top_logprobs),  # only logprobs reveal NaN
            "return_tokens": True,
            "response_fields": _REPLY_FIELDS,
        }
        if sampling.logit_bias:
            body["logit_bias"] = list(sampling.logit_bias.items())
        return "/completion", body | (call.constraint or {})

    def constraint(self, format: Format) -> Json:
        return fields.for_llamacpp(format)

    def decoder(self, call: Call) -> Decoder:
        return _Decoder(call)

    def error(self, status: int, reply: Any) -> GatewayError:
        return _error(status, reply)

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        body = {"content": text, "add_special": not plain, "parse_special": not plain}
        reply = await fetch("/tokenize", body)
        return list(reply["tokens"]) if reply else None

    async def detokenize(self, fetch: Fetch, ids: list[int]) -> str | None:
        reply = await fetch("/detokenize", {"tokens": ids})
        return str(reply["content"]) if reply else None

    async def special_tokens(self, fetch: Fetch) -> dict[int, str]:
        """No route lists them, but they are the ids that plain text cannot produce."""
        everything = await self.detokenize(fetch, list(range(self.facts.extra["vocabulary"])))
        candidates = dict.fromkeys(_BRACKETED.findall(everything or ""))
        if not candidates:
            return {}
        text = "\n".join(candidates)
        plain = set(await self.tokenize(fetch, text, plain=True) or ())
        body = {"content": text, "parse_special": True, "with_pieces": True}
        return {
            token["id"]: token["piece"]
            for token in (await fetch("/tokenize", body))["tokens"]
            if token["id"] not in plain
            and isinstance(token["piece"], str)  # part of a character comes as a list of bytes
            and token["piece"] in candidates
            and len(await self.tokenize(fetch, token["piece"], plain=True) or ()) > 1
        }


def _error(status: int, reply: Any) -> GatewayError:
    error = reply.get("error") if isinstance(reply, dict) else reply
    if not isinstance(error, dict):
        return status_error(status, str(error))
    if error.get("type") == "exceed_context_size_error":
        return prompt_too_long(error.get("n_prompt_tokens", "more"), error.get("n_ctx", "lower"))
    return status_error(error.get("code", status), str(error.get("message")))


class _Decoder(Decoder):
    """An entry is one piece of whole characters. It names only the last of its tokens."""

    def __init__(self, call: Call) -> None:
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
        return Step(tokens, cause, reply["tokens_evaluated"])
