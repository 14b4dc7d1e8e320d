"""What the stages hand to each other.

Every stage is called with one value and returns a stream of deltas. It is given the next stage
when it is made, as ASGI middleware is. The value grows twice on its way down: a `Job` becomes a
`Plan`, and a `Plan` becomes a `ChoiceJob` for each choice.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import Struct

from gateway.access.limits import Tab
from gateway.access.places import Places
from gateway.access.queue import RequestQueue
from gateway.config.settings import ModelOptions, Settings
from gateway.core.caller import Caller
from gateway.core.events import Deltas, Shortcut
from gateway.core.generator import Attempt, Generation, Generator
from gateway.core.request import Request
from gateway.core.usage import UsageMeter
from gateway.pipeline.contract import Contract
from gateway.resources.inline import InlineTries
from gateway.resources.memory import Holding
from gateway.telemetry.report import Report

T = TypeVar("T")
Stage = Callable[[T], Deltas]


@dataclass(eq=False, slots=True)
class ServedModel:
    """A model under one version of the settings. Its generator and queues may outlive it."""

    options: ModelOptions
    generator: Generator
    queue: RequestQueue
    places: Places = field(default_factory=Places)
    fallback: "ServedModel | None" = None
    planning: InlineTries = field(default_factory=InlineTries)  # its template decides the cost

    @property
    def name(self) -> str:
        return self.generator.name

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.options.aliases)


class Job(Struct):
    """A request, and the model that is to answer it."""

    request: Request
    caller: Caller
    model: ServedModel
    settings: Settings
    report: Report
    holding: Holding
    tab: Tab | None = None  # for a key with a limit on tokens
    keeps_answer: bool = True  # False if its handler forgets each delta once it is sent
    shortcut: Shortcut | None = None  # to a stream's client


class Plan(Struct):
    """A job that its model's generator has accepted."""

    job: Job
    generation: Generation
    meter: UsageMeter  # where the generation counts its tokens
    cache_key: str | None  # None if the answer may not be cached
    contract: Contract | None = None  # None until it is needed, and without a format or tools
    first_attempt: int = 0  # 1 when a shared stream has used up the first try at the format
    waited_until: float = 0  # when one of its choices last got a place
    shortcut: Shortcut | None = None  # to whoever reads the stages from `Queue` on


class ChoiceJob(Struct):
    plan: Plan
    contract: Contract | None  # None when the request has neither a format nor tools
    attempt: Attempt
