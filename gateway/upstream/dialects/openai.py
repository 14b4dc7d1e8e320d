"""Any server with OpenAI's chat route. It renders the prompt itself, so it is never guessed."""

import codecs
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import orjson

from gateway.core.errors import BackendFault, GatewayError, backend_error, invalid
from gateway.core.events import MOST, Cause, Step, Token
from gateway.core.request import BackendCall, Format, Json
from gateway.upstream.dialects.base import (
    Capabilities,
    Decoder,
    Dialect,
    Facts,
    Fetch,
    Wanted,
    choose_model,
    logprob,
    positive,
)
from gateway.upstream.dialects.openai_errors import error_for, error_in_stream

_PREFIXES = ("/v1", "")  # a base URL may end in another version, such as /v1beta/openai
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
_CAUSES: dict[str, Cause] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "eos"),
    **dict.fromkeys(("tool_calls", "function_call"), "eos"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
}


class OpenAi(Dialect):
    name = "openai"
    quiet_checks = 15  # a hosted service may count them against its rate limit

    @classmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities:
        return Capabilities(hints=frozenset())

    @classmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        known = wanted.known
        for prefix in [known.extra["prefix"]] if known else _PREFIXES:
            try:
                listing = await fetch(f"{prefix}/models", None)
            except BackendFault as fault:
                if known and fault.code == "overloaded":  # so it is alive
                    return cls(known)
                raise
            cards = listing.get("data") if isinstance(listing, dict) else listing
            if isinstance(cards, list):
                return cls(_facts({card["id"]: card for card in cards}, prefix, wanted))
        if wanted.model:  # some services list nothing
            return cls(_facts({}, _PREFIXES[0], wanted))
        message = "It lists no models at /v1/models. Check the URL, or set backend_model."
        raise BackendFault("backend_unavailable", message)

    def advice(self) -> list[str]:
        if self.facts.extra["is_listed"]:
            return []
        return [f"It does not list the model {self.facts.model_id!r}. Check backend_model."]

    def encode(self, call: BackendCall) -> tuple[str, Json]:
        assert call.chat is not None
        return f"{self.facts.extra['prefix']}/chat/completions", call.chat

    def constraint(self, format: Format) -> NoReturn:
        raise TypeError("a format is part of the chat")

    def decoder(self, call: BackendCall) -> Decoder:
        return _ChatDecoder(call)

    def error(self, status: int, reply: Any) -> GatewayError:
        return error_for(status, reply)


def _facts(cards: dict[str, Json], prefix: str, wanted: Wanted) -> Facts:
    """A service may answer to names that it does not list, so `backend_model` is believed."""
    only = next(iter(cards)) if len(cards) == 1 else None
    model = wanted.model or choose_model(list(cards), wanted, only)
    card = cards.get(model) or cards.get(f"models/{model}") or {}
    sizes = [*map(card.get, _CONTEXT_FIELDS), (card.get("meta") or {}).get("n_ctx")]
    context = next(filter(None, map(positive, sizes)), None)
    return Facts(model, "", context=context, extra={"prefix": prefix, "is_listed": bool(card)})


class Thinking(Token):
    """More of a thought."""


class Calling(Token):
    """More of a tool call. Its text belongs to the arguments."""

    call: int = 0  # its number in the answer
    name: str = ""


class ChatStep(Step):
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None


class _ChatDecoder(Decoder):
    """A stream tells its usage after its finish reason, or never. So the end waits for that."""

    def __init__(self, call: BackendCall) -> None:
        super().__init__(call)
        self._cause: Cause | None = None
        self._usage: Json = {}
        self._calls: dict[object, tuple[int, str | None]] = {}  # number and id, by their index
        self._call_count = 0
        self._spell = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def event(self, event: Any) -> Step:
        if event.get("error") or event.get("object") == "error":
            raise error_in_stream(event)
        tokens: list[Token] = []
        if choices := event.get("choices"):
            tokens = self._read(choices[0])
        usage = event.get("usage")
        self._usage = usage or self._usage
        return self._last(tokens) if usage and self._cause else Step(tokens)

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        step = self.event(reply)
        return self._last(step.tokens) if self._cause else step

    def at_end(self) -> Step | None:
        return self._last([]) if self._cause else None

    def _read(self, choice: Json) -> list[Token]:
        if choice.get("error"):
            raise error_in_stream(choice)
        said = choice.get("delta") or choice.get("message") or {}
        thought = said.get("reasoning_content") or said.get("reasoning")
        tokens: list[Token] = [Thinking(thought)] if thought else []
        if content := said.get("content") or said.get("refusal"):
            tokens += self._content(content, choice.get("logprobs"))
        tokens += map(self._calling, said.get("tool_calls") or ())
        if reason := choice.get("finish_reason"):
            self._cause = _cause(reason)
        return tokens

    def _content(self, content: Any, logprobs: Json | None) -> list[Token]:
        if isinstance(content, list):  # Mistral's, with thoughts among its parts
            return [token for part in content for token in _part(part)]
        if not self.call.shows_logprobs:
            return [Token(content)]
        tokens = [self._scored(entry) for entry in (logprobs or {}).get("content") or ()]
        return _those_of(content, tokens)

    def _scored(self, entry: Json) -> Token:
        token = _alternative(entry)
        if token.utf8:
            token.text = self._spell(bytes(token.utf8))
        token.top = [*map(_alternative, entry.get("top_logprobs") or ())]
        return token

    def _calling(self, piece: Json) -> Calling:
        """Some services leave the index out, or give all calls the same. Their ids still differ."""
        index, id, function = piece.get("index"), piece.get("id"), piece.get("function") or {}
        number, known_id = self._calls.get(index, (None, None))
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        if number is None or (name and (id != known_id if id else index is None)):
            number, self._call_count = self._call_count, self._call_count + 1
            self._calls[index] = number, id
        if not isinstance(arguments, str):
            arguments = orjson.dumps(arguments).decode()
        return Calling(arguments, call=number, name=str(name))

    def _last(self, tokens: list[Token]) -> ChatStep:
        usage = self._usage
        return ChatStep(
            tokens,
            self._cause,
            _count(usage, "prompt_tokens"),
            cached_tokens=_count(usage.get("prompt_tokens_details"), "cached_tokens"),
            completion_tokens=_count(usage, "completion_tokens"),
            reasoning_tokens=_count(usage.get("completion_tokens_details"), "reasoning_tokens"),
        )


def _cause(reason: str) -> Cause:
    if reason == "content_filter":
        raise invalid("messages", "The backend's content filter ended the answer. Change the chat.")
    if reason not in _CAUSES:
        raise backend_error("gave up on the answer", "unknown finish reason")
    return _CAUSES[reason]


def _part(part: Json) -> list[Token]:
    if part["type"] == "thinking":
        return [Thinking(one["text"]) for one in part["thinking"]]
    return [Token(part["text"])]


def _alternative(entry: Json) -> Token:
    return Token(entry["token"], logprob=logprob(entry["logprob"]), utf8=entry.get("bytes"))


def _those_of(content: str, tokens: list[Token]) -> list[Token]:
    """Some servers also score a thought before the text, and the end token after it."""
    start = "".join([token.text for token in tokens]).rfind(content)
    kept, place = [], 0
    for token in tokens:
        if start <= place < start + len(content):
            kept.append(token)
        place += len(token.text)
    if "".join([token.text for token in kept]) != content:
        raise invalid("logprobs", "The backend gave no logprobs for this text. Leave logprobs out.")
    return kept


def _count(usage: Json | None, name: str) -> int | None:
    count = (usage or {}).get(name)
    return count if type(count) is int and 0 <= count < MOST else None
