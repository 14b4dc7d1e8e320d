"""The seam between the pipeline and a kind of backend.

Above it, nothing knows of prompts, tokens or engines. Below it, nothing knows of wire formats,
the cache or the queue.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from msgspec import Struct

from gateway.core.caller import Caller
from gateway.core.events import Deltas, Shortcut
from gateway.core.request import Format, RawPrompt, Request, Sampling
from gateway.core.usage import UsageMeter
from gateway.core.vectors import Task, Vectorizer


class Attempt(Struct):
    """One try at one choice."""

    index: int  # of the choice
    deadline: float  # as a `monotonic` time, for all of the choice's attempts
    number: int = 0  # each number samples differently
    constrained: bool = True  # False leaves the grammar off, so that a tool can still be called
    waited: float = 0  # seconds spent waiting for a place, which count against the first token
    # Once it has yielded some text, a generator may offer more to this. It must still yield every
    # few hundred tokens, so that the answer is weighed.
    shortcut: Shortcut | None = None


class Extent(Struct, gc=False):
    """The size of one choice's prompt. What is not known is 0."""

    prompt_tokens: int = 0
    characters: int = 0
    ids: int = 0  # how many are kept, for a backend that takes them


class Generation(Protocol):
    """One request, made ready for one model."""

    sampling: Sampling  # the values in force
    ignored: tuple[str, ...]  # the request's fields that have no effect
    adjusted: tuple[str, ...]  # those whose values were changed, as `name=value`
    may_adjust: bool  # `adjusted` is whole only after `adjust`
    prompts: Sequence[RawPrompt]  # what the model is given, for the cache key
    fingerprint: str  # changes with anything else that changes the answer, also for the key

    async def adjust(self) -> None:
        """Counts the prompt, and lowers a limit that is a ceiling. Raises if it cannot fit."""

    async def start(self, grammar: Format | None) -> None:
        """Does the work that all choices share. Raises if any of them could not be generated."""

    def extent(self, index: int) -> Extent:
        """Of a choice, after `start`."""

    def write(self, attempt: Attempt) -> Deltas:
        """Clean deltas, of which the last has a `finish`. Closing it cancels the backend's work."""


class Generator(Protocol):
    """One model on its backends."""

    @property
    def name(self) -> str:
        """Empty until a backend has answered, unless the settings give one."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def is_connecting(self) -> bool:
        """Whether it is still too early to say if its backends answer."""

    @property
    def places(self) -> int | None:
        """How many backend calls its replicas can run at once. None if nothing says."""

    def prepare(self, request: Request, caller: Caller, meter: UsageMeter) -> Generation:
        """Refuses what the model cannot do. It does no I/O, and may be run in a thread."""

    def vectorizer(self, task: Task) -> Vectorizer:
        """Raises unless the model can embed, or rerank, and is ready to."""

    async def watch(self, found: Callable[[], None]) -> NoReturn:
        """Keeps in touch with the backends until cancelled. Calls `found` for each new model."""

    def close(self, successor: "Generator | None" = None) -> None:
        """Closes the idle connections, unless a successor has taken them over."""
