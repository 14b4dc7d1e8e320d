"""What a dialect is: the translation between one engine's HTTP API and the gateway's types."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from gateway.core.errors import BackendFault, GatewayError, backend_error, invalid
from gateway.core.events import LOGPROB_FLOOR, Step
from gateway.core.request import BackendCall, Format, Json, Prompt
from gateway.upstream.dialects.framing import parse_json

# GETs a path, or POSTs a body to it. Gives the JSON reply, or None when the server has no such
# route or refuses the request. Any other failure is a BackendFault.
Fetch = Callable[[str, Json | None], Awaitable[Any]]
UNWRITABLE_NAN = "Out of range float values"  # how Python's JSON encoder refuses it
_MOST_LISTED = 40  # models in a message


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What an engine can do in the way that OpenAI means it.

    Anything else the gateway does itself, names in x-gateway-ignored, or refuses.
    """

    hints: frozenset[str]  # the `Sampling` values that it honours, beside temperature
    token_ids: bool = False  # takes prompts as ids
    checks_ids: bool = True  # refuses an id outside its vocabulary
    tokenizes_plainly: bool = False  # can encode a special token's spelling as ordinary text
    marks_specials: bool = True  # its output tokens come with ids or flags
    stops: int = 0  # how many stops it is given to save work
    stop_length: int = 200
    stop_ids: bool = False  # special tokens are given as stops by id, never by spelling
    logit_bias: bool = False
    top_logprobs: bool = False
    prompt_logprobs: bool = False
    prompt_top_logprobs: bool = False
    regex: bool = False
    json_schema: bool = False
    stalls_to_compile: bool = False  # it serves nobody while it compiles a new grammar
    adapters: bool = False
    images: bool = False  # `Dialect.sees_images` has the last word
    needs_placeholders: bool = False  # images go where the model's own template puts them
    images_need_ids: bool = False  # a prompt with images is sent as ids, and else as text
    counts_images: bool = False  # has a route that counts a prompt with images
    needs_limit: bool = False  # cannot be told to use the rest of the context
    whole_needs_logprobs: bool = False  # an unstreamed reply lists tokens only with logprobs
    round_tokens: int | None = None  # most tokens per call; a longer answer takes several calls


@dataclass(frozen=True, slots=True)
class Facts:
    """What a backend says of itself and its model."""

    model_id: str
    version: str = "unknown"
    revision: str | None = None
    dtype: str | None = None
    repository: str | None = None  # where its tokenizer files may be found
    repository_revision: str | None = None
    context: int | None = None
    max_input: int | None = None
    places: int | None = None  # calls that it runs at once
    template: str | None = None
    bos: str | None = None
    eos: str | None = None
    adds_bos: bool | None = None  # used only if the backend has no route that tokenizes
    encoder_decoder: bool = False  # the answer is not a continuation of the prompt
    triggers: tuple[str, ...] = ()  # prompt text that makes it fetch or expect media
    dropped: frozenset[str] = frozenset()  # control tokens that leave no trace in its answers
    extra: Mapping[str, Any] = field(default_factory=dict)  # for the dialect's own use


@dataclass(frozen=True, slots=True)
class Wanted:
    """What detection starts from: the settings, and what the last health check found."""

    model: str | None = None  # `backend_model`
    name: str | None = None
    context: int | None = None
    known: Facts | None = None  # lets a check skip costly requests while the model is the same


class Decoder(ABC):
    """Reads the reply to one call. A wrong shape may raise KeyError, TypeError and the like."""

    typed: ClassVar[bool] = False  # whether `parse` checks the type of every value that is used

    def __init__(self, call: BackendCall) -> None:
        self.call = call

    def parse(self, data: bytes) -> Any:
        """What `event` and `whole` are given."""
        return parse_json(data)

    @abstractmethod
    def event(self, event: Any) -> Step:
        """One record of a stream."""

    def whole(self, reply: Any, headers: Mapping[bytes, bytes]) -> Step:
        """An unstreamed reply."""
        return self.event(reply)

    def at_end(self) -> Step | None:
        """The last step of a stream whose end is its only sign."""
        return None

    def cut_off(self) -> GatewayError:
        """Why the reply ended before the answer did."""
        return backend_error("ended its reply before the answer was complete")


class Dialect(ABC):
    name: ClassVar[str]
    oldest_checked: ClassVar[str | None] = None  # None where a server's version cannot be told
    quiet_checks: ClassVar[int] = 1  # intervals between the checks of a healthy server
    for_images: ClassVar[str] = ""  # what it needs to take images, as a sentence
    image_mark: ClassVar[str] = ""  # prompt text that opens an image, if its model takes them

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.can = self.capabilities(parse_version(facts.version))

    @classmethod
    @abstractmethod
    def capabilities(cls, version: tuple[int, ...]) -> Capabilities: ...

    @classmethod
    @abstractmethod
    async def detect(cls, fetch: Fetch, wanted: Wanted) -> Self | None:
        """None if the server is another engine. Cheap, because it is also the health check."""

    @abstractmethod
    def encode(self, call: BackendCall) -> tuple[str, Json]:
        """The path and the body."""

    @abstractmethod
    def constraint(self, format: Format) -> Json:
        """The fields that make the engine follow a format. May be slow."""

    def stall_seconds(self, format: Format) -> float:
        """About how long an engine that `stalls_to_compile` takes for a format. May be slow."""
        return 0

    def constraint_after(self, format: Format, written: str) -> Json | None:
        """The fields that constrain the rest of an answer that begins with `written`.

        Empty if the answer is already complete, and None if the rest cannot be constrained.
        """
        return None

    @abstractmethod
    def decoder(self, call: BackendCall) -> Decoder: ...

    @abstractmethod
    def error(self, status: int, reply: Any) -> GatewayError:
        """What a reply other than 200 means. `reply` is its JSON, or else its text."""

    def advice(self) -> list[str]:
        """One sentence for each flag that this server is seen to lack, saying why it matters."""
        return []

    def scoring_flag(self) -> str | None:
        """The flag that the server needs for prompt logprobs, if no route shows that it is set."""
        return None

    async def tokenize(self, fetch: Fetch, text: str, plain: bool = False) -> list[int] | None:
        """The ids that the backend makes of a prompt, with any BOS; None if it cannot tell.

        With `plain`, which needs `tokenizes_plainly`: nothing is added, and a special token's
        spelling is ordinary text.
        """
        return None

    async def sees_images(self, fetch: Fetch) -> bool:
        """Whether its model takes images. Asked once."""
        return self.can.images

    async def count(self, fetch: Fetch, prompt: Prompt) -> int | None:
        """The tokens of a prompt with images. It needs `counts_images`."""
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


def notices(dialect: Dialect) -> list[str]:
    """What the operator should know of this server: an unchecked version, and missing flags."""
    version, oldest = dialect.facts.version, dialect.oldest_checked
    if oldest is None or parse_version(version) >= parse_version(oldest):
        return dialect.advice()
    too_old = (
        f"This {dialect.name} server is version {version}, and the gateway was not checked "
        f"against any before {oldest}. Upgrade it if you can."
    )
    return [too_old, *dialect.advice()]


def choose_model(served: Sequence[str], wanted: Wanted, default: str | None) -> str:
    """The model that `backend_model` names, or else the one that `name` names, or the default."""
    for choice in (wanted.model,) if wanted.model else (wanted.name, default):
        if choice is not None and choice in served:
            return choice
    if not served:
        raise BackendFault("backend_unavailable", "It has no model. Give it one.")
    problem = f"It has no model {wanted.model!r}" if wanted.model else "It has several models"
    more = ", …" * (len(served) > _MOST_LISTED)
    advice = f"Set backend_model to one of: {', '.join(served[:_MOST_LISTED])}{more}."
    raise BackendFault("backend_unavailable", f"{problem}. {advice}")


def model_cards(listing: Any, owner: str) -> dict[str, Json]:
    """An engine's own entries in a /v1/models reply, by id. Adapters have a `parent`."""
    cards = listing.get("data") if isinstance(listing, dict) else None
    return {card["id"]: card for card in cards or () if card.get("owned_by") == owner}


def positive(count: Any) -> int | None:
    """A count that a server reports, unless it is absent or makes no sense."""
    return count if type(count) is int and count > 0 else None


def last_part(path: str) -> str:
    """The last part of a path, which replicas share even if their weights are in other folders."""
    return re.split(r"[/\\]", path.rstrip("/"))[-1]


def logprob(value: Any) -> float | None:
    """A finite logprob, or None for NaN."""
    if value is None or value != value:
        return None
    return LOGPROB_FLOOR if value < LOGPROB_FLOOR else float(value)


_ADDRESS = re.compile(
    r"\w+://\S+|\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|\[[0-9a-f:]{3,}\](:\d+)?|\b[a-z][\w.-]+:\d{2,5}\b"
)


def message_of(reply: Any) -> str:
    """An error's text is `error`, or `message` inside it or in its place."""
    reply = reply[0] if isinstance(reply, list) and reply else reply
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    return str(error.get("message", error) if isinstance(error, dict) else error)


def refusal(message: str, param: str | None = None) -> GatewayError:
    """A 400 with the backend's own message, from which anything like an address is removed."""
    reason = _ADDRESS.sub("[address]", message.strip().partition("\n")[0][:300])
    return invalid(param, f"The backend refused the request: {reason}")


def unreadable_image() -> GatewayError:
    """For an engine that reports this as a failure of its own, though any replica would fail."""
    return invalid("messages", "The backend cannot read one of the images. Save it anew as a PNG.")


def looping() -> GatewayError:
    """The model repeated itself. Not a `BackendFault`, since any replica would do the same."""
    return GatewayError(
        "backend_error",
        "The backend gave up because the model kept repeating itself. Change the prompt, or "
        "raise the temperature.",
    )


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
