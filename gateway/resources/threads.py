"""Work that is too heavy for the event loop: it runs in threads, which the keys share fairly."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from time import monotonic, thread_time
from typing import TypeVar, TypeVarTuple

from gateway.core.checkpoint import Abandoned, run_until
from gateway.core.garbage import drop_frames
from gateway.resources.pulse import Pulse
from gateway.resources.turnstile import WHOLE_TURN, Turnstile

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Python runs one thread at a time, so each busy thread delays the event loop a little more.
_NEW_SEATS, _LONG_SEATS = 2, 3  # a key has them twice: to judge requests, and to work on them
_THREADS = 40
_JUDGING_WEIGHT = 1 / 16  # of the CPU that such a job has had
_LONG_SECONDS = 0.02
_SLICE_SECONDS, _JUDGING_SLICE_SECONDS = 0.003, 0.010
_PAUSE_SECONDS = 4 * _SLICE_SECONDS  # after a slice, for each job that has had less


class Lane:
    """One key's share of the CPU. Its other work waits here, and delays no other key.

    Judging a request goes before working on one, so that a busy key is refused as quickly as any.
    """

    def __init__(self, threads: ThreadPoolExecutor, pulse: Pulse) -> None:
        self.pulse = pulse
        # For what stays on the event loop.
        self.entrance, self.turnstile = Turnstile(turns_of_rest=0), Turnstile()
        self._threads = threads
        self._judging, self._working = _Seats(), _Seats()
        self.jobs: tuple[_Job, ...] = ()  # never changed in place, since threads read it

    async def run(
        self,
        work: Callable[[*Arguments], T],
        *arguments: *Arguments,
        judges: bool = False,
        outwait: bool = False,
    ) -> T:
        seats = self._judging if judges else self._working
        await seats.for_new.acquire()
        loop, job = asyncio.get_running_loop(), _Job(self, judges)
        self.jobs += (job,)
        watched = partial(run_until, job.abandoned, partial(work, *arguments), job.pace)
        result = loop.run_in_executor(self._threads, copy_context().run, watched)
        self.pulse.watch()
        timer = loop.call_later(_LONG_SECONDS, seats.note_long, job)
        result.add_done_callback(partial(self._end, job, seats, timer))
        try:
            return await asyncio.shield(result)
        finally:
            job.abandoned.set()
            if outwait and not result.done():
                await asyncio.wait([result])
            del result  # it may hold an error, whose traceback holds this frame

    def _end(
        self, job: "_Job", seats: "_Seats", timer: asyncio.TimerHandle, result: "asyncio.Future[T]"
    ) -> None:
        """When the thread is free, which may be after its request has ended."""
        timer.cancel()
        self.pulse.unwatch()
        self.jobs = tuple(one for one in self.jobs if one is not job)
        seats.leave(job)
        if isinstance(error := result.exception(), Abandoned):
            drop_frames(error)


class _Seats:
    """Work that proves long makes way for new work, so a quick job need not wait for a slow one."""

    def __init__(self) -> None:
        self.for_new = asyncio.Semaphore(_NEW_SEATS)
        self._long: set[_Job] = set()
        self._overdue: dict[_Job, None] = {}  # long too, but still in the seats for new ones

    def note_long(self, job: "_Job") -> None:
        self._overdue[job] = None
        self._make_way()

    def leave(self, job: "_Job") -> None:
        if job in self._long:
            self._long.remove(job)
            self._make_way()
        else:
            self._overdue.pop(job, None)
            self.for_new.release()

    def _make_way(self) -> None:
        if self._overdue and len(self._long) < _LONG_SEATS:
            del self._overdue[job := next(iter(self._overdue))]
            self._long.add(job)
            self.for_new.release()


class _Job:
    """Of a key's jobs, those that have had the least CPU run most."""

    def __init__(self, lane: Lane, judges: bool) -> None:
        self.abandoned = threading.Event()
        self.had = 0.0  # seconds of CPU, times its weight
        self._lane = lane
        self._weight = _JUDGING_WEIGHT if judges else 1
        self._slice_seconds = _JUDGING_SLICE_SECONDS if judges else _SLICE_SECONDS
        self._began: float | None = None  # on its thread's clock
        self._slice_ends = 0.0

    def pace(self) -> None:
        """It sleeps and does not wait, since it may hold a lock that the others need."""
        if monotonic() < self._slice_ends:
            return
        if self._began is None:
            self._began = thread_time()
        else:
            self.had = self._weight * (thread_time() - self._began)
            # Of two that are nearly level, neither pauses for the other.
            behind = sum(one.had < self.had / 2 for one in self._lane.jobs)
            self.abandoned.wait(behind * _PAUSE_SECONDS)
            self._lane.pulse.give_way()
        self._slice_ends = monotonic() + self._slice_seconds


class Workshop:
    """One gateway's threads for requests. Its other work has asyncio's own."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "gateway-work")
        self._for_probes = ThreadPoolExecutor(1, "gateway-probe")
        self._pulse = Pulse()
        self._lanes: dict[str | None, Lane] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def lane(self, key_name: str | None) -> Lane:
        """None is for probes."""
        if self._loop is not (loop := asyncio.get_running_loop()):  # as under a test client
            self._loop, self._lanes, self._pulse = loop, {}, Pulse()
        if key_name not in self._lanes:
            threads = self._for_probes if key_name is None else self._threads
            self._lanes[key_name] = Lane(threads, self._pulse)
        return self._lanes[key_name]


current_lane: ContextVar[Lane | None] = ContextVar("lane", default=None)


async def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Runs a request's work in its key's lane. Once cancelled, it ends at its next `checkpoint`."""
    if lane := current_lane.get():
        return await lane.run(work, *arguments)
    return await asyncio.to_thread(work, *arguments)


async def judge_in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """As `in_thread`, for the work that decides whether a request is refused."""
    if lane := current_lane.get():
        return await lane.run(work, *arguments, judges=True)
    return await asyncio.to_thread(work, *arguments)


async def in_thread_to_the_end(work: Callable[[], T]) -> T:
    """Once cancelled, it waits for its thread, so that the work's memory stays counted."""
    if lane := current_lane.get():
        return await lane.run(work, outwait=True)
    return await asyncio.to_thread(work)


async def take_turn(size: int = WHOLE_TURN) -> None:
    """Comes before a piece of work on the event loop, which reads about so many bytes."""
    lane = current_lane.get()
    await (lane.turnstile.enter(size) if lane else asyncio.sleep(0))


async def take_turn_to_judge(size: int) -> None:
    """As `take_turn`, for a request that has just come."""
    lane = current_lane.get()
    await (lane.entrance.enter(size) if lane else asyncio.sleep(0))
