"""Counts a grammar against its key, where compiling it stalls the backend for everyone."""

import hashlib

import orjson

from gateway.core.request import Format, Json
from gateway.raw.prepared import Prepared
from gateway.resources.threads import in_thread


async def charge_compile(
    prepared: Prepared, format: Format, constraint: Json | None, midway: bool = False
) -> None:
    """A grammar for the rest of an answer, which comes `midway`, counts as much as the whole."""
    limit, profile = prepared.caller.compiles, prepared.profile
    if limit and (seconds := await in_thread(profile.dialect.stall_seconds, format)):
        digest = hashlib.sha256(orjson.dumps([profile.name, constraint])).digest()
        limit.charge(digest, seconds, midway)
