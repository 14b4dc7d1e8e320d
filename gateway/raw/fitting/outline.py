"""A history without its texts, ids and names. Most turns of a conversation have the same one."""

from gateway.core.request import Json
from gateway.raw.fitting.turns import THOUGHT_FIELDS, Turns, is_blank

_THOUGHTS = (*THOUGHT_FIELDS, "reasoning")
_SHORT_ID = 5  # characters. A longer id has room for the number of any call


def outline(turns: Turns, known_words: frozenset[str]) -> Turns:
    """Ids keep their lengths, and equal ones stay equal. So do the names within one turn's calls.

    A template may treat a function in its own way, so a name stays if it is in `known_words`.
    """
    outlined: Turns = []
    ids: dict[str, str] = {}
    names: dict[str, str] = {}
    for turn in turns:
        outlined.append(turn := turn.copy())
        turn["content"] = turn["content"][:1] if is_blank(turn["content"]) else "x"
        if "tool_calls" in turn:
            names = {}
            turn["tool_calls"] = [_call(one, ids, names, known_words) for one in turn["tool_calls"]]
        if turn["role"] == "tool":
            if turn.get("tool_call_id") in ids:
                turn["tool_call_id"] = ids[turn["tool_call_id"]]
            if turn.get("name") in names:
                turn["name"] = names[turn["name"]]
        for field in _THOUGHTS:
            if turn.get(field):
                turn[field] = "thought"
    return outlined


def _call(call: Json, ids: dict[str, str], names: dict[str, str], known: frozenset[str]) -> Json:
    id, name = call["id"], call["function"]["name"]
    if id not in ids:
        ids[id] = str(len(ids)).zfill(len(id)) if len(id) > _SHORT_ID else id
    if name not in names:
        names[name] = name if name.partition(".")[0] in known else f"function_{len(names)}"
    arguments = "" if isinstance(call["function"]["arguments"], str) else {}
    return call | {"id": ids[id], "function": {"name": names[name], "arguments": arguments}}
