"""Vectors and scores in the cache's store, one entry for each input."""

import hashlib
import struct
from collections.abc import Sequence

import orjson

from gateway.cache.key import ANSWERS
from gateway.core.checkpoint import checkpoint
from gateway.core.vectors import Batch, Result

_HEAD = struct.Struct("<4sI")  # a mark of the format, and the input's tokens
_MARK = b"vec1"


def vector_keys(request: Batch, model: str, caller: str) -> list[str]:
    """Named like answers, so that a flush takes them too. `model` is its fingerprint."""
    shared = [request.task, model, caller, request.query, request.dimensions, request.has_ids]
    opening, keys = hashlib.sha256(orjson.dumps(shared)), []
    for one in request.inputs:
        checkpoint()
        digest = opening.copy()
        digest.update(one.encode() if isinstance(one, str) else _id_bytes(one))
        keys.append(ANSWERS + digest.hexdigest())
    return keys


def _id_bytes(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def dump_result(result: Result) -> bytes:
    return _HEAD.pack(_MARK, result.tokens) + result.value


def load_result(entry: bytes | None) -> Result | None:
    if not entry or len(entry) <= _HEAD.size or not entry.startswith(_MARK):
        return None
    return Result(entry[_HEAD.size :], _HEAD.unpack_from(entry)[1])
