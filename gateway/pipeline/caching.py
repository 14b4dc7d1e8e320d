"""The stage that answers from the cache, or from an identical request that is in flight."""

import asyncio
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from gateway.cache.entry import dump_entry, load_entry
from gateway.cache.stores import Store
from gateway.core.errors import BrokenOff, GatewayError
from gateway.core.events import Delta, Deltas
from gateway.core.garbage import drop_frames
from gateway.pipeline import footprint
from gateway.pipeline.collecting import collect
from gateway.pipeline.flight import Flight
from gateway.pipeline.job import Plan, Stage
from gateway.resources.threads import in_thread
from gateway.telemetry.metrics import Metrics

_INLINE_BYTES = 64 * 1024


class Cache:
    def __init__(self, next_stage: Stage[Plan], store: Store, metrics: Metrics) -> None:
        self._next = next_stage
        self._store = store
        self._metrics = metrics
        self._flights: dict[str, Flight] = {}
        self._pumps: set[asyncio.Task[None]] = set()

    def __call__(self, plan: Plan) -> Deltas:
        if plan.cache_key is None:
            plan.job.report.cache, plan.shortcut = "bypass", plan.job.shortcut
            return self._next(plan)
        return self._answer(plan, plan.cache_key)

    async def _answer(self, plan: Plan, key: str) -> Deltas:
        job = plan.job
        reuses = job.caller.cache == "use"
        if reuses and not self._joinable(key, job.request.stream):
            stored = await self._store.get(key)
            if stored and (choices := await _loaded(stored, plan)):
                job.report.cache = "hit"
                for choice in choices:
                    yield choice
                return
        # A flight may have started while the store was read.
        flight = self._joinable(key, job.request.stream) if reuses else None
        if flight:
            deltas = self._join(flight, plan, key)
        else:
            deltas = self._launch(plan, key).read(job.shortcut)
        try:
            async for delta in deltas:
                yield delta
        finally:
            await deltas.aclose()

    def _joinable(self, key: str, streamed_only: bool) -> Flight | None:
        """A stream does not join an unstreamed request, whose text all comes at the end."""
        flight = self._flights.get(key)
        return flight if flight and flight.open and (flight.streamed or not streamed_only) else None

    def _join(self, flight: Flight, plan: Plan, key: str) -> Deltas:
        request, report = plan.job.request, plan.job.report
        report.cache, report.meter = "shared", flight.meter
        if flight.streamed and (request.format or request.tools) and not request.stream:
            return self._follow_stream(flight, plan, key)
        return flight.read(plan.job.shortcut)

    def _launch(self, plan: Plan, key: str) -> Flight:
        job = plan.job
        job.report.cache, job.report.meter = "miss", plan.meter
        max_bytes, ttl = job.settings.cache_entry_bytes, job.model.options.cache_ttl
        flight = self._flights[key] = Flight(job.request.stream, max_bytes, plan.meter, job.holding)

        async def store(choices: list[Delta]) -> None:
            entry = dump_entry(choices)
            if len(entry) <= max_bytes and job.caller.calls.vouch(partial(self._retract, key)):
                await self._store.set(key, entry, ttl)

        def landed(pump: asyncio.Task[None]) -> None:
            flight.land()
            self._pumps.discard(pump)
            if self._flights.get(key) is flight:
                del self._flights[key]

        shortcut = flight.pass_on if job.shortcut else None
        pump = flight.start(self._next(replace(plan, shortcut=shortcut)), store)
        self._pumps.add(pump)
        pump.add_done_callback(landed)
        return flight

    def _retract(self, key: str) -> None:
        """The replica has turned out to serve other weights than the key says."""
        task = asyncio.create_task(self._store.set(key, b"", 0.001))  # an empty entry is a miss
        self._pumps.add(task)
        task.add_done_callback(self._pumps.discard)

    async def _follow_stream(self, flight: Flight, plan: Plan, key: str) -> Deltas:
        """A stream cannot take back a broken format, but this caller has seen nothing yet."""
        try:
            answer = await _read_all(flight)
        except GatewayError as error:
            resample = error.code == "format_violation" and not plan.generation.sampling.greedy
            if not (resample or isinstance(error, BrokenOff)):
                raise
            drop_frames(error)
            answer = await _read_all(self._second_flight(plan, key, resample))
        for delta in answer:
            yield delta

    def _second_flight(self, plan: Plan, key: str, resample: bool) -> Flight:
        if resample:
            self._metrics.repairs(plan.job.model.name, "format_retried").inc()
        flight = self._joinable(key, streamed_only=False)
        if flight and not flight.streamed:  # another follower was first
            plan.job.report.meter = flight.meter
            return flight
        return self._launch(replace(plan, first_attempt=int(resample)), key)


async def _loaded(stored: bytes, plan: Plan) -> list[Delta] | None:
    job = plan.job
    job.holding.add(footprint.of_cache_entry(len(stored), job.request))
    if len(stored) > _INLINE_BYTES:
        job.holding.reserve(len(stored))  # for the reply
        job.holding.is_accepted = True
        return await in_thread(load_entry, stored, job.request.choices)
    return load_entry(stored, job.request.choices)


async def _read_all(flight: Flight) -> list[Delta]:
    async with aclosing(flight.read()) as deltas:
        return await collect(deltas)
