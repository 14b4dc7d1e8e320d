"""A prompt's token ids, kept as the JSON in which a backend gets them.

A list would take several times the memory, and each turn of a conversation would write it again.
"""

from collections.abc import Iterator, Sequence

import orjson

from gateway.core import large_json


class PromptIds:
    __slots__ = ("_count", "_written")

    def __init__(self, written: bytes, count: int) -> None:
        """`written` has commas, and no brackets."""
        self._written, self._count = written, count

    @classmethod
    def of(cls, ids: list[int]) -> "PromptIds":
        return cls(large_json.dumps(ids)[1:-1], len(ids))

    @classmethod
    def joined(cls, runs: Sequence["PromptIds"]) -> "PromptIds":
        written = b",".join([run._written for run in runs if run._count])
        return cls(written, sum([run._count for run in runs]))

    def as_json(self) -> orjson.Fragment:
        return orjson.Fragment(b"[%s]" % self._written)

    def last(self, count: int) -> list[int]:
        """Without reading the others."""
        start = len(self._written)
        for _ in range(min(count, self._count)):
            start = self._written.rfind(b",", 0, start)
        return _read(self._written[start + 1 :])

    def __iter__(self) -> Iterator[int]:
        return iter(_read(self._written))

    def __len__(self) -> int:
        return self._count

    def __sizeof__(self) -> int:
        return super().__sizeof__() + self._written.__sizeof__()


def _read(written: bytes) -> list[int]:
    ids: list[int] = orjson.loads(b"[%s]" % written)
    return ids
