"""Refuses, before any work, a request whose choices together ask for more than it could be given.

An answer may end before its token limit, so the verdicts are lenient. What they let through is
still counted as it grows.
"""

from gateway.core.errors import GatewayError, invalid
from gateway.core.request import Chat, RawPrompt
from gateway.pipeline import footprint
from gateway.pipeline.job import Job
from gateway.resources.memory import mebibytes

_LONGEST_LIKELY = 4096  # tokens; a higher limit is a ceiling that few answers reach
_MOST_MINUTES = 10  # of its key's tokens


def refuse_too_broad(job: Job) -> None:
    """For a request with several choices."""
    if job.request.echo:
        _refuse_long_echoes(job)
    if job.request.max_tokens:
        _refuse_long_answers(job, min(job.request.max_tokens, _LONGEST_LIKELY))


def _refuse_long_echoes(job: Job) -> None:
    """Every choice repeats its prompt. The copies may add up to one more request body."""
    request, most = job.request, job.settings.max_body_bytes
    prompts = () if isinstance(request.input, Chat) else request.input
    copies = (request.n - 1) * sum(map(_characters, prompts))
    if copies > most:
        raise invalid(
            "echo",
            f"echo with n of {request.n} would repeat {mebibytes(copies)} of prompts, and "
            f"{mebibytes(most)} are allowed. Lower n, or leave out echo.",
        )


def _refuse_long_answers(job: Job, length: int) -> None:
    request = job.request
    tokens, asked = request.choices * length, f"{request.choices} choices of {length} tokens"
    # One answer is let through however small the limit, and so its tokens are left out here.
    if job.tab is not None and tokens - length > _MOST_MINUTES * job.tab.per_minute:
        raise GatewayError(
            "rate_limit_exceeded",
            f"This key may use {job.tab.per_minute} tokens per minute, and {asked} are far more. "
            "Ask for fewer choices, or lower the token limit.",
        )
    size, room = tokens * footprint.of_token(request), job.holding.room
    if job.keeps_answer and size > room:
        raise GatewayError(
            "request_too_large",
            f"{asked} would take {mebibytes(size)} of memory, and {mebibytes(room)} are allowed. "
            "Ask for fewer choices, tokens or logprobs, stream, or raise max_memory_bytes.",
        )


def _characters(prompt: RawPrompt) -> int:
    return len(prompt) * (1 if isinstance(prompt, str) else footprint.CHARACTERS_PER_ID)
