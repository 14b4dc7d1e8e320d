"""A record of all that the pipeline did for one request, kept only when it is to be explained."""

from asyncio import current_task
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.core.errors import GatewayError
from gateway.core.events import Cause, Steps, Token
from gateway.core.request import BackendCall, Json
from gateway.raw.output.cleaner import Cleaner
from gateway.raw.output.splitter import Splitter
from gateway.upstream.replica import Replica, Send, Witness

if TYPE_CHECKING:
    from gateway.pipeline.job import Job


@dataclass(slots=True)
class Attempt:
    """One try at one choice. Retries and failover can give it several backend calls."""

    number: int
    choice: int
    job: "Job"
    cleaner: Cleaner
    splitter: Splitter | None
    tokens: list[Token] = field(default_factory=list)
    breach: str | None = None  # why it failed the format check


@dataclass(slots=True)
class Sent:
    attempt: Attempt | None  # None for a call that only counts the prompt
    path: str = ""
    payload: Json = field(default_factory=dict)
    tokens: int = 0
    end: Cause | None = None
    error: GatewayError | None = None


class Trace:
    def __init__(self, send: Send) -> None:
        self.jobs: list[Job] = []  # a second one is the fallback's
        self.attempts: list[Attempt] = []
        self.calls: list[Sent] = []
        self._send = send
        self._running: dict[object, Attempt] = {}  # by task, since choices run side by side

    async def attempt(
        self, steps: Steps, job: "Job", choice: int, cleaner: Cleaner, splitter: Splitter | None
    ) -> Steps:
        """Passes the steps on. The cleaner marks on their tokens what it removes."""
        task = current_task()
        attempt = Attempt(len(self.attempts) + 1, choice, job, cleaner, splitter)
        self.attempts.append(attempt)
        self._running[task] = attempt
        try:
            async with aclosing(steps):
                async for step in steps:
                    attempt.tokens += step.tokens
                    yield step
        finally:
            del self._running[task]

    def reject(self, choice: int, breach: str) -> None:
        next(one for one in reversed(self.attempts) if one.choice == choice).breach = breach

    async def send(
        self, replica: Replica, call: BackendCall, headers: bytes, deadline: float, _: Witness | None
    ) -> Steps:
        sent = Sent(self._running.get(current_task()))
        self.calls.append(sent)

        def witness(path: str, payload: Json) -> None:
            sent.path, sent.payload = path, payload

        try:
            async with aclosing(self._send(replica, call, headers, deadline, witness)) as steps:
                async for step in steps:
                    sent.tokens += sum(token.span for token in step.tokens)
                    sent.end = step.end
                    yield step
        except GatewayError as error:
            sent.error = error
            raise
