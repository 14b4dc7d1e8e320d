"""Replicas of one model may differ in limits and version, as in a rolling update.

Requests are prepared for what all of them can do, and each call is fitted to the one it reaches.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import fields, replace
from typing import Any

from msgspec import structs

from gateway.core.request import BackendCall
from gateway.resources.threads import in_thread
from gateway.upstream.dialects.base import Capabilities, Dialect, Facts

# Where one replica has such a need, all calls have to meet it.
_NEEDS = frozenset({"needs_limit", "whole_needs_logprobs"})


def in_common(leader: Dialect, others: Sequence[Dialect]) -> Dialect:
    """The leader, with the lowest limits and only the capabilities that the others share."""
    dialects = [leader, *others]
    facts = [dialect.facts for dialect in dialects]
    shared = copy(leader)
    shared.facts = replace(
        leader.facts,
        context=_lowest(one.context for one in facts),
        max_input=_lowest(one.max_input for one in facts),
        triggers=tuple(dict.fromkeys(trigger for one in facts for trigger in one.triggers)),
        dropped=frozenset().union(*[one.dropped for one in facts]),
    )
    least = {
        field.name: _least(field.name, [getattr(dialect.can, field.name) for dialect in dialects])
        for field in fields(Capabilities)
    }
    shared.can = Capabilities(**least)
    return shared


def _lowest(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _least(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], frozenset):
        return frozenset.intersection(*values)
    return any(values) if name in _NEEDS else _lowest(values)


async def fitted(call: BackendCall, dialect: Dialect) -> BackendCall:
    """The call as this replica takes it. It may have joined after the request was prepared."""
    facts, can = dialect.facts, dialect.can
    if call.max_tokens and call.prompt.tokens and facts.context:
        room = facts.context - call.prompt.tokens
        if 0 < room < call.max_tokens:
            call = structs.replace(call, max_tokens=room)
    if len(call.stops) > can.stops:
        call = structs.replace(call, stops=call.stops[: can.stops])
    if call.format and _differs(facts, call.written_for):
        constraint = await in_thread(dialect.constraint, call.format)
        call = structs.replace(call, constraint=constraint)
    return call


def _differs(facts: Facts, other: object) -> bool:
    """In what may decide how a constraint is written."""
    return isinstance(other, Facts) and (facts.version, facts.extra) != (other.version, other.extra)
