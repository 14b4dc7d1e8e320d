"""What OpenAI's routes have in common: sampling fields, usage, chunks and errors."""

import time
from abc import abstractmethod
from typing import Annotated, ClassVar

import orjson
from pydantic import Field

from gateway.api.fields import ResponseFormat, Seed, Stop
from gateway.api.http.body import Body, Whole
from gateway.api.http.exchange import new_id
from gateway.api.openai.constraints import ConstrainedBody
from gateway.api.wire import Wire
from gateway.config.settings import Settings
from gateway.core.errors import GatewayError, invalid, unsupported
from gateway.core.events import Delta, Finish
from gateway.core.large_json import listed
from gateway.core.request import Json
from gateway.core.version import __version__
from gateway.telemetry.report import Report

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_SAMPLING = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed"}
    | {"repetition_penalty", "frequency_penalty", "presence_penalty"}
    | {"ignore_eos", "min_tokens", "cache_salt"}
)
_FINGERPRINT = f"gateway-{__version__}"


def error_body(error: GatewayError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


class StreamOptions(Body):
    include_usage: bool | None = None


class SampledBody(ConstrainedBody):
    model: str | None = None
    stream: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1), Whole] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    seed: Seed | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: Stop = None
    adapter_id: str | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31), Whole] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] | None = None

    def sampling(self) -> Json:
        given = _SAMPLING.intersection(self.model_fields_set)
        values = {name: value for name in given if (value := getattr(self, name)) is not None}
        if self.top_k == -1:  # vLLM's and SGLang's way to say "off"
            values["top_k"] = 0
        if self.cache_salt == "":
            del values["cache_salt"]
        if self.logit_bias:
            if not all(id.isascii() and id.isdigit() and len(id) < 10 for id in self.logit_bias):
                raise invalid("logit_bias", "logit_bias: the keys must be token ids.")
            values["logit_bias"] = {int(id): bias for id, bias in self.logit_bias.items()}
        return values


class ChoicesBody(SampledBody):
    n: Annotated[int, Field(ge=1), Whole] | None = None
    best_of: Annotated[int, Field(ge=1), Whole] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def choices_per_prompt(self, prompts: int, settings: Settings) -> int:
        n = self.n or 1
        if self.best_of not in (None, 1, n):
            raise unsupported("best_of", "best_of is not supported. Use n with logprobs instead.")
        if n > settings.max_n:
            raise invalid("n", f"n: should be at most {settings.max_n}.")
        if n * prompts > settings.max_choices:
            param = "prompt" if prompts > 1 else "n"
            message = f"{param}: prompts times n should be at most {settings.max_choices}."
            raise invalid(param, message)
        return n


def finish_reason(finish: Finish) -> str:
    if finish.cause == "length":
        return "length"
    return "tool_calls" if finish.calls else "stop"


class ChoicesWire(Wire):
    """A reply with `choices`: chat and completions."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self.include_usage = False
        self._head = self._tail = b""
        super().__init__(payload, settings, report)

    @abstractmethod
    def choice(self, choice: Delta) -> Json: ...

    def whole(self, choices: list[Delta]) -> Json:
        return self._envelope(self.whole_object) | {
            "choices": listed(choices, self.choice, at_once=1),
            "usage": self._usage(),
        }

    def event(self, choice: Json) -> bytes:
        if not self._head:  # encoded once, and not before the model that answers is known
            self._head = (
                b'data: %s,"choices":[' % orjson.dumps(self._envelope(self.chunk_object))[:-1]
            )
            self._tail = b'],"usage":null}\n\n' if self.include_usage else b"]}\n\n"
        return self._head + orjson.dumps(choice) + self._tail

    def end(self) -> bytes:
        if not self.include_usage:
            return b"data: [DONE]\n\n"
        return b'%s],"usage":%s}\n\ndata: [DONE]\n\n' % (self._head, orjson.dumps(self._usage()))

    def _envelope(self, kind: str) -> Json:
        return {
            "id": self.id_prefix + new_id(),
            "object": kind,
            "created": int(time.time()),
            "model": self.report.model,
            "system_fingerprint": _FINGERPRINT,
        }

    def _usage(self) -> Json:
        usage = self.report.usage
        counts: Json = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        if usage.cached_tokens is not None:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        return counts
