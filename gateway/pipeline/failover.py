"""Runs a call on a replica, and on another when that fails. Only this stage retries faults."""

import asyncio
import random
from array import array
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import TypeVar

from msgspec.structs import replace

from gateway import telemetry
from gateway.core.errors import BackendFault, BrokenOff, Unreachable, backend_error, drop_frames
from gateway.core.events import Step, Steps, Token
from gateway.core.request import Call, Prompt, Sampling
from gateway.dialects.base import Dialect, Fetch
from gateway.models.model import Model
from gateway.models.profile import Profile
from gateway.models.prompt import Encoder
from gateway.pipeline.job import Job
from gateway.upstream.replica import Replica, identify

T = TypeVar("T")

_BACKOFF_SECONDS = 0.1
_LONGEST_WAIT = 2.0  # a longer Retry-After is the caller's to honour


class Attempts:
    """Chooses the replica for each attempt at one call, and decides when to give up."""

    def __init__(
        self,
        model: Model,
        profile: Profile,
        affinity: bytes,
        deadline: float,
        tried: Sequence[Replica] = (),
    ) -> None:
        self._model = model
        self._pick = partial(model.pool.pick, identify(profile.dialect), affinity)
        self._deadline = deadline
        self._tried = list(tried)
        self._spent = 0
        self.replica = self._pick(tried)
        model.retry_budget.earn()

    def blame(self, fault: BackendFault, midway: bool) -> None:
        # An answer that outlasts its deadline may only be long, or slowly read.
        if not (midway and monotonic() >= self._deadline):
            self.replica.note(fault)

    async def retry(self, fault: BackendFault, midway: bool = False) -> bool:
        """Count the fault against its replica. True if `replica` is now the one to try."""
        model, failed = self._model, self.replica
        self.blame(fault, midway)
        self._tried.append(failed)
        allowed = max(1, model.options.retries) if midway else model.options.retries
        if not allowed or monotonic() >= self._deadline:
            return False
        self.replica = self._pick(self._tried)
        fresh = self.replica.problem is None and self.replica not in self._tried
        # A request that reached no replica cannot be what broke it, so it may try them all.
        self._spent += not (fresh and isinstance(fault, Unreachable))
        if self._spent > allowed:
            return False
        if self.replica is failed and (midway or fault.code == "backend_timeout"):
            return False
        # Leaving a dead replica for a live one adds no load. Every other retry does.
        if not (fresh and self.replica.available) or fault.code == "overloaded":
            asked = 0 if fresh else fault.retry_after or 0
            if asked > _LONGEST_WAIT or not model.retry_budget.spend():
                return False
            backoff = min(_LONGEST_WAIT, _BACKOFF_SECONDS * 2**self._spent)
            await asyncio.sleep(asked + random.uniform(0, backoff))
        telemetry.retries(model.name, "failover" if midway else "retry").inc()
        return True


class Transcript:
    """The answer so far, kept compactly in case another call has to continue it."""

    def __init__(self) -> None:
        self.count = 0
        self.text = bytearray()
        self.ids: array[int] | None = array("I")
        self.partial: list[Token] = []

    def add(self, step: Step) -> None:
        """Holds back the leading bytes of a character: a continuation would write them again."""
        if self.partial:
            step.tokens, self.partial = self.partial + step.tokens, []
        tokens = step.tokens
        while tokens and not (step.end or tokens[-1].text or tokens[-1].special):
            if tokens[-1].logprob is None:
                break
            self.partial.insert(0, tokens.pop())
        for token in tokens:
            self.count += token.span
            self.text += token.text.encode()
            if token.id is None or token.span != 1:
                self.ids = None
            elif self.ids is not None:
                self.ids.append(token.id)


async def generate(job: Job, call: Call, affinity: bytes, deadline: float) -> Steps:
    """The steps of one whole answer, from however many backend calls it takes."""
    attempts = Attempts(job.model, job.profile, affinity, deadline, job.broke_off)
    transcript = Transcript()
    current: Call | None = call
    while current is not None:
        replica, fault = attempts.replica, None
        steps = job.origin.send(replica, current, job.origin.forward, deadline, None)
        try:
            async with aclosing(steps):
                async for step in steps:
                    if current is not call:
                        step.prompt_tokens = None  # it counts the answer so far as prompt
                    # The stop may have been inside a thought. If so, the reader will ask for more.
                    doubtful = step.end == "stop" and current.stops and not call.constraint
                    if doubtful:
                        step.end = None
                    if call.stream or not step.end:
                        transcript.add(step)
                    if step.end:
                        replica.breaker.succeeded()
                    yield step
                    if step.end:
                        return
                    if doubtful:
                        if not any(stop.encode() in transcript.text for stop in call.stops):
                            yield Step([], "stop")
                            return
                        call = replace(call, stops=(), stream=True)
                        break
        except BackendFault as error:
            fault = error
            drop_frames(fault)
        except GeneratorExit:  # the gateway ended the answer itself
            replica.breaker.succeeded()
            raise
        if fault and not transcript.count:
            transcript.partial = []
            if not await attempts.retry(fault):
                raise fault
        elif call.constraint or (fault and not job.model.options.failover):
            # A grammar cannot be resumed: the next call would start it from the beginning.
            if fault:
                attempts.blame(fault, midway=True)
                job.broke_off += (replica,)
            raise _broken_off(fault or backend_error("stopped before the token limit"))
        elif fault and not await attempts.retry(fault, midway=True):
            raise _broken_off(fault)
        else:
            current = await _continuation(job, call, transcript, fault)
    yield Step([], "length")


def _broken_off(fault: BackendFault) -> BrokenOff:
    return BrokenOff(fault.code, fault.message, fault.detail, fault.retry_after)


async def _continuation(
    job: Job, call: Call, transcript: Transcript, fault: BackendFault | None
) -> Call | None:
    """The call that writes the rest of the answer, or None if there is no room for more."""
    profile = job.profile
    transcript.partial = []
    left = None if call.max_tokens is None else call.max_tokens - transcript.count
    if left is not None and left <= 0:
        return None
    encoder = Encoder(profile, partial(consult, job.model))
    prompt = await encoder.continued(call.prompt, transcript.text.decode(), transcript.ids)
    if prompt.tokens and profile.max_input and prompt.tokens > profile.max_input:
        if fault:
            raise _broken_off(fault)
        return None
    if left and prompt.tokens and profile.context:
        left = min(left, profile.context - prompt.tokens)
    return replace(call, prompt=prompt, max_tokens=left, prefill=False)


async def consult(model: Model, question: Callable[[Dialect, Fetch], Awaitable[T]]) -> T:
    """A side call, such as tokenizing, with the same retries as a generation."""
    deadline = monotonic() + model.options.total_timeout
    attempts = Attempts(model, model.ready(), random.randbytes(4), deadline)
    while True:
        try:
            return await attempts.replica.consult(question)
        except BackendFault as fault:
            if not await attempts.retry(fault):
                raise


async def count_by_generating(job: Job, prompt: Prompt) -> int:
    """The prompt's length on a backend that tells it only at the end of an answer."""
    prefill = job.profile.dialect.can.prompt_logprobs  # TGI before 1.4 has no other count
    call = Call(prompt, Sampling(temperature=0), 1, prefill=prefill)
    deadline = monotonic() + job.model.options.total_timeout
    async with aclosing(generate(job, call, job.affinity(0), deadline)) as steps:
        async for step in steps:
            if step.prompt_tokens:
                return step.prompt_tokens
    raise backend_error("does not count prompt tokens; start the gateway with --tokenizer")
