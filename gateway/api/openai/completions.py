"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, cast

from msgspec.structs import replace
from pydantic import Field

from gateway.api import fields
from gateway.api.fields import TokenIds
from gateway.api.http.body import List, Whole, validate
from gateway.api.openai.common import ChoicesBody, ChoicesWire, finish_reason
from gateway.api.openai.logprobs import shown_tokens
from gateway.config.settings import Settings
from gateway.core.errors import invalid
from gateway.core.events import Delta, Token
from gateway.core.large_json import listed
from gateway.core.request import Json, RawPrompt, Request
from gateway.telemetry.report import Report

Limit = Annotated[int, Field(ge=0, lt=2**31), Whole]
_MOST_SUFFIX_COPIES = 1_000_000  # characters


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        str | List[str] | TokenIds | List[TokenIds], Field(union_mode="left_to_right")
    ]
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: Annotated[int, Field(ge=0, le=20), Whole] | None = None
    echo: bool | None = None
    suffix: str | None = None

    def prompts(self) -> tuple[RawPrompt, ...]:
        if isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int)):
            return (self.prompt,)
        if not self.prompt or [] in self.prompt:
            raise invalid("prompt", "prompt: a list of prompts or token ids must not be empty.")
        return tuple(cast(list[RawPrompt], self.prompt))

    def check_suffix(self, prompts: Sequence[RawPrompt]) -> None:
        if not self.suffix:
            return
        if self.echo:
            raise invalid("echo", "echo cannot be used with suffix. Leave out one of them.")
        if not isinstance(prompts[0], str):
            raise invalid("prompt", "prompt: with suffix, send text and not token ids.")
        if (copies := (len(prompts) - 1) * len(self.suffix)) > _MOST_SUFFIX_COPIES:
            raise invalid(
                "suffix",
                f"suffix would be repeated for {len(prompts)} prompts, to {copies:,} characters, "
                f"and {_MOST_SUFFIX_COPIES:,} are allowed. Send fewer prompts at once.",
            )


class CompletionsWire(ChoicesWire):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, payload: Json, settings: Settings, report: Report) -> None:
        self._offsets: dict[int, int] = {}  # where each choice's next token begins
        super().__init__(payload, settings, report)

    def read(self, payload: Json, settings: Settings) -> Request:
        body = validate(CompletionBody, payload)
        self.include_usage = body.include_usage
        prompts = body.prompts()
        n = body.choices_per_prompt(len(prompts), settings)
        body.check_suffix(prompts)
        limit = body.max_completion_tokens
        return Request(
            route=self.report.route,
            payload=fields.without_stray_schema(payload),
            input=prompts,
            suffix=body.suffix,
            model=body.model,
            stream=bool(body.stream),
            n=n,
            sampling=body.sampling(),
            max_tokens=body.max_tokens if limit is None else limit,
            default_max_tokens=16,
            stops=fields.stops(body.stop, settings),
            format=body.format(body.response_format, "response_format", settings),
            logprobs=body.logprobs,
            echo=bool(body.echo),
            prefill="required" if body.echo and body.logprobs is not None else "no",
            adapter=body.adapter_id,
            user=fields.end_user(payload),
            ignored=body.ignored(),
        )

    def choice(self, choice: Delta) -> Json:
        return {
            "index": choice.index,
            "text": choice.echo + choice.text,
            "logprobs": None if self.request.logprobs is None else self._logprobs(choice),
            "finish_reason": choice.finish and finish_reason(choice.finish),
        }

    def chunk(self, delta: Delta) -> bytes:
        """The finish has a chunk of its own, whether the answer is fresh or from the cache."""
        if delta.finish and (delta.parts or delta.echo or delta.tokens):
            finish = Delta(delta.index, finish=delta.finish)
            return self.chunk(replace(delta, finish=None)) + self.chunk(finish)
        return self.event(self.choice(delta))

    def _logprobs(self, delta: Delta) -> Json:
        # Harnesses slice an echoed list by position, so it keeps every generated token.
        generated = delta.tokens if self.request.echo else shown_tokens(delta.tokens)
        tokens = [*delta.prefill, *generated]
        *offsets, end = _offsets(generated, self._offsets.get(delta.index, 0) + len(delta.echo))
        self._offsets[delta.index] = end
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": listed(tokens, _alternatives),
            "text_offset": [*_prompt_offsets(delta.prefill, delta.echo), *offsets],
        }


def _offsets(tokens: Sequence[Token], start: int) -> list[int]:
    return list(accumulate((len(token.visible_text) for token in tokens), initial=start))


def _prompt_offsets(tokens: Sequence[Token], prompt: str) -> Iterator[int]:
    at = 0
    for token in tokens:
        yield min(at, len(prompt))
        # SentencePiece puts a space before the first word.
        added = token.text.startswith(" ") and not prompt.startswith(token.text, at)
        at += len(token.text) - added


def _alternatives(token: Token) -> Json | None:
    """The likeliest tokens and the chosen one. Of two that read the same, the likelier stands."""
    if token.logprob is None:
        return None
    alternatives: Json = {}
    # The backend may list the chosen token too, spelled its own way.
    others = [one for one in token.top if (one.id, one.logprob) != (token.id, token.logprob)]
    for one in sorted((token, *others), key=lambda one: -(one.logprob or 0)):
        alternatives.setdefault(one.text, one.logprob)
    return alternatives
