"""A history as templates take it, and the pairing of its results with their calls."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.core.request import Json

Turns = list[Json]
Rewrite = Callable[[Turns], Turns]

SYSTEM_ROLES = ("system", "developer")
THOUGHT_FIELDS = ("thinking", "reasoning_content")


def say(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def is_blank(text: str) -> bool:
    return not text or text.isspace()  # `strip` would copy it


def no_result(call: Json) -> Json:
    return {"role": "tool", "content": "(no result)", "tool_call_id": call["id"]}


def leading_systems(turns: Turns) -> int:
    others = (place for place, turn in enumerate(turns) if turn["role"] not in SYSTEM_ROLES)
    return next(others, len(turns))


def with_instruction(turns: Turns, text: str) -> Turns:
    """The text ends the first system turn, or is one."""
    first, *rest = turns
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{text}".lstrip()}, *rest]
    return [say("system", text), *turns]


def exchanges(turns: Turns) -> list[tuple[Json, Turns]]:
    """Each turn of a paired history, with the results of its calls. An orphan stands alone."""
    groups: list[tuple[Json, Turns]] = []
    unanswered = 0
    for turn in turns:
        if unanswered and turn["role"] == "tool":
            groups[-1][1].append(turn)
            unanswered -= 1
        else:
            groups.append((turn, []))
            unanswered = len(turn.get("tool_calls", ()))
    return groups


def with_ids(turn: Json, results: Turns, ids: list[str]) -> Turns:
    """An exchange whose calls and results have these ids."""
    calls = [call | {"id": id} for call, id in zip(turn["tool_calls"], ids, strict=True)]
    answers = [result | {"tool_call_id": id} for result, id in zip(results, ids, strict=False)]
    return [turn | {"tool_calls": calls}, *answers]


@dataclass(slots=True)
class _Exchange:
    turn: Json
    results: dict[int, Json] = field(default_factory=dict)  # by the place of the call
    unclaimed: Turns = field(default_factory=list)  # they follow the turn, and name no open call

    def in_order(self, number: int) -> Turns:
        calls = self.turn.get("tool_calls")
        if not calls:
            return [self.turn, *self.unclaimed]
        # Some clients send no ids, and some make up their own. Then only the order tells.
        by_order, orphans = not self.results, []
        free = deque(place for place in range(len(calls)) if place not in self.results)
        for result in self.unclaimed:
            if free and (by_order or not result.get("tool_call_id")):
                self.results[free.popleft()] = result
            else:
                orphans.append(result)
        # Most templates pair by position, so no result may move up into another call's place.
        count = len(calls) if orphans else max(self.results, default=-1) + 1
        results = [self.results.get(place) or no_result(calls[place]) for place in range(count)]
        ids = [call["id"] for call in calls]
        if len(set(ids)) < len(ids):
            ids = [f"call_{number}_{place}" for place in range(len(ids))]
        return with_ids(self.turn, results, ids) + orphans


def _is_paired(turns: Turns) -> bool:
    """As most histories are: each call has an id of its own, and its result comes next."""
    awaited: list[str] = []  # the last comes first
    for turn in turns:
        if turn["role"] == "tool":
            if "tool_calls" in turn or not awaited or turn.get("tool_call_id") != awaited.pop():
                return False
        elif awaited:
            return False
        elif "tool_calls" in turn:
            for call in reversed(turn["tool_calls"]):
                awaited.append(call["id"])
            if len(awaited) > 1 and len(set(awaited)) < len(awaited):
                return False
    return True


def paired(turns: Turns) -> Turns:
    """Each turn with calls is followed by their results, in the order of the calls."""
    if _is_paired(turns):
        return turns
    groups: list[_Exchange] = []
    open_calls: dict[str, deque[tuple[_Exchange, int]]] = {}  # an id means its latest turn's
    for turn in turns:
        if turn["role"] == "tool" and (waiting := open_calls.get(turn.get("tool_call_id", ""))):
            exchange, place = waiting.popleft()
            exchange.results[place] = turn
        elif turn["role"] == "tool" and groups:
            groups[-1].unclaimed.append(turn)
        else:
            groups.append(_Exchange(turn))
            calls = [*enumerate(turn.get("tool_calls", ()))]
            open_calls |= {call["id"]: deque() for _, call in calls if call["id"]}
            for place, call in calls:
                if call["id"]:
                    open_calls[call["id"]].append((groups[-1], place))
    return [turn for number, group in enumerate(groups) for turn in group.in_order(number)]
