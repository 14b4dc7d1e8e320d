"""A simulated inference engine: continuous batching, chunked prefill, and a finite prefix cache.

Its costs are an assumption, about those of an 8B model on one GPU. Never fit them to a policy.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

STEP_SECONDS = 0.020  # a step writes one token of each running answer, and reads some of a prompt
ANSWER_SECONDS = 0.0005  # more, for each running answer
PROMPT_TOKEN_SECONDS = 1 / 8000  # more, for each uncached token that it reads
CHUNK_TOKENS = 2048  # the most that one step reads
BLOCK_TOKENS = 64
CACHE_TOKENS = 128 * 1024


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """An event loop, or virtual time."""

    def time(self) -> float: ...

    def call_at(self, when: float, callback: Callable[[], object], /) -> Timer: ...


def blocks_of(ids: Sequence[int]) -> list[int]:
    blocks, block = [], 0
    for end in range(BLOCK_TOKENS, len(ids) + 1, BLOCK_TOKENS):
        blocks.append(block := hash((block, *ids[end - BLOCK_TOKENS : end])))
    return blocks


@dataclass(eq=False)
class Call:
    prompt_tokens: int
    answer_tokens: int
    blocks: Sequence[int]  # of the prompt and its answer
    on_first_token: Callable[["Call"], object]
    on_end: Callable[["Call"], object]
    cached_tokens: int = 0
    unread: int | None = None  # None until its turn comes


class Engine:
    """Prompts are read in the order of their arrival. The least recently used block is evicted."""

    def __init__(self, clock: Clock) -> None:
        self.waiting: deque[Call] = deque()
        self.running: list[tuple[int, int, Call]] = []  # a heap, by the step at which each ends
        self._clock = clock
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._order = count()
        self._timer: Timer | None = None
        self._done = 0  # steps
        # Steps that read nothing are all alike, so one timer stands for a run of them.
        self._began, self._steps, self._step_seconds = 0.0, 0, 0.0

    def submit(self, call: Call) -> None:
        self.waiting.append(call)
        now = self._clock.time()
        if self._timer is None:
            self._begin_steps(now)
        elif (steps := 1 + math.floor((now - self._began) / self._step_seconds)) < self._steps:
            self._timer.cancel()
            self._end_after(max(1, steps))

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _begin_steps(self, now: float) -> None:
        read = self._read_prompts()
        self._began = now
        self._step_seconds = STEP_SECONDS + ANSWER_SECONDS * len(self.running)
        self._step_seconds += PROMPT_TOKEN_SECONDS * read
        self._end_after(1 if read else self.running[0][0] - self._done)

    def _end_after(self, steps: int) -> None:
        self._steps = steps
        self._timer = self._clock.call_at(self._began + steps * self._step_seconds, self._end_steps)

    def _read_prompts(self) -> int:
        room = CHUNK_TOKENS
        for call in self.waiting:
            if call.unread is None:
                # The last token is always computed, as it gives the answer's first.
                blocks = call.blocks[: (call.prompt_tokens - 1) // BLOCK_TOKENS]
                hits = next((n for n, one in enumerate(blocks) if one not in self._cache), None)
                call.cached_tokens = BLOCK_TOKENS * (len(blocks) if hits is None else hits)
                call.unread = call.prompt_tokens - call.cached_tokens
                self._keep(blocks)
            read = min(room, call.unread)
            call.unread -= read
            if not (room := room - read):
                break
        return CHUNK_TOKENS - room

    def _end_steps(self) -> None:
        self._done += self._steps
        while self.waiting and self.waiting[0].unread == 0:
            call = self.waiting.popleft()
            ending = (self._done + call.answer_tokens - 1, next(self._order), call)
            heapq.heappush(self.running, ending)
            call.on_first_token(call)
        while self.running and self.running[0][0] <= self._done:
            *_, call = heapq.heappop(self.running)
            self._keep(call.blocks)
            call.on_end(call)
        self._timer = None
        if self.waiting or self.running:
            self._begin_steps(self._began + self._steps * self._step_seconds)

    def _keep(self, blocks: Sequence[int]) -> None:
        cache = self._cache
        for block in reversed(blocks):  # so a prefix is evicted from its end
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > CACHE_TOKENS // BLOCK_TOKENS:
            cache.popitem(last=False)
