"""How many bytes the parts of a request take in memory, and whether its reply could ever fit.

The figures are for CPython's objects. The abuse benchmark holds them against the real process.
"""

import math
import sys

from gateway.core.errors import invalid
from gateway.core.generator import Extent
from gateway.core.request import Chat, Request
from gateway.pipeline.contract import Contract
from gateway.pipeline.job import ChoiceJob, Plan
from gateway.resources.memory import mebibytes

_CALL = 16 * 1024  # a connection, the cleaner and the frames of the stages
_CHOICE = 1024  # its deltas and its count, once it has finished
_WORKER = 5 * 1024  # a task that runs choices, even while it waits for a place
_TOKEN = 32  # its text and id in the transcript, and in the answer
_SCORED_TOKEN = 200  # an object of its own
CHARACTERS_PER_ID = 8


def of_prompts(plan: Plan) -> int:
    """Raw prompts are part of the body, and were counted with it."""
    request = plan.job.request
    if not (isinstance(request.input, Chat) or request.suffix):
        return 0
    size = sum(map(sys.getsizeof, plan.generation.prompts))
    for image in request.images:  # each is a copy of what the body holds
        size += len(image.base64)
    return size


def of_contract(contract: Contract | None) -> int:
    return contract.held_bytes if contract else 0


def of_choices(plan: Plan) -> int:
    """Before any is generated."""
    request = plan.job.request
    if (count := request.choices) == 1:
        return CHARACTERS_PER_ID * plan.generation.extent(0).ids
    workers = min(count, plan.job.model.options.parallel_choices)
    ids = sum([plan.generation.extent(index).ids for index in range(0, count, request.n)])
    return CHARACTERS_PER_ID * ids + _CHOICE * count + _WORKER * workers


def of_call(extent: Extent) -> int:
    """Each call has its own copy of the prompt, as JSON."""
    return _CALL + 2 * (CHARACTERS_PER_ID * extent.ids or extent.characters)


def of_token(request: Request) -> int:
    return _TOKEN if request.logprobs is None else _SCORED_TOKEN * (1 + request.logprobs)


def most_kept(choice: ChoiceJob) -> float:
    """How many bytes of a choice stay in memory. A stream may be forgotten as it is sent."""
    job = choice.plan.job
    if job.keeps_answer or choice.contract or job.request.logprobs is None:
        return math.inf  # the text is always kept, in case another call has to continue it
    return job.settings.cache_entry_bytes / job.request.choices if choice.plan.cache_key else 0


def of_prompt_in_reply(request: Request, extent: Extent) -> int:
    return 0 if request.prefill == "no" else extent.prompt_tokens * of_token(request)


def of_cache_entry(size: int, request: Request) -> int:
    """As it was stored, and as objects."""
    return size * (2 if request.logprobs is None else 4)


def refuse_too_many_scores(plan: Plan) -> None:
    """Unlike the length of an answer, that of the scored prompts is known in advance."""
    request, room = plan.job.request, plan.job.holding.room
    extents = map(plan.generation.extent, range(request.choices))
    size = sum([of_prompt_in_reply(request, extent) for extent in extents])
    if 2 * size > room:  # as objects, and again as the reply's bytes
        raise invalid(
            "echo" if request.echo else "decoder_input_details",
            f"Scoring these prompts would take {mebibytes(2 * size)} of memory, and "
            f"{mebibytes(room)} are allowed. Send fewer at once, or lower n or logprobs.",
        )
