"""Writes a format's constraint, and counts it against its key if compiling stalls the backend."""

import hashlib

import orjson

from gateway.core.request import Format, Json
from gateway.grammar.budget import text_of
from gateway.raw.prepared import Prepared
from gateway.resources.threads import in_thread, judge_in_thread


async def constraint_for(prepared: Prepared, format: Format) -> Json:
    limit = prepared.caller.compiles
    model, dialect = prepared.profile.name, prepared.profile.dialect
    if not (limit and dialect.can.stalls_to_compile):
        return await in_thread(dialect.constraint, format)
    source = await judge_in_thread(lambda: _digest(model, format.regex or text_of(format)))
    limit.check(source)

    def write() -> tuple[Json, float]:
        limit.check(source)  # those that were ahead of it may have used up the rest
        return dialect.constraint(format), dialect.stall_seconds(format)

    constraint, seconds = await in_thread(write)
    limit.charge(model, source, _digest(model, constraint), seconds)
    return constraint


async def constraint_after(prepared: Prepared, format: Format, written: str) -> Json | None:
    """The grammar for the rest of an answer counts as much as that for the whole."""
    limit = prepared.caller.compiles
    model, dialect = prepared.profile.name, prepared.profile.dialect
    constraint = await in_thread(dialect.constraint_after, format, written)
    if constraint and limit and dialect.can.stalls_to_compile:
        seconds = await in_thread(dialect.stall_seconds, format)
        limit.charge(model, None, _digest(model, constraint), seconds)
    return constraint


def _digest(model: str, value: Json | str) -> bytes:
    return hashlib.sha256(orjson.dumps([model, value])).digest()
