"""Tokenizes only the part of a prompt that earlier turns did not have.

A tokenizer first cuts a text at its special tokens, and then reads each piece alone. So the tokens
of a text are those before such a token, followed by those from it on. That place is a seam.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from gateway.core.checkpoint import checkpoint
from gateway.core.ids import PromptIds
from gateway.core.memo import Memo, Topic
from gateway.raw.model.guard import Guard
from gateway.raw.model.vocabulary import Vocabulary
from gateway.resources.threads import in_thread

Encode = Callable[[str], Awaitable[list[int]]]

BLOCK = 4096  # characters, at least. Each block costs a look-up, and the last is always new
_LONGEST = 2 * 1024 * 1024  # characters; a prompt is cut on the event loop
_INLINE_BYTES = 128 * 1024


def is_quick(texts: Iterable[str]) -> bool:
    """Whether these may be tokenized on the event loop."""
    return sum([len(text) * (1 if text.isascii() else 4) for text in texts]) <= _INLINE_BYTES


class Block(NamedTuple):
    text: str
    seam: str  # the token that follows it; empty for the last


class Seams:
    """Those of one model's tokenizer, which is the backend's if there is no `vocabulary`."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary
        self._seam_ids: dict[str, int | None] = {}  # of control tokens; None if one is no seam
        self._counts = Topic[int]()
        self._ids = Topic[PromptIds]()

    async def cut(self, text: str, guard: Guard, encode: Encode) -> list[Block]:
        """Texts that begin alike begin with the same blocks. A short one has no blocks."""
        blocks, start, place = [], 0, 0
        while len(text) <= _LONGEST and (control := guard.next_control(text, place + BLOCK)):
            spelling, place = control[0], control.start()
            if spelling not in self._seam_ids:
                self._seam_ids[spelling] = await self._seam_id(spelling, encode)
            if self._seam_ids[spelling] is not None:
                blocks.append(Block(text[start:place], spelling))
                start = place
        return [*blocks, Block(text[start:], "")] if blocks else []

    async def _seam_id(self, spelling: str, encode: Encode) -> int | None:
        if self._vocabulary:
            return self._vocabulary.seam_id(spelling)
        # A backend does not say whether a token takes the spaces before it, or needs a word's end.
        pieces = ["one \n ", f"{spelling} two", f"{spelling}three.\n", spelling]
        apart = [await encode(piece) for piece in pieces]
        joined = [id for ids in apart for id in ids]
        is_seam = len(apart[-1]) == 1 and await encode("".join(pieces)) == joined
        return apart[-1][0] if is_seam else None

    async def count(self, blocks: Sequence[Block], memo: Memo) -> int:
        """Cheaper than `ids`, but only with a vocabulary."""
        known, new = 0, []
        for block in blocks:
            if block.seam and (count := memo.get(self._counts, block.text)):
                known += count
            else:
                new.append(block)
        if is_quick([block.text for block in new]):
            return known + self._count_and_keep(new, memo)
        return known + await in_thread(self._count_and_keep, new, memo)

    def _count_and_keep(self, blocks: Sequence[Block], memo: Memo) -> int:
        assert self._vocabulary
        total = 0
        for block in blocks:
            checkpoint()
            total += (count := self._vocabulary.count(block.text))
            if block.seam:
                memo.put(self._counts, block.text, count)
        return total

    async def ids(self, blocks: Sequence[Block], memo: Memo, encode: Encode) -> PromptIds:
        """All that is new goes to `encode` at once, since that may be a call to the backend."""
        runs = []
        for block in blocks[:-1]:
            if (known := memo.get(self._ids, block.text)) is None:
                break
            runs.append(known)
        new = blocks[len(runs) :]
        text = "".join([block.text for block in new])
        ids = await encode(text)
        if len(text) <= _INLINE_BYTES:
            runs += self._divide_and_keep(new, text, ids, memo)
        else:
            runs += await in_thread(self._divide_and_keep, new, text, ids, memo)
        return PromptIds.joined(runs)

    def _divide_and_keep(
        self, blocks: Sequence[Block], text: str, ids: list[int], memo: Memo
    ) -> list[PromptIds]:
        """Divides the ids of the blocks' text among them, by counting the seams in both."""
        seams = {block.seam: self._seam_ids[block.seam] or 0 for block in blocks[:-1]}
        for spelling, id in seams.items():
            checkpoint()
            if text.count(spelling) != ids.count(id):
                return [PromptIds.of(ids)]
        runs, start = [], 0
        for block in blocks[:-1]:
            checkpoint()
            end = start - 1
            for _ in range(block.text.count(block.seam) + 1):
                end = ids.index(seams[block.seam], end + 1)
            runs.append(run := PromptIds.of(ids[start:end]))
            memo.put(self._ids, block.text, run)
            start = end
        return [*runs, PromptIds.of(ids[start:])]
