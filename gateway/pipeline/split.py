"""One name for several models, which share its conversations by weight."""

import math
from dataclasses import dataclass
from hashlib import blake2b

from gateway.config.settings import ModelOptions
from gateway.core.request import Chat, Request
from gateway.pipeline.job import ServedModel

_ENDS = 16 * 1024  # of a long opening, so much is hashed at each end


@dataclass(eq=False, frozen=True, slots=True)
class Split:
    options: ModelOptions
    weights: dict[ServedModel, float]

    @property
    def name(self) -> str:
        return self.options.name or ""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.options.aliases)

    @property
    def sides(self) -> list[ServedModel]:
        """Those that get any requests."""
        return [model for model, weight in self.weights.items() if weight]

    def side(self, request: Request | None) -> ServedModel:
        if request is None or _has_token_ids(request):  # ids come from the tokenizing routes
            return max(self.weights, key=lambda model: (self.weights[model], model.name))
        return self.drawn(self.sides, *_conversation(request))

    def drawn(self, sides: list[ServedModel], opening: str, user: str = "") -> ServedModel:
        """Weighted rendezvous hashing: each side draws a lot, and its weight scales that.

        A draw depends only on the conversation and the side's name. So every gateway agrees, and
        a new weight for one side moves conversations only to it, or only from it.
        """
        text = f"{user[:_ENDS]}\0{opening[:_ENDS]}{opening[_ENDS:][-_ENDS:]}"
        conversation = blake2b(text.encode(errors="replace"), digest_size=16).digest()
        return min(sides, key=lambda one: _draw(conversation, one.name) / self.weights[one])


def _has_token_ids(request: Request) -> bool:
    ids = isinstance(request.input, tuple) and any(isinstance(one, list) for one in request.input)
    return ids or bool(request.sampling.get("logit_bias"))


def _conversation(request: Request) -> tuple[str, str]:
    """What all its turns share. A system prompt may not be: it can hold the time, or documents."""
    if isinstance(request.input, Chat):
        messages = request.input.messages
        first = next((one for one in messages if one.role == "user"), None)
        opening = (first or messages[0]).text if messages else ""
    else:  # a raw prompt does not show where its first turn ended
        opening = "" if request.user else str(request.input[0])
    return opening, request.user or ""


def _draw(conversation: bytes, side: str) -> float:
    """Exponentially distributed, so that the least of draw / weight wins in proportion."""
    number = int.from_bytes(blake2b(conversation + side.encode(), digest_size=6).digest())
    return -math.log((number + 0.5) / 2**48)
