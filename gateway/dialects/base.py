"""What a dialect is: the translation between one engine's wire format and the gateway's types."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from gateway.core.errors import BackendFault, GatewayError, backend_error, invalid
from gateway.core.events import LOGPROB_FLOOR, Step
from gateway.core.request import Call, Format, Json

# GETs a path, or POSTs a body to it. Gives the JSON reply, or None when the server has no such
# route or refuses the request. Any other failure is a BackendFault.
Fetch = Callable[[str, Json | None], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What an engine does as OpenAI means it. The gateway does, names or refuses the rest."""

    hints: frozenset[str]  # the `Sampling` values that it honours, beside temperature
    token_ids: bool = False  # takes prompts as ids
    marks_specials: bool = True  # its output tokens come with ids or flags
    stops: int = 0  # how many stops it is given to save work
    stop_length: int = 200
    logit_bias: bool = False
    top_logprobs: bool = False
    prompt_logprobs: bool = False
    prompt_top_logprobs: bool = False
    regex: bool = False
    json_schema: bool = False
    adapters: bool = False
    needs_limit: bool = False  # cannot be told to use the rest of the context


@dataclass(frozen=True, slots=True)
class Facts:
    """What a backend says of itself and its model."""

    model_id: str
    version: str = "unknown"
    revision: str | None = None
    dtype: str | None = None
    repository: str | None = None  # where its tokenizer files may be found
    context: int | None = None
    max_input: int | None = None
    template: str | None = None
    bos: str | None = None
    eos: str | None = None
    adds_bos: bool | None = None  # only where the backend cannot tokenize a probe
    triggers: tuple[str, ...] = ()  # prompt text that makes it fetch or expect media
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the dialect's own use


class Decoder(ABC):
    """Reads the reply to one call. A wrong shape may raise KeyError, TypeError and the like."""

    def __init__(self, call: Call) -> None:
        self.call = call

    @abstractmethod
    def event(self, event: Any) -> Step:
        """One record of a stream."""

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        """An unstreamed reply."""
        return self.event(reply)


class Dialect(ABC):
    name: ClassVar[str]

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.can = self.capabilities(parse_version(facts.version))

    @classmethod
    @abstractmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities: ...

    @classmethod
    @abstractmethod
    async def detect(cls, fetch: Fetch, model: str | None) -> Self | None:
        """None if the server is another engine. Cheap, because it is also the health check."""

    @abstractmethod
    def encode(self, call: Call) -> tuple[str, Json]:
        """The path and the body."""

    @abstractmethod
    def constraint(self, format: Format) -> Json:
        """The fields that make the engine follow a format. May be slow."""

    @abstractmethod
    def decoder(self, call: Call) -> Decoder: ...

    @abstractmethod
    def error(self, status: int, reply: Any) -> GatewayError:
        """What a reply other than 200 means. `reply` is its JSON, or else its text."""

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        """The ids that the backend makes of a prompt, with any BOS; None if it cannot tell.

        With `plain`, which only backends that take ids are asked for: nothing is added, and a
        special token's spelling is ordinary text.
        """
        return None

    async def detokenize(self, fetch: Fetch, ids: list[int]) -> str | None:
        return None

    async def special_tokens(self, fetch: Fetch) -> dict[int, str]:
        """Asked once, and only when the model's tokenizer files are not at hand."""
        return {}


def parse_version(text: str) -> tuple[int, ...]:
    """The numbers of "3.3.6-dev0". What cannot be read is taken to be new."""
    found = re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", text)
    return tuple(int(part or 0) for part in found.groups()) if found else (999,)


def logprob(value: Any) -> float | None:
    """A finite logprob, or None for NaN."""
    if value is None or value != value:
        return None
    return LOGPROB_FLOOR if value < LOGPROB_FLOOR else float(value)


_ADDRESS = re.compile(
    r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|\[[0-9a-f:]{3,}\](:\d+)?|\b[a-z][\w.-]+:\d{2,5}\b"
)


def refusal(message: str, param: str | None = None) -> GatewayError:
    """The backend's word on a caller's mistake, less anything that looks like an address."""
    reason = _ADDRESS.sub("[address]", message.strip().partition("\n")[0][:300])
    return invalid(param, f"The backend refused the request: {reason}")


def status_error(status: int, message: str) -> GatewayError:
    """What an HTTP status means on any engine. A fault's own text is never passed on."""
    detail = f"HTTP {status}"
    if status in (400, 422):
        return refusal(message)
    if status == 413:
        return GatewayError(
            "request_too_large", "The request is larger than the backend accepts. Shorten it."
        )
    if status in (401, 403):
        return BackendFault(
            "backend_error", "The backend refused the gateway's token. Set backend_token.", detail
        )
    if status == 429:
        return BackendFault("overloaded", "The backend is overloaded. Try again.", detail, 1)
    if status == 503:
        return BackendFault("backend_unavailable", "The backend is not ready. Try again.", detail)
    if status == 504:
        return BackendFault("backend_timeout", "The backend timed out. Try again.", detail)
    return backend_error("failed while generating", detail)
