"""The stage that lets another model answer when this one's backends cannot."""

from contextlib import aclosing

from msgspec.structs import replace

from gateway.core.errors import BackendFault, GatewayError
from gateway.core.events import Deltas
from gateway.core.garbage import detached
from gateway.core.request import Request
from gateway.pipeline.collecting import collect
from gateway.pipeline.job import Job, ServedModel, Stage
from gateway.telemetry.metrics import Metrics


class FallBack:
    def __init__(self, next_stage: Stage[Job], metrics: Metrics) -> None:
        self._next = next_stage
        self._metrics = metrics

    def __call__(self, job: Job) -> Deltas:
        fallback = job.model.fallback
        if fallback and job.caller.may_fall_back and _suits_any_model(job.request):
            return self._either(job, fallback)
        return self._next(job)

    async def _either(self, job: Job, fallback: ServedModel) -> Deltas:
        started = False
        try:
            async with aclosing(self._next(job)) as deltas:
                if not job.request.stream:  # it can start again up to the very end
                    for delta in await collect(deltas):
                        yield delta
                async for delta in deltas:
                    started = True
                    yield delta
            return
        except BackendFault as error:
            if started:
                raise
            fault = detached(error)
        async with aclosing(self._instead(job, fallback, fault)) as deltas:
            async for delta in deltas:
                yield delta

    async def _instead(self, job: Job, fallback: ServedModel, fault: BackendFault) -> Deltas:
        self._metrics.retries(job.model.name, "fallback").inc()
        job.report.fell_back, job.report.cache = True, None
        uncached = replace(job, model=fallback, caller=replace(job.caller, cache="bypass"))
        try:
            async with aclosing(self._next(uncached)) as deltas:
                async for delta in deltas:
                    yield delta
        except GatewayError as error:
            if not first_fault_says_more(fault, error):
                raise
            job.report.fell_back, job.report.model = False, job.model.name
            raise fault from None


def first_fault_says_more(fault: BackendFault, error: GatewayError) -> bool:
    """What only the fallback refuses is not the caller's mistake, and a busy model is not down."""
    return error.status == 400 or (fault.code == "overloaded" and isinstance(error, BackendFault))


def _suits_any_model(request: Request) -> bool:
    """Token ids and adapters mean something else to another model."""
    ids = isinstance(request.input, tuple) and any(isinstance(one, list) for one in request.input)
    return not (ids or request.sampling.get("logit_bias") or request.adapter)
