"""The whole pipeline: fallback, cache and sharing, admission, choices, format, cleaning."""

import asyncio
from contextlib import aclosing
from time import monotonic

from msgspec.structs import replace

from gateway import telemetry
from gateway.cache.entry import dump_entry, load_entry
from gateway.cache.key import cache_key
from gateway.cache.stores import Store
from gateway.core.errors import BackendFault, BrokenOff, GatewayError
from gateway.core.events import Delta, Deltas
from gateway.core.request import Json, Request
from gateway.raw.generator import Model
from gateway.pipeline.contract import Contract
from gateway.raw.calls import prepare_calls
from gateway.pipeline.choices import merged, until_substance
from gateway.raw.choice import cleaned
from gateway.pipeline.flight import Flight
from gateway.pipeline.job import Job, Origin, plan
from gateway.pipeline.verify import verified
from gateway.telemetry import Report


class Pipeline:
    def __init__(self, store: Store, max_entry_bytes: int) -> None:
        self._store = store
        self._max_entry_bytes = max_entry_bytes
        self._flights: dict[str, Flight] = {}
        self._pumps: set[asyncio.Task[None]] = set()

    async def answer(
        self, request: Request, origin: Origin, model: Model, report: Report
    ) -> Deltas:
        """Every choice's deltas. The report names the model before the first of them."""
        if model.fallback and origin.may_fall_back and _portable(request):
            return self._either(request, origin, model, model.fallback, report)
        return await self._source(request, origin, model, report)

    async def _either(
        self, request: Request, origin: Origin, model: Model, fallback: Model, report: Report
    ) -> Deltas:
        started = False
        try:
            async with aclosing(await self._source(request, origin, model, report)) as deltas:
                if not request.stream:  # it can start again up to the very end
                    for delta in [delta async for delta in deltas]:
                        yield delta
                async for delta in deltas:
                    started = True
                    yield delta
            return
        except BackendFault as error:
            if started:
                raise
            fault = error
        telemetry.retries(model.name, "fallback").inc()
        origin, report.fell_back = replace(origin, cache="bypass"), True
        try:
            async with aclosing(await self._source(request, origin, fallback, report)) as deltas:
                async for delta in deltas:
                    yield delta
        except GatewayError as error:
            # A request that only the fallback refuses is not the caller's mistake.
            raise (fault if error.status == 400 else error) from None

    async def _source(
        self, request: Request, origin: Origin, model: Model, report: Report
    ) -> Deltas:
        report.model = model.name
        if origin.heavy:
            job, key = await asyncio.to_thread(_plan, request, origin, model)
        else:
            job, key = _plan(request, origin, model)
        report.ignored, report.sampling = job.ignored, job.sampling
        if key is None:
            report.cache = "bypass"
            return produce(job)
        if origin.cache == "use":
            flight = self._flights.get(key)
            if not (flight and flight.open):
                stored = await self._store.get(key)
                if stored and (choices := load_entry(stored, job.request.choices)):
                    report.cache = "hit"
                    return _replay(choices)
                flight = self._flights.get(key)
            if flight and flight.open:
                report.cache = "shared"
                if flight.streamed and (request.format or request.tools) and not request.stream:
                    return self._follow_stream(flight, job, key, report)
                return flight.read()
        report.cache = "miss"
        return self._launch(job, key).read()

    def _launch(self, job: Job, key: str) -> Flight:
        flight = self._flights[key] = Flight(job.request.stream, self._max_entry_bytes)

        async def store(choices: list[Delta]) -> None:
            entry = dump_entry(choices)
            if len(entry) <= self._max_entry_bytes:
                await self._store.set(key, entry, job.model.options.cache_ttl)

        def landed(pump: asyncio.Task[None]) -> None:
            self._pumps.discard(pump)
            if self._flights.get(key) is flight:
                del self._flights[key]

        pump = flight.start(produce(job), store)
        self._pumps.add(pump)
        pump.add_done_callback(landed)
        return flight

    async def _follow_stream(self, flight: Flight, job: Job, key: str, report: Report) -> Deltas:
        """A stream cannot take back a broken format, but this caller has seen nothing yet."""
        try:
            async with aclosing(flight.read()) as deltas:
                answer = [delta async for delta in deltas]
        except GatewayError as error:
            resample = error.code == "format_violation" and not job.sampling.greedy
            if not (resample or isinstance(error, BrokenOff)):
                raise
            if resample:
                telemetry.repairs(job.profile.name, "format_retried").inc()
            again = self._flights.get(key)
            if not (again and again.open and not again.streamed):
                again = self._launch(replace(job, first_attempt=int(resample)), key)
                report.cache = "miss"
            async with aclosing(again.read()) as deltas:
                answer = [delta async for delta in deltas]
        for delta in answer:
            yield delta


def _portable(request: Request) -> bool:
    """Token ids and adapters mean something else to another model."""
    ids = isinstance(request.input, tuple) and any(isinstance(one, list) for one in request.input)
    return not (ids or request.sampling.get("logit_bias") or request.adapter)


def _plan(request: Request, origin: Origin, model: Model) -> tuple[Job, str | None]:
    """The job, and its cache key if it may be cached."""
    job = plan(request, origin, model)
    if origin.cache != "bypass":
        return job, key_of(job)
    if origin.trace is not None:
        origin.trace.jobs.append(job)
    return job, None


def key_of(job: Job) -> str | None:
    """None if the model's policy keeps the answer out of the cache."""
    policy = job.model.options.cache
    repeatable = job.sampling.greedy or job.sampling.seed is not None
    if policy == "off" or (policy != "all" and not repeatable):
        return None
    model = job.profile.fingerprint
    if job.sampling.ignore_eos or job.sampling.min_tokens:
        model += "+length"  # other entries have these fields in their payload, to no effect
    return cache_key(job.request, job.prompts, model, job.origin.caller)


async def _replay(choices: list[Delta]) -> Deltas:
    for choice in choices:
        yield choice


def _compile(job: Job) -> tuple[Contract, Json | None]:
    contract = Contract(job.request.format, job.request.tools)
    return contract, job.profile.dialect.constraint(contract.grammar) if contract.grammar else None


async def produce(job: Job) -> Deltas:
    """A fresh answer."""
    model, n = job.model, job.request.n
    await model.admission.enter(job.profile.name)
    try:
        contract, constraint = None, None
        if job.request.format or job.request.tools:
            contract, constraint = await asyncio.to_thread(_compile, job)
        calls = await prepare_calls(job)

        def choice(index: int) -> Deltas:
            call, deadline = calls[index // n], monotonic() + model.options.total_timeout
            if contract:
                return verified(job, call, index, deadline, contract, constraint)
            if index % n:
                call = replace(call, sampling=job.sampling.branch(index % n, 0))
            return cleaned(job, call, index, deadline)

        count = job.request.choices
        source = choice(0) if count == 1 else merged(choice, count, model.options.parallel_choices)
        opening = until_substance(source, allow_empty=model.options.on_empty == "allow")
        async with aclosing(source), aclosing(opening):
            async for delta in opening:
                yield delta
            async for delta in source:
                yield delta
    finally:
        model.admission.leave()
