"""The seam for embeddings and rerank: each input gives one vector or one score."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, Protocol

from msgspec import Struct

from gateway.core.caller import Caller
from gateway.core.errors import GatewayError, unsupported

Task = Literal["generate", "embed", "rerank"]
Input = str | list[int]  # a text, or its token ids

_DOES: dict[Task, str] = {
    "generate": "generate text",
    "embed": "make embeddings",
    "rerank": "rerank documents",
}
_ROUTES: dict[Task, str] = {
    "generate": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
}


class Batch(Struct):
    """A request's inputs, or those of them that go into one backend call."""

    inputs: Sequence[Input]  # all texts, or all ids
    query: str | None = None  # with it, the inputs are documents to score against it
    dimensions: int | None = None

    @property
    def task(self) -> Task:
        return "embed" if self.query is None else "rerank"

    @property
    def has_ids(self) -> bool:
        return not isinstance(self.inputs[0], str)

    @property
    def field(self) -> str:
        """The inputs' name in a request."""
        return "input" if self.query is None else "documents"


class Result(Struct, gc=False):
    """For one input."""

    value: bytes  # a vector or a score, packed as `core/floats.py` says
    tokens: int


def tokens_of(results: Sequence[Result]) -> int:
    return sum(map(attrgetter("tokens"), results))


class BadInput(GatewayError):
    """The fault of one input. Its message lacks a subject, since only the request can name it."""

    index: int | None = None  # in the batch. None while it is not known which

    def at(self, index: int) -> "BadInput":
        self.index = index
        return self


class Vectorizer(Protocol):
    """One model that embeds or reranks, on its backends."""

    fingerprint: str  # changes with anything that changes its results, for the cache key
    sample: bytes | None  # its vector for one fixed text, if that is known

    @property
    def shortens(self) -> bool:
        """Whether its backend applies `dimensions`. Otherwise it is not sent any."""

    def accept(self, request: Batch) -> None:
        """Refuses what the model cannot do."""

    def value_bytes(self, request: Batch) -> int:
        """Of one result. It is a guess while the model's width is not known."""

    def call_bytes(self, request: Batch) -> int:
        """The most memory that one of its calls takes while it runs."""

    def divide(self, request: Batch) -> list[range]:
        """Which of the inputs go into each call, in the order in which to make them."""

    async def begin(self, request: Batch, calls: int, caller: Caller) -> int:
        """Comes before a request's calls. Gives how many must succeed before the rest start."""

    async def run(self, batch: Batch, caller: Caller, deadline: float) -> list[Result]:
        """A sound result for each input, in order."""


def not_served(task: Task, served: frozenset[Task], advice: str = "") -> GatewayError:
    routes = " or ".join(route for one, route in _ROUTES.items() if one in served)
    instead = f"Use it on {routes}, or name another model." if routes else "Name another model."
    return unsupported("model", f"This model does not {_DOES[task]}. {instead} {advice}".strip())


def too_long(tokens: int | str | None = None, limit: int | str | None = None) -> BadInput:
    has = f"it has {tokens} tokens" if tokens else "it has more tokens than the model takes"
    most = f", and the limit is {limit}" if limit else ""
    return BadInput("context_length_exceeded", f"is too long: {has}{most}. Shorten or split it.")


def not_a_number(what: str = "NaN") -> BadInput:
    return BadInput(
        "nan_output",
        f"made the model produce {what}. Change or leave out this input; if it persists, check "
        "the backend's weights, dtype and quantization.",
    )
