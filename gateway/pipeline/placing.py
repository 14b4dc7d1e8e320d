"""The stage that has each attempt wait for one of the model's places, and hold it."""

import asyncio
from time import monotonic

from msgspec.structs import replace

from gateway.access.fair import Place, Share
from gateway.core.errors import BackendFault, GatewayError
from gateway.core.events import Deltas
from gateway.pipeline.job import ChoiceJob, ServedModel, Stage
from gateway.telemetry.metrics import Metrics

_UNREAD = "This stream was not read while others waited for the model. Read it faster."


async def wait_for_place(
    model: ServedModel, share: Share, patience: float, metrics: Metrics
) -> Place:
    model.places.keep_looking(lambda: model.generator.places)
    try:
        with metrics.calls_waiting(model.name).track_inprogress():
            async with asyncio.timeout(patience):
                return await model.places.wait(share)
    except TimeoutError:
        message = f"The model was busy with other requests for {patience:.3g} s. Try again."
        raise BackendFault("backend_timeout", message, "no place came free") from None


class TakePlace:
    def __init__(self, next_stage: Stage[ChoiceJob], metrics: Metrics) -> None:
        self._next = next_stage
        self._metrics = metrics

    def __call__(self, choice: ChoiceJob) -> Deltas:
        size = choice.plan.job.model.generator.places
        return self._next(choice) if size is None else self._placed(choice, size)

    async def _placed(self, choice: ChoiceJob, size: int) -> Deltas:
        job = choice.plan.job
        places = job.model.places
        places.size = size
        share = places.arrive(job.caller.name, job.caller.priority)
        place = places.take(share)
        if place is None:
            since = monotonic()
            place = await self._wait(choice, share, since)
            choice = replace(choice, attempt=replace(choice.attempt, waited=monotonic() - since))
        stay = _Stay(choice, place, self._next, self._metrics)
        places.tenants.add(stay)
        try:
            async for delta in stay.deltas:
                if delta.finish:
                    stay.leave(finished=True)  # the backend is done, however slow the client
                stay.unread = not delta.finish
                yield delta
                stay.unread = False
                if stay.eviction is not None:
                    raise GatewayError("overloaded", _UNREAD, retry_after=1)
        finally:
            places.tenants.discard(stay)
            await (stay.eviction or stay.close())

    async def _wait(self, choice: ChoiceJob, share: Share, since: float) -> Place:
        plan = choice.plan
        job, model = plan.job, plan.job.model
        patience = choice.attempt.deadline - since
        if job.request.stream:
            patience = min(patience, model.options.first_token_timeout)
        try:
            return await wait_for_place(model, share, patience, self._metrics)
        finally:
            # Choices wait side by side, so the time that they share counts once.
            now = monotonic()
            job.report.queued += now - max(since, plan.waited_until)
            plan.waited_until = now


class _Stay:
    """One attempt in one place, of which it is the `Tenant`."""

    __slots__ = (
        "_in_use",
        "_place",
        "_places",
        "_tally",
        "_usage",
        "_used_before",
        "deltas",
        "eviction",
        "stalls",
        "unread",
    )

    def __init__(
        self, choice: ChoiceJob, place: Place, generate: Stage[ChoiceJob], metrics: Metrics
    ) -> None:
        model = choice.plan.job.model
        self._in_use = metrics.places_in_use(model.name)
        self._tally = metrics.tally
        self._tally.add(self._in_use, 1)
        self._places = model.places
        self._place: Place | None = place
        self._usage = choice.plan.meter.running(choice.attempt.index)
        self._used_before = self._usage.completion_tokens  # by attempts that were rejected
        self.deltas = generate(choice)
        self.eviction: asyncio.Task[None] | None = None
        self.unread, self.stalls = False, 0

    def leave(self, finished: bool) -> None:
        if self._place is not None:
            self._places.leave(self._place, self._usage.total_tokens - self._used_before, finished)
            self._place = None
            self._tally.add(self._in_use, -1)

    def evict(self) -> None:
        """Its reader is away, so another task has to end the backend's call."""
        self.eviction = asyncio.create_task(self.close())

    async def close(self) -> None:
        try:
            await self.deltas.aclose()
        finally:
            self.leave(finished=False)
