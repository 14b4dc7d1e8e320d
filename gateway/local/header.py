"""Tells from a GGUF file's header whether its model generates, embeds or reranks.

The `gguf` package's reader takes seconds over a vocabulary, which every start would wait for.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gateway.core.errors import SetupError

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_POOLINGS = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
_LONGEST_KEPT = 256  # bytes of a string


@dataclass(frozen=True, slots=True)
class Pooled:
    pooling: str
    length: int | None


def pooling_of(gguf: Path) -> Pooled | None:
    """None if the model generates, or if the file is damaged: llama.cpp says that best."""
    try:
        with gguf.open("rb") as file:
            fields, tensors = _header(file)
    except (struct.error, LookupError, OverflowError, ValueError, OSError, RecursionError):
        return None
    architecture = fields.get("general.architecture")
    ranks = not tensors.isdisjoint({"cls.weight", "cls.output.weight"})
    pooling = _POOLINGS.get(fields.get(f"{architecture}.pooling_type", 0), "rank" * ranks)
    has_types = fields.get("tokenizer.ggml.token_type_count", 0) > 1
    if pooling == "rank" and architecture == "bert" and has_types:
        raise SetupError(
            f"{gguf.name!r} is a reranker with token types, which llama.cpp ignores, so its scores "
            "would be wrong. Name the model's own repository or folder, with safetensors."
        )
    return Pooled(pooling, fields.get(f"{architecture}.context_length")) if pooling else None


def _header(file: BinaryIO) -> tuple[dict[str, Any], set[str]]:
    """The fields, without their arrays, and the names of the tensors."""
    _, _, tensor_count, field_count = struct.unpack("<4sIQQ", file.read(24))
    fields = {_string(file): _value(file, _number(file, "I")) for _ in range(field_count)}
    tensors = set()
    for _ in range(tensor_count):
        tensors.add(_string(file))
        file.seek(8 * _number(file, "I") + 12, 1)  # its shape, type and place
    return fields, tensors


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return _string(file)
    if kind != _ARRAY:
        return _number(file, _NUMBERS[kind])
    kind, count = _number(file, "I"), _number(file, "Q")
    if kind in _NUMBERS:
        file.seek(count * struct.calcsize(f"<{_NUMBERS[kind]}"), 1)
    else:
        for _ in range(count):
            _value(file, kind)
    return None


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(f"<{code}")))[0]


def _string(file: BinaryIO) -> str:
    size = _number(file, "Q")
    if size <= _LONGEST_KEPT:
        return file.read(size).decode(errors="replace")
    file.seek(size, 1)
    return ""
