"""What a vector dialect is: one engine's routes for embeddings and rerank. It does no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, ClassVar, Protocol

from gateway.core.errors import GatewayError, backend_error
from gateway.core.request import Json
from gateway.core.vectors import Batch, Task
from gateway.upstream.dialects.base import Facts, status_error
from gateway.upstream.dialects.framing import parse_json

SAMPLE = Batch(["The gateway compares 2 models by this sentence."])
SAMPLE_PAIR = Batch(["A document."], query="A query?")

GENERATES: frozenset[Task] = frozenset({"generate"})
EMBEDS: frozenset[Task] = frozenset({"embed"})
RERANKS: frozenset[Task] = frozenset({"rerank"})
ALL_TASKS = GENERATES | EMBEDS | RERANKS

_INDEX = itemgetter("index")


@dataclass(frozen=True, slots=True)
class Decoded:
    values: list[Any]  # for each input, in order and as the backend wrote it
    tokens: int | None  # of all inputs together


@dataclass(frozen=True, slots=True)
class Abilities:
    tasks: frozenset[Task]
    sample: bytes | None = None  # the vector for `SAMPLE`


class Prober(Protocol):
    """Asks one replica. Few engines say what their model is for, but all show it when tried."""

    async def attempt(self, batch: Batch) -> list[Any] | None:
        """The values that came back, which may be NaN. None if the route is not served."""

    async def accepts(self, path: str, body: Json) -> bool: ...


class VectorDialect(ABC):
    batch_size = 32  # most inputs in one call
    takes_ids: ClassVar[bool] = True
    checks_ids: ClassVar[bool] = True  # an id outside the vocabulary does it no harm
    shortens: ClassVar[bool] = False  # it is sent `dimensions`, which the gateway otherwise applies
    spreads_nan: ClassVar[bool] = False  # one input's NaN spoils all that are computed with it
    advice: ClassVar[Mapping[Task, str]] = {}  # how to make it serve a task

    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    async def tasks(self, prober: Prober) -> frozenset[Task]:
        """What the server's model is good for."""
        return ALL_TASKS

    @abstractmethod
    def encode(self, batch: Batch) -> tuple[str, Json]:
        """The path and the body. They must not let the engine cut an input."""

    def weight(self, body: bytes) -> int:
        """The work of reading a reply, in bytes of ordinary JSON."""
        return len(body)

    def parse(self, body: bytes) -> Any:
        """What `decode` is given."""
        return parse_json(body)

    @abstractmethod
    def decode(self, batch: Batch, reply: Any, headers: Mapping[bytes, bytes]) -> Decoded:
        """A wrong shape may raise KeyError, TypeError and the like."""

    def error(self, status: int, message: str) -> GatewayError:
        """What a reply other than 200 means. A `BadInput` need not say which input."""
        return status_error(status, message)


def in_order(items: Iterable[Json], field: str) -> list[Any]:
    """One field of items that have an `index`. Each index must come once."""
    ordered = sorted(items, key=_INDEX)
    if [*map(_INDEX, ordered)] != [*range(len(ordered))]:
        raise backend_error("numbered its results wrongly")
    return [item[field] for item in ordered]
