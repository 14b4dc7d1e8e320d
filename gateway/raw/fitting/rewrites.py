"""Ways to say the same history in another shape. None loses or reorders a text.

Each takes time in proportion to the history, and looks at no text except to see if it is empty.
"""

from itertools import groupby

from gateway.core.request import Json
from gateway.raw.fitting.turns import (
    SYSTEM_ROLES,
    THOUGHT_FIELDS,
    Turns,
    exchanges,
    is_blank,
    leading_systems,
    no_result,
    say,
    with_ids,
)
from gateway.raw.model.sandbox import json_text

_GO_ON = say("user", "Continue.")
_AGREED = say("assistant", "OK.")


def call_in_words(function: Json) -> str:
    return f"<tool_call>\n{json_text(function)}\n</tool_call>"


def _result_in_words(result: Json) -> Json:
    return say("user", f"<tool_response>\n{result['content']}\n</tool_response>")


def _system_in_words(turn: Json) -> str:
    return f"[System message]\n{turn['content']}"


def _joined(turns: Turns) -> Json:
    """One turn with the first one's role and fields, and the texts of all."""
    if len(turns) == 1:
        return turns[0]
    return turns[0] | {"content": "\n\n".join([one["content"] for one in turns if one["content"]])}


def _is_answer(turn: Json) -> bool:
    return turn["role"] == "assistant" and "tool_calls" not in turn


def tools_in_words(turns: Turns) -> Turns:
    """Calls become assistant text and results one user turn, so that roles still alternate."""
    fitted: Turns = []
    runs: dict[int, list[str]] = {}  # the texts that join in the turn at each place
    after_result = False
    for turn in turns:
        is_result = turn["role"] == "tool"
        if is_result:
            turn = _result_in_words(turn)
        if "tool_calls" in turn:
            fitted.append(_calls_in_words(turn))
        elif after_result and turn["role"] == "user":
            runs.setdefault(len(fitted) - 1, [fitted[-1]["content"]]).append(turn["content"])
        else:
            fitted.append(turn)
        after_result = is_result
    for place, texts in runs.items():
        fitted[place] = fitted[place] | {"content": "\n".join(texts)}
    return fitted


def _calls_in_words(turn: Json) -> Json:
    turn = turn.copy()
    texts = [turn["content"]] if turn["content"] else []
    for call in turn.pop("tool_calls"):
        texts.append(call_in_words(call["function"]))
    turn["content"] = "\n".join(texts)
    return turn


def as_transcript(turns: Turns) -> Turns:
    """One user turn, which any template takes."""
    return [say("user", "\n\n".join([f"{turn['role']}: {turn['content']}" for turn in turns]))]


def as_transcript_and_answer(turns: Turns) -> Turns:
    if len(turns) > 1 and _is_answer(turns[-1]):  # which may be there to be continued
        return [*as_transcript(turns[:-1]), turns[-1]]
    return as_transcript(turns)


def cut_arguments_in_an_object(turns: Turns) -> Turns:
    def whole(call: Json) -> Json:
        function = call["function"]
        if not isinstance(text := function["arguments"], str):
            return call
        return call | {"function": function | {"arguments": {"incomplete_arguments": text}}}

    return [
        turn | {"tool_calls": [*map(whole, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in turns
    ]


def orphans_in_words(turns: Turns) -> Turns:
    return [
        one
        for turn, results in exchanges(turns)
        for one in (_result_in_words(turn) if turn["role"] == "tool" else turn, *results)
    ]


def answer_every_call(turns: Turns) -> Turns:
    return [
        one
        for turn, results in exchanges(turns)
        for one in (turn, *results, *map(no_result, turn.get("tool_calls", ())[len(results) :]))
    ]


def answer_last_calls(turns: Turns) -> Turns:
    turn, results = exchanges(turns)[-1]
    return [*turns, *map(no_result, turn.get("tool_calls", ())[len(results) :])]


def text_before_calls(turns: Turns) -> Turns:
    fitted = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            fitted += [say(turn["role"], turn["content"]), turn | {"content": ""}]
        else:
            fitted.append(turn)
    return fitted


def earlier_text_before_calls(turns: Turns) -> Turns:
    """Only up to the last answer, after which the template still shows such text in its place."""
    end = max((place for place, turn in enumerate(turns) if _is_answer(turn)), default=0)
    return text_before_calls(turns[:end]) + turns[end:]


def thought_into_text(turns: Turns) -> Turns:
    def merged(turn: Json) -> Json:
        thought = turn.get(THOUGHT_FIELDS[0])
        if not ("tool_calls" in turn and turn["content"] and thought):
            return turn
        rest = {name: one for name, one in turn.items() if name not in THOUGHT_FIELDS}
        return rest | {"content": f"{thought}\n\n{turn['content']}"}

    return [*map(merged, turns)]


def thought_in_every_answer(turns: Turns) -> Turns:
    blank = dict.fromkeys(THOUGHT_FIELDS, "")
    return [blank | turn if turn["role"] == "assistant" else turn for turn in turns]


def one_call_a_turn(turns: Turns) -> Turns:
    fitted = []
    for turn, results in exchanges(turns):
        if "tool_calls" not in turn:
            fitted.append(turn)
        for place, call in enumerate(turn.get("tool_calls", ())):
            speaker = say("assistant", "") if place else turn
            fitted += [speaker | {"tool_calls": [call]}, *results[place : place + 1]]
    return fitted


def unique_ids(turns: Turns) -> Turns:
    fitted: Turns = []
    used = {""}
    for number, (turn, results) in enumerate(exchanges(turns)):
        if "tool_calls" not in turn:
            fitted.append(turn)
            continue
        given = [call["id"] for call in turn["tool_calls"]]
        ids = [f"call_{number}_{place}" if id in used else id for place, id in enumerate(given)]
        used.update(ids)
        fitted += with_ids(turn, results, ids)
    return fitted


def long_ids(turns: Turns) -> Turns:
    fitted: Turns = []
    for turn, results in exchanges(turns):
        ids = [call["id"].rjust(9, "0") for call in turn.get("tool_calls", ())]
        fitted += with_ids(turn, results, ids) if ids else [turn]
    return fitted


def named_results(turns: Turns) -> Turns:
    fitted = []
    for turn, results in exchanges(turns):
        pairs = zip(turn.get("tool_calls", ()), results, strict=False)
        fitted += [turn, *[{"name": call["function"]["name"]} | one for call, one in pairs]]
    return fitted


def _is_empty(turn: Json) -> bool:
    return is_blank(turn["content"]) and "tool_calls" not in turn


def drop_empty_turns(turns: Turns) -> Turns:
    """A user's turn and a result keep their places, since the next turn answers them."""
    kept = [turn for turn in turns if turn["role"] in ("user", "tool") or not _is_empty(turn)]
    return kept or [say("user", "")]


def fill_empty_turns(turns: Turns) -> Turns:
    return [
        turn | {"content": "(empty)"}
        if turn["role"] in ("user", "tool") and _is_empty(turn)
        else turn
        for turn in turns
    ]


def later_system_as_user(turns: Turns) -> Turns:
    start = leading_systems(turns)
    return turns[:start] + [
        say("user", _system_in_words(turn)) if turn["role"] in SYSTEM_ROLES else turn
        for turn in turns[start:]
        if turn["role"] not in SYSTEM_ROLES or turn["content"]
    ]


def later_system_into_result(turns: Turns) -> Turns:
    groups: list[Turns] = []
    for turn in turns:
        if turn["role"] in SYSTEM_ROLES and groups and groups[-1][0]["role"] == "tool":
            groups[-1].append(say("", turn["content"] and _system_in_words(turn)))
        else:
            groups.append([turn])
    return later_system_as_user([*map(_joined, groups)])


def join_leading_systems(turns: Turns) -> Turns:
    count = leading_systems(turns)
    return [_joined(turns[:count]), *turns[count:]] if count else turns


def developer_as_system(turns: Turns) -> Turns:
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]


def system_into_user(turns: Turns) -> Turns:
    if not (count := leading_systems(turns)):
        return turns
    user = turns[count : count + 1] if turns[count:] and turns[count]["role"] == "user" else []
    text = _joined(turns[: count + len(user)])["content"]
    return [(user[0] if user else say("user", "")) | {"content": text}, *turns[count + len(user) :]]


def open_with_user(turns: Turns) -> Turns:
    count = leading_systems(turns)
    if turns[count:] and turns[count]["role"] == "user":
        return turns
    return [*turns[:count], _GO_ON, *turns[count:]]


def some_user(turns: Turns) -> Turns:
    return turns if any(turn["role"] == "user" for turn in turns) else open_with_user(turns)


def end_with_user(turns: Turns) -> Turns:
    return [*turns, _GO_ON] if _is_answer(turns[-1]) else turns


def user_after_last_system(turns: Turns) -> Turns:
    return [*turns, _GO_ON] if turns[-1]["role"] in SYSTEM_ROLES else turns


def _bridged(turns: Turns, bridges: dict[tuple[str, str], Json]) -> Turns:
    """`bridges` gives the turn to put between two roles. A turn with calls has the role "calls"."""
    fitted, before = [], ""
    for turn in turns:
        role = "calls" if "tool_calls" in turn else turn["role"]
        if bridge := bridges.get((before, role)):
            fitted.append(bridge)
        fitted.append(turn)
        before = role
    return fitted


def answer_results_first(turns: Turns) -> Turns:
    return _bridged(turns, {("tool", "user"): _AGREED})


def user_between_answer_and_calls(turns: Turns) -> Turns:
    return _bridged(turns, {("assistant", "calls"): _GO_ON})


def _join_runs(turns: Turns, role: str) -> Turns:
    fitted: Turns = []
    for alike, run in groupby(turns, lambda one: one["role"] == role and "tool_calls" not in one):
        some = [*run]
        fitted += [_joined(some)] if alike else some
    return fitted


def join_users(turns: Turns) -> Turns:
    return _join_runs(turns, "user")


def join_answers(turns: Turns) -> Turns:
    return _join_runs(turns, "assistant")
