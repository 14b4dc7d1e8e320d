"""A history as OpenAI's own chat route takes it. That is the strictest, and all others copy it."""

import hashlib
from collections.abc import Sequence

import orjson

from gateway.core.checkpoint import checkpoint
from gateway.core.messages import Image, Message
from gateway.core.request import Json
from gateway.raw.fitting.turns import exchanges, no_result, paired, with_ids
from gateway.raw.history import template_messages
from gateway.raw.images.slots import SLOT, Slotter

_LONGEST_ID = 40


def chat_turns(messages: Sequence[Message]) -> tuple[list[Json], list[Image]]:
    """The turns, in whose texts each image is still a slot, and the images."""
    slotter = Slotter(images_first=False, in_results=False)
    turns: list[Json] = []
    for turn, results in exchanges(paired(template_messages(slotter.as_text(messages)))):
        checkpoint()
        if calls := turn.get("tool_calls"):
            ids = [_id(call["id"], len(turns) + place) for place, call in enumerate(calls)]
            results += map(no_result, calls[len(results) :])
            turns += map(_turn, with_ids(turn, results, ids))
        elif turn["role"] == "tool":  # of no call, which would be refused
            turns.append({"role": "user", "content": f"A tool's result:\n{turn['content']}"})
        else:
            turns.append(_turn(turn))
    return turns, slotter.images


def with_images(turns: list[Json], images: Sequence[Image]) -> list[Json]:
    return [_in_parts(turn, images) if turn["role"] == "user" else turn for turn in turns]


def _id(given: str, number: int) -> str:
    if 0 < len(given) <= _LONGEST_ID:
        return given
    return f"call_{hashlib.sha256(f'{number} {given}'.encode()).hexdigest()[:24]}"


def _turn(given: Json) -> Json:
    """Earlier reasoning and unknown fields are left out, since many servers refuse them."""
    role = "system" if given["role"] == "developer" else given["role"]
    turn = {"role": role, "content": given["content"]}
    if role == "tool":
        return turn | {"tool_call_id": given["tool_call_id"]}
    if given.get("name"):
        turn["name"] = given["name"]
    if calls := given.get("tool_calls"):
        turn |= {"content": given["content"] or None, "tool_calls": [*map(_call, calls)]}
    return turn


def _call(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    return call | {"function": call["function"] | {"arguments": text}}


def _in_parts(turn: Json, images: Sequence[Image]) -> Json:
    pieces = SLOT.split(turn["content"])
    if len(pieces) == 1:
        return turn
    parts = [
        {"type": "image_url", "image_url": {"url": images[int(piece)].url}}
        if place % 2
        else {"type": "text", "text": piece}
        for place, piece in enumerate(pieces)
        if piece
    ]
    return turn | {"content": parts}
