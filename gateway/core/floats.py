"""Vectors as packed bytes: little-endian float32, which is also what OpenAI's base64 holds.

As Python floats they would take eight times the memory, and most are never looked at one by one.
A score is one little-endian float64.
"""

import math
import struct
from collections.abc import Sequence
from operator import mul

FLOAT_BYTES = 4
SCORE = struct.Struct("<d")

# One model gives above 0.9999 on different engines and at 8 bits. Its fine-tunes give far less.
_SAME_COSINE = 0.999


def width(vector: bytes) -> int:
    return len(vector) // FLOAT_BYTES


def pack(numbers: Sequence[float]) -> bytes:
    return struct.Struct(f"<{len(numbers)}f").pack(*numbers)


def unpack(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{width(vector)}f", vector)


def flaw(vector: bytes) -> str | None:
    """What makes it useless, if anything. The top byte of each number is enough to tell.

    That holds the sign and seven of the exponent's eight bits. So a number above 1e38 counts as
    infinite, and one below 1e-38 as zero.
    """
    tops = vector[FLOAT_BYTES - 1 :: FLOAT_BYTES]
    if 0x7F in tops or 0xFF in tops:
        return "a vector with NaN or infinite values"
    return None if tops.lstrip(b"\x00\x80") else "a vector of zeros"


def is_score(value: bytes) -> bool:
    return len(value) == SCORE.size and math.isfinite(SCORE.unpack(value)[0])


def shortened(vector: bytes, dimensions: int) -> bytes:
    """Its first numbers, scaled to length 1, as OpenAI defines `dimensions`."""
    numbers = unpack(vector[: FLOAT_BYTES * dimensions])
    length = math.hypot(*numbers) or 1.0
    return pack([number / length for number in numbers])


def are_alike(one: bytes | None, other: bytes | None) -> bool:
    """Whether two models' vectors for the same text could be kept in one index."""
    if not (one and other) or len(one) != len(other):
        return False
    first, second = unpack(one), unpack(other)
    longer = max(math.hypot(*first), math.hypot(*second))  # so the lengths must agree too
    product: float = sum(map(mul, first, second))
    return product >= _SAME_COSINE * longer**2
