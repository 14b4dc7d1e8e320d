"""Refuses a request whose choices together ask for far more than it could be given.

An answer may end before its token limit, so the verdicts are lenient. What they let through is
still counted as it grows.
"""

from gateway.core.errors import GatewayError
from gateway.pipeline import footprint
from gateway.pipeline.job import Job
from gateway.resources.memory import mebibytes

_LONGEST_LIKELY = 4096  # tokens; a higher limit is a ceiling that few answers reach
_MOST_MINUTES = 10  # of its key's tokens


def refuse_too_many_tokens(job: Job) -> None:
    request = job.request
    length = min(request.max_tokens or 0, _LONGEST_LIKELY)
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
