"""POST /generate and /generate_stream, and TGI's root route."""

from typing import Annotated

import orjson
from pydantic import Field

from gateway.api import fields
from gateway.api.fields import ResponseFormat, Seed, Stop
from gateway.api.http.body import Body, Whole, validate
from gateway.api.wire import Wire
from gateway.config.settings import Settings
from gateway.core.errors import BrokenOff, GatewayError, unsupported
from gateway.core.events import Delta, Finish, Token
from gateway.core.large_json import listed
from gateway.core.request import Json, Request
from gateway.telemetry.report import Report

DEFAULT_NEW_TOKENS = 100

_ROOT_ROUTES = ("/", "/v1")
_REASONS = {"eos": "eos_token", "stop": "stop_sequence", "length": "length"}
_ERROR_TYPES = {400: "validation", 413: "validation", 422: "generation", 429: "overloaded"}
_NO_ID = -1  # for a backend that gives none

Positive = Annotated[int, Field(ge=1, lt=2**31), Whole]
Mass = Annotated[float, Field(ge=0, le=1)]


def error_body(error: GatewayError) -> Json:
    """TGI's clients choose their exception by `error_type`, or else by the status."""
    kind = _ERROR_TYPES.get(error.status, "generation" if error.status >= 500 else error.code)
    if isinstance(error, BrokenOff):
        kind = "incomplete_generation"
    return {"error": error.message, "error_type": kind, "code": error.code}


class Parameters(Body):
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Field(ge=0), Whole] | None = None
    top_p: Mass | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: Seed | None = None
    max_new_tokens: Positive | None = None
    stop: Stop = None
    grammar: ResponseFormat | None = None
    truncate: Positive | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: Annotated[int, Field(ge=0, le=20), Whole] | None = None
    adapter_id: str | None = None
    best_of: Positive | None = None
    watermark: bool | None = None

    @property
    def scores(self) -> bool:
        """lighteval asks for a prefill on every call, but needs it only when it scores."""
        return bool(self.decoder_input_details) and self.max_new_tokens == 1

    def refuse_unsupported(self, stream: bool) -> None:
        if self.best_of not in (None, 1):
            raise unsupported("best_of", "best_of is not supported. Send several requests.")
        if self.watermark:
            raise unsupported("watermark", "Watermarks are not supported.")
        if self.scores and stream:
            raise unsupported("decoder_input_details", "A stream cannot score its prompt.")

    def sampling(self) -> Json:
        """As on TGI: greedy, unless `do_sample` or a sampler value says otherwise."""
        knobs = (self.temperature, self.top_p, self.typical_p)
        samples = self.do_sample or self.top_k or any(knob not in (None, 1) for knob in knobs)
        names = {"temperature", "top_k", "top_p", "typical_p", "seed"}
        names |= {"repetition_penalty", "frequency_penalty"}
        given = self.model_dump(include=names, exclude_none=True)
        return given if samples else given | {"temperature": 0}


class GenerateBody(Body):
    inputs: Annotated[str, Field(min_length=1)]
    parameters: Parameters | None = None
    stream: bool | None = None
    model: str | None = None


class TgiWire(Wire):
    names_model = False

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self._text: list[str] = []
        self._wants_details = False
        self._unsent: list[Token] = []
        self._count = self._index = 0
        super().__init__(payload, settings, report)

    def read(self, payload: Json, settings: Settings) -> Request:
        body, route = validate(GenerateBody, payload), self.report.route
        given = body.parameters or Parameters()
        self._wants_details = bool(given.details)
        if given.return_full_text:
            self._text.append(body.inputs)
        stream = route == "/generate_stream" or (route in _ROOT_ROUTES and bool(body.stream))
        given.refuse_unsupported(stream)
        parameters = dict(payload.get("parameters") or {})
        ignored = fields.unknown_fields(body) + fields.unknown_fields(given)
        if body.stream and not stream:  # as on TGI, /generate never streams
            ignored += ("stream",)
        if stream and parameters.pop("decoder_input_details", None):
            ignored += ("decoder_input_details",)
        wanted = parameters.get("decoder_input_details")
        return Request(
            route="/generate",  # all four routes share their cache entries
            payload=payload | {"parameters": parameters},
            input=(body.inputs,),
            may_template=True,
            truncate=given.truncate,
            model=body.model,
            stream=stream,
            sampling=given.sampling(),
            max_tokens=given.max_new_tokens,
            default_max_tokens=DEFAULT_NEW_TOKENS,
            stops=fields.stops(given.stop, settings, "parameters.stop"),
            format=given.grammar.format(settings, "parameters.grammar") if given.grammar else None,
            logprobs=given.top_n_tokens or 0,
            prefill="required" if given.scores else "if_available" if wanted else "no",
            adapter=given.adapter_id,
            user=fields.end_user(payload),
            ignored=ignored,
        )

    def whole(self, choices: list[Delta]) -> object:
        (choice,) = choices
        assert choice.finish
        reply: Json = {"generated_text": "".join(self._text) + choice.text}
        if self.request.prefill != "no" and not choice.prefill:
            self.report.ignored += ("decoder_input_details",)
        if self._wants_details or self.request.prefill != "no":
            reply["details"] = self._details(choice.finish) | {
                "prefill": listed(choice.prefill, _prompt_token),
                "tokens": listed(choice.tokens, _token),
            }
            if self.request.logprobs:
                reply["details"]["top_tokens"] = listed(choice.tokens, _top_tokens)
        return [reply] if self.report.route in _ROOT_ROUTES else reply

    def chunk(self, delta: Delta) -> bytes:
        """One event per token. The last has to carry both a token and the summary."""
        self._text.append(delta.text)
        self._count += sum(token.span for token in delta.tokens)
        tokens, self._unsent = [*self._unsent, *delta.tokens], []
        if delta.finish is None:
            if self._count >= (self.request.max_tokens or DEFAULT_NEW_TOKENS):
                tokens, self._unsent = tokens[:-1], tokens[-1:]
            return b"".join([self._event(token) for token in tokens])
        *tokens, last = tokens or [Token("", special=True)]
        summary = {
            "generated_text": "".join(self._text),
            "details": self._details(delta.finish) | {"input_length": delta.finish.prompt_tokens},
        }
        return b"".join([self._event(token) for token in tokens]) + self._event(last, summary)

    def end(self) -> bytes:
        return b""  # `[DONE]` would crash the text-generation client

    def _event(self, token: Token, summary: Json | None = None) -> bytes:
        self._index += 1
        event = {"index": self._index, "token": _token(token)}
        if self.request.logprobs:
            event["top_tokens"] = _top_tokens(token)
        event |= summary or {"generated_text": None, "details": None}
        return b"data: %s\n\n" % orjson.dumps(event)

    def _details(self, finish: Finish) -> Json:
        return {
            "finish_reason": _REASONS[finish.cause],
            "generated_tokens": finish.completion_tokens,
            "seed": finish.seed,
        }


def _token(token: Token) -> Json:
    """Clients join these texts, so they hold only what is in the answer."""
    return {
        "id": _NO_ID if token.id is None else token.id,
        "text": token.visible_text,
        "logprob": token.logprob,
        "special": token.special,
    }


def _top_tokens(token: Token) -> list[Json]:
    return [*map(_token, token.top)]


def _prompt_token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob}
