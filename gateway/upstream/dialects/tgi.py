"""Text Generation Inference, 0.8 to 3.3."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from gateway.core.errors import GatewayError, backend_error, prompt_too_long, unsupported
from gateway.core.events import LOGPROB_FLOOR, MOST, Cause, Natural, Step, Token
from gateway.core.request import BackendCall, Format, Json, Prompt, Spelling
from gateway.grammar import fields, tgi_seconds
from gateway.upstream.dialects.base import (
    Capabilities,
    Decoder,
    Dialect,
    Facts,
    Fetch,
    Wanted,
    logprob,
    parse_version,
    positive,
    status_error,
)
from gateway.upstream.dialects.framing import parse_json
from gateway.upstream.dialects.marks import with_marks

# From 3.1.1, TGI cuts a longer call into rounds of this many tokens, and sends itself the text so
# far. It loses a round that ends inside a character, and restarts the grammar in each round.
# 3.0 does the same if a call has no token limit, and if it has one, reserves memory for all of it.
# So from 3.0 the gateway asks for one round at a time, and continues the answer itself.
ROUND = 1024

_IMAGE_MARK = "![]("
# A black square of 64 pixels a side.
_PROBE_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR4"
    "2mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)

_TEXT = attrgetter("text")
_SEQ2SEQ_TASKS = ("text2text-generation", "translation", "summarization")

_CAUSES: dict[str, Cause] = {"eos_token": "eos", "stop_sequence": "stop", "length": "length"}
_EVENT_STATUS = {"validation": 422, "overloaded": 429}
_OVER_TOTAL = re.compile(r"must be <= (\d+)\. Given: (\d+) `inputs` tokens and (\d+)")
_OVER_INPUT = re.compile(r"`inputs` must have less than (\d+) tokens\. Given: (\d+)")


class Tgi(Dialect):
    name = "tgi"
    oldest_checked = "0.8.2"
    image_mark = _IMAGE_MARK

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        return Capabilities(
            # Its frequency_penalty is another formula, under which 0.01 can wreck an answer.
            hints=frozenset({"top_p", "top_k", "typical_p", "repetition_penalty", "seed"}),
            stops=4,
            top_logprobs=version >= (1, 0, 3),
            prompt_logprobs=True,
            regex=version >= (1, 4, 1),  # earlier versions drop a grammar in silence
            json_schema=version >= (1, 4, 1),
            stalls_to_compile=True,
            adapters=version >= (2, 1, 0),
            images=version >= (2, 0, 0),
            counts_images=True,
            needs_limit=True,  # the default is 20, 100 or the context, by version
            round_tokens=ROUND if version >= (3, 0, 0) else None,
        )

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        info = await fetch("/info", None)
        if not (isinstance(info, dict) and "model_id" in info and "max_total_tokens" in info):
            return None
        version = str(info.get("version", "unknown"))
        # From 2.0 the router of a vision model downloads every ![](url) in the prompt.
        task = info.get("model_pipeline_tag")
        text_only = task == "text-generation" or task in _SEQ2SEQ_TASKS
        sees_images = parse_version(version) >= (2, 0, 0) and not text_only
        facts = Facts(
            model_id=info["model_id"],
            version=version,
            revision=info.get("model_sha"),
            dtype=info.get("model_dtype"),  # gone since 2.3
            repository=info["model_id"],
            repository_revision=info.get("model_sha"),
            context=info["max_total_tokens"],
            max_input=info.get("max_input_tokens") or info.get("max_input_length"),
            places=positive(info.get("max_concurrent_requests")),
            encoder_decoder=task in _SEQ2SEQ_TASKS,
            triggers=(_IMAGE_MARK,) if sees_images else (),
            extra={"stops": int(info.get("max_stop_sequences", 4))},
        )
        return cls(facts)

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.can = replace(self.can, stops=facts.extra["stops"])
        self._cuts_long_calls = parse_version(facts.version) >= (3, 1, 1)

    def _limit(self, call: BackendCall) -> int | None:
        in_rounds = self._cuts_long_calls or (self.can.round_tokens and call.resumable)
        return min(call.max_tokens or ROUND, ROUND) if in_rounds else call.max_tokens

    def advice(self) -> list[str]:
        most, context = self.facts.max_input or 0, self.facts.context or 0
        if self._cuts_long_calls and not self.facts.encoder_decoder and most < context - 1:
            return [
                f"It makes a long answer {ROUND:,} tokens at a time, each time from the prompt "
                f"and the answer so far, so an answer may end once those pass {most} tokens. "
                f"Start it with --max-input-tokens {context - 1}."
            ]
        return []

    def scoring_flag(self) -> str | None:
        return "--enable-prefill-logprobs" if parse_version(self.facts.version) >= (3,) else None

    def encode(self, call: BackendCall) -> tuple[str, Json]:
        sampling = call.sampling
        parameters: Json = {
            "max_new_tokens": self._limit(call),
            "do_sample": not sampling.greedy,  # temperature 1 alone would be greedy
            "details": True,
            "return_full_text": False,
        }
        # Any of these turns sampling on, and their neutral values are refused.
        if not sampling.greedy:
            parameters["temperature"] = sampling.temperature
            if sampling.top_k:
                parameters["top_k"] = min(sampling.top_k, 2**31 - 1)
            for name, mass in (("top_p", sampling.top_p), ("typical_p", sampling.typical_p)):
                if mass < 0.9999999:  # closer to 1 than this rounds to 1 as a float32
                    parameters[name] = max(mass, 1e-7)
            if sampling.seed is not None:
                parameters["seed"] = sampling.seed % 2**64
        if sampling.repetition_penalty != 1:
            parameters["repetition_penalty"] = sampling.repetition_penalty
        if call.stops:
            parameters["stop"] = call.stops
        if call.top_logprobs:
            parameters["top_n_tokens"] = call.top_logprobs
        if call.prefill:
            parameters["decoder_input_details"] = True
        if call.adapter:
            parameters["adapter_id"] = call.adapter
        if call.constraint:
            parameters |= call.constraint
        path = "/generate_stream" if call.stream else "/generate"
        return path, {"inputs": _inputs(call.prompt), "parameters": parameters}

    def constraint(self, format: Format) -> Json:
        return fields.for_tgi(format)

    def stall_seconds(self, format: Format) -> float:
        return tgi_seconds(format)

    def constraint_after(self, format: Format, written: str) -> Json | None:
        return fields.for_tgi(format, written)

    def decoder(self, call: BackendCall) -> Decoder:
        return _TgiDecoder(call, self._limit(call))

    def error(self, status: int, reply: Any) -> GatewayError:
        return _error(status, reply)

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        tokens = await fetch("/tokenize", {"inputs": text})  # from 1.4, with a fast tokenizer
        return [token["id"] for token in tokens] if isinstance(tokens, list) else None

    async def sees_images(self, fetch: Fetch) -> bool:
        """No route says so. But only as text do two spellings of one image give other tokens."""
        if not self.can.images:
            return False
        one, other = [
            await self.tokenize(fetch, f"{_IMAGE_MARK}data:{kind};base64,{_PROBE_PNG})")
            for kind in ("image/png", "image/unnamed")
        ]
        return bool(one) and one == other

    async def count(self, fetch: Fetch, prompt: Prompt) -> int | None:
        return len(await self.tokenize(fetch, _inputs(prompt)) or ()) or None


def _inputs(prompt: Prompt) -> str:
    if not prompt.images:
        return prompt.text
    marks = [f"{_IMAGE_MARK}{placed.image.url})" for placed in prompt.images]
    return with_marks(prompt, marks, _IMAGE_MARK)


def _error(status: int, reply: Any) -> GatewayError:
    message = str(reply.get("error") if isinstance(reply, dict) else reply)
    if status == 422:
        if found := _OVER_TOTAL.search(message):
            return prompt_too_long(found[2], found[1], found[3])
        if found := _OVER_INPUT.search(message):
            return prompt_too_long(found[2], found[1])
        if "`top_n_tokens`" in message:
            most = found[1] if (found := re.search(r"<= (\d+)", message)) else 0
            return unsupported(
                "top_logprobs",
                f"The backend gives at most {most} top_logprobs. Ask for fewer, or start TGI "
                "with a higher --max-top-n-tokens.",
            )
        if "grammar is not supported" in message:
            return unsupported(
                "response_format",
                "The backend has grammars turned off. Leave out response_format, or start TGI "
                "without --disable-grammar-support.",
            )
    return status_error(status, message)


class _Token(Token, kw_only=True):
    """TGI's fields have the same names, so its JSON is read straight into tokens."""

    id: Natural
    logprob: Annotated[float, Meta(ge=LOGPROB_FLOOR)] | None


class _Details(Struct):
    finish_reason: str
    seed: int | None = None
    input_length: Natural | None = None
    tokens: list[_Token] | None = None
    top_tokens: list[list[_Token]] | None = None
    prefill: list[_Token] | None = None


class _Record(Struct):
    """An event of a stream, or a whole reply."""

    token: _Token | None = None
    top_tokens: list[_Token] | None = None
    details: _Details | None = None
    error: Any = None
    error_type: Any = None


_Reply = _Record | tuple[_Record]  # some hosts answer as TGI's root route does
_read = msgspec.json.Decoder(_Reply).decode


def _with_usable_logprobs(value: Any) -> Any:
    """The reply with NaN as null, and minus infinity as the floor."""
    if isinstance(value, list):
        return [_with_usable_logprobs(one) for one in value]
    if not isinstance(value, dict):
        return value
    mended = {name: _with_usable_logprobs(one) for name, one in value.items()}
    return mended | {"logprob": logprob(value["logprob"])} if "logprob" in value else mended


class _Mender:
    """Spells from their ids the characters that TGI garbles or loses.

    As long as the text would end in U+FFFD, TGI sends tokens with no text. It then gives all of
    that text to the next token. If that is a special token, or if none comes, the text is lost.
    With SentencePiece, whole characters that follow the prompt can also arrive as U+FFFD.
    """

    def __init__(self, vocabulary: Spelling) -> None:
        self._vocabulary = vocabulary
        self.held: list[Token] = []

    def feed(self, tokens: list[Token], last: bool) -> list[Token]:
        ready: list[Token] = []
        for token in tokens:
            if not (token.text or token.special or token.logprob is None):
                self.held.append(token)
                continue
            if self.held:
                ready += self._release(token)
            ready.append(token)
        if last and self.held:
            self._respell(self.held)
            ready += self.held
        return ready

    def _release(self, closing: Token) -> list[Token]:
        held, self.held = self.held, []
        if closing.special:
            self._respell(held)
            closing.text = self._vocabulary.specials.get(closing.id or 0, closing.text)
        elif "\ufffd" in closing.text:
            self._respell([*held, closing])
        return held

    def _respell(self, tokens: list[Token]) -> None:
        decode = codecs.getincrementaldecoder("utf-8")().decode
        try:
            texts = [decode(self._vocabulary.bytes_of(token.id or 0) or b"") for token in tokens]
        except UnicodeDecodeError:
            return  # the model really wrote broken bytes
        for token, text in zip(tokens, texts, strict=True):
            token.text = text


class _TgiDecoder(Decoder):
    """Text comes from the tokens: `generated_text` is empty when it ends inside a character."""

    typed = True

    def __init__(self, call: BackendCall, asked: int | None) -> None:
        super().__init__(call)
        self._asked = asked
        self._count = 0
        self._mender = _Mender(call.vocabulary) if call.vocabulary else None

    def parse(self, data: bytes) -> _Record:
        try:
            reply = _read(data)
        except ValueError:  # an odd logprob or a cut character, if it is JSON at all
            reply = msgspec.convert(_with_usable_logprobs(parse_json(data)), _Reply)
        record: _Record = reply[0] if isinstance(reply, tuple) else reply
        if record.error is not None:  # a stream answers 200 even to a request that it refuses
            raise _error(_EVENT_STATUS.get(record.error_type, 500), record.error)
        return record

    def event(self, event: _Record) -> Step:
        token = event.token
        if token is None:
            raise KeyError("token")
        self._count += 1
        tokens: list[Token] = [token]
        if self.call.top_logprobs:
            token.top = event.top_tokens or ()
        if self._mender and (self._mender.held or not token.text):
            tokens = self._mender.feed(tokens, last=event.details is not None)
        if event.details is None:
            return Step(tokens)
        return self._last(tokens, event.details, event.details.input_length)

    def whole(self, reply: _Record, headers: Mapping[bytes, bytes]) -> Step:
        details = reply.details
        if details is None or details.tokens is None:
            raise KeyError("tokens")
        tokens: list[Token] = [*details.tokens]
        prefill = details.prefill or ()
        self._count = len(tokens)
        if self.call.top_logprobs:
            for token, top in zip(tokens, details.top_tokens or (), strict=False):
                token.top = top
        if self._mender and not all(map(_TEXT, tokens)):
            tokens = self._mender.feed(tokens, last=True)
        counted = int(headers.get(b"x-prompt-tokens", len(prefill)))
        if not 0 <= counted < MOST:
            raise ValueError(counted)
        step = self._last(tokens, details, counted or None)
        step.prefill = prefill
        return step

    def _last(self, tokens: list[Token], details: _Details, prompt_tokens: int | None) -> Step:
        cause = _CAUSES.get(details.finish_reason)
        if cause is None:
            raise backend_error("gave up on the answer", "unknown finish reason")
        if cause == "length" and self._count == self._asked != self.call.max_tokens:
            return Step(tokens, None, prompt_tokens, paused=True)
        return Step(tokens, cause, prompt_tokens, seed=details.seed)
