"""Checks a finished choice against its contract, and tries again while nothing has been sent."""

import asyncio
from contextlib import aclosing

from msgspec.structs import replace

from gateway import telemetry
from gateway.core.errors import BrokenOff, GatewayError
from gateway.core.events import Delta, Deltas, fold
from gateway.core.request import BackendCall, Json
from gateway.pipeline.contract import Breach, Contract
from gateway.raw.choice import cleaned
from gateway.pipeline.job import Job

ATTEMPTS = 3
_INLINE_CHARACTERS = 2048
_FOLD_EVERY = 64
_ADVICE = {
    "length": "Raise the token limit, or use a format that has to end.",
    "stop": "A stop sequence cut it; remove that stop.",
    "eos": "Ask for it in the prompt too, or simplify it.",
}


async def verified(
    job: Job, call: BackendCall, index: int, deadline: float, contract: Contract, constraint: Json | None
) -> Deltas:
    attempt, restarts = job.first_attempt, job.model.options.retries
    free = contract.open_first  # without the grammar, so that the model can still call a tool
    while True:
        sampling = job.sampling.branch(index % job.request.n, attempt)
        this_call = replace(call, sampling=sampling)
        if not free:
            facts = job.profile.dialect.facts
            this_call = replace(
                this_call, constraint=constraint, format=contract.grammar, written_for=facts
            )
        sent: list[Delta] = []
        unsent: list[Delta] = []
        try:
            async with aclosing(cleaned(job, this_call, index, deadline)) as deltas:
                async for delta in deltas:
                    unsent.append(delta)
                    news = delta.calls or (not free and (delta.text or delta.reasoning))
                    if job.request.stream and news and not delta.finish:
                        sent = fold(sent) if len(sent) > _FOLD_EVERY else sent
                        sent.append(_outgoing(unsent, calls_only=free))
                        unsent = []
                        yield sent[-1]
        except BrokenOff:
            # A grammar cannot be continued, but an answer that nobody has seen can start again.
            if sent or not restarts or not this_call.constraint:
                raise
            restarts -= 1
            continue
        (answer,) = fold(sent + unsent)
        breach = await _judge(answer, contract)
        if breach is None:
            yield _outgoing(unsent, calls_only=free and bool(answer.calls))
            return
        if job.origin.trace is not None:
            job.origin.trace.reject(index, f"{breach.param}: {breach.problem}")
        if free and not answer.calls:
            free = False
        else:
            attempt += 1
            if sent or job.sampling.greedy or attempt >= ATTEMPTS:
                raise _violation(answer, breach)
        telemetry.repairs(job.profile.name, "format_retried").inc()


def _outgoing(deltas: list[Delta], calls_only: bool) -> Delta:
    """Under a format, text beside a call is dropped: clients would parse it as the format."""
    (delta,) = fold(deltas)
    return replace(delta, text="", tokens=()) if calls_only else delta


async def _judge(answer: Delta, contract: Contract) -> Breach | None:
    if len(answer.text) + sum(len(call.arguments) for call in answer.calls) > _INLINE_CHARACTERS:
        return await asyncio.to_thread(contract.judge, answer)
    return contract.judge(answer)


def _violation(answer: Delta, breach: Breach) -> GatewayError:
    assert answer.finish
    advice = _ADVICE[answer.finish.cause]
    if answer.finish.problem and answer.finish.cause == "eos":
        advice = "Describe the tools more clearly, or force a call with tool_choice."
    message = f"The answer does not fit {breach.param}: {breach.problem.rstrip('.')}. {advice}"
    return GatewayError("format_violation", message, breach.param)
