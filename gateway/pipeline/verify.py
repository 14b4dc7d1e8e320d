"""Checks a finished choice against its format, and tries again while nothing has been sent."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from gateway import telemetry
from gateway.core.errors import BrokenOff, GatewayError
from gateway.core.events import Delta, Deltas, fold
from gateway.core.request import Call
from gateway.grammar import Check
from gateway.pipeline.clean import cleaned
from gateway.pipeline.job import Job

ATTEMPTS = 3
_INLINE_CHARACTERS = 2048


async def verified(job: Job, call: Call, index: int, deadline: float, check: Check) -> Deltas:
    attempt, restarts = job.first_attempt, job.model.options.retries
    while True:
        sampling = job.sampling.branch(index % job.request.n, attempt)
        parts: list[Delta] = []
        sent = 0
        try:
            choice = cleaned(job, replace(call, sampling=sampling), index, deadline)
            async with aclosing(choice) as deltas:
                async for delta in deltas:
                    parts.append(delta)
                    if job.request.stream and delta.text and not delta.finish:
                        yield fold(parts[sent:])[0]
                        sent = len(parts)
        except BrokenOff:
            # A grammar cannot be continued, but an answer that nobody has seen can start again.
            if sent or not restarts:
                raise
            restarts -= 1
            continue
        problem = await _judge(fold(parts)[0], check)
        if problem is None:
            yield fold(parts[sent:])[0]
            return
        attempt += 1
        if sent or job.sampling.greedy or attempt >= ATTEMPTS:
            raise _violation(job, parts[-1], problem)
        telemetry.repairs(job.profile.name, "format_retried").inc()


async def _judge(answer: Delta, check: Check) -> str | None:
    assert answer.finish
    if len(answer.text) > _INLINE_CHARACTERS:
        return await asyncio.to_thread(_problem, answer, check)
    return _problem(answer, check)


def _problem(answer: Delta, check: Check) -> str | None:
    assert answer.finish
    cut = answer.finish.cause == "length"
    if cut and not check.complete(answer.text):
        answer.finish.cacheable = False  # at best the beginning of a valid answer
    return check.problem(answer.text, cut)


def _violation(job: Job, last: Delta, problem: str) -> GatewayError:
    assert job.request.format and last.finish
    advice = {
        "length": "Raise the token limit, or use a format that has to end.",
        "stop": "A stop sequence cut it; remove that stop.",
        "eos": "Ask for the format in the prompt too, or simplify it.",
    }[last.finish.cause]
    param = job.request.format.param
    message = f"The answer does not fit {param}: {problem.rstrip('.')}. {advice}"
    return GatewayError("format_violation", message, param)
