"""From the values that a backend wrote to results that can be trusted."""

import math
import struct
from itertools import accumulate, pairwise
from typing import Any

from pybase64 import b64decode

from gateway.core import floats
from gateway.core.checkpoint import checkpoint
from gateway.core.errors import backend_error
from gateway.core.events import MOST
from gateway.core.vectors import BadInput, Batch, Result, not_a_number
from gateway.upstream.vectors.base import Decoded

CHARACTERS_PER_TOKEN = 4  # where no backend has counted them


def results_of(batch: Batch, decoded: Decoded, width: int | None) -> list[Result]:
    """`width` is the length that each vector must have, if that is known."""
    values, wanted = decoded.values, len(batch.inputs)
    if type(values) is not list:
        raise TypeError
    if len(values) != wanted:
        raise backend_error(f"sent {len(values)} results for {wanted} inputs")
    convert = vector_of if batch.query is None else _score_of
    packed: list[bytes] = []
    try:
        for value in values:
            packed.append(convert(value))  # so its length tells which one failed
    except BadInput as error:
        error.index = len(packed)
        raise
    if batch.query is None:
        width = width or floats.width(packed[0])
        if wrong := set(map(len, packed)) - {width * floats.FLOAT_BYTES}:
            sent = wrong.pop() // floats.FLOAT_BYTES
            raise backend_error(f"sent a vector of {sent} numbers in place of {width}")
    return list(map(Result, packed, _shares(batch, decoded.tokens)))


def vector_of(value: Any) -> bytes:
    """From base64 or a list. JSON has no NaN, so most engines write null for it."""
    if value is None:
        raise not_a_number("a null vector")
    vector = _packed(value) if type(value) is list else b64decode(value, validate=True)
    if not vector or len(vector) % floats.FLOAT_BYTES:
        raise ValueError
    if flaw := floats.flaw(vector):
        raise not_a_number(flaw)
    return vector


def _packed(numbers: list[Any]) -> bytes:
    checkpoint()
    try:
        return floats.pack(numbers)
    except (struct.error, OverflowError):
        if not set(map(type, numbers)) <= {float, int, type(None)}:
            raise TypeError from None
        raise not_a_number("a vector with NaN or infinite values") from None


def _score_of(value: Any) -> bytes:
    if type(value) not in (float, int, type(None)):
        raise TypeError
    if value is None or not math.isfinite(value):
        raise not_a_number("a score that is NaN or infinite")
    return floats.SCORE.pack(value)


def _shares(batch: Batch, tokens: Any) -> list[int]:
    """Engines count a call's tokens together. Each input is given its share of them by length."""
    query = len(batch.query or "")
    ends = [0, *accumulate([len(one) + query for one in batch.inputs])]
    size = ends[-1]
    if not tokens:
        tokens = size if batch.has_ids else math.ceil(size / CHARACTERS_PER_TOKEN)
    if not (type(tokens) is int and 0 < tokens < MOST):
        raise TypeError
    return [tokens * end // size - tokens * start // size for start, end in pairwise(ends)]
