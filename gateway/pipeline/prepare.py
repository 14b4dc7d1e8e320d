"""The stage that has a job's generator accept it, and works out its cache key."""

from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from gateway.cache.key import cache_key
from gateway.core.errors import BackendFault
from gateway.core.events import Deltas
from gateway.core.garbage import drop_frames
from gateway.core.generator import Generation
from gateway.core.usage import UsageMeter
from gateway.pipeline.breadth import refuse_too_broad
from gateway.pipeline.contract import contract_for
from gateway.pipeline.job import Job, Plan, Stage
from gateway.resources.threads import judge_in_thread


class Prepare:
    def __init__(self, next_stage: Stage[Plan]) -> None:
        self._next = next_stage

    def __call__(self, job: Job) -> Deltas:
        job.report.model = job.model.name
        if job.request.choices > 1:
            refuse_too_broad(job)
        plan = _quick_plan(job)
        return (
            self._next(plan) if plan and not plan.generation.may_adjust else self._slow(job, plan)
        )

    async def _slow(self, job: Job, plan: Plan | None) -> Deltas:
        plan = plan or await judge_in_thread(_slow_plan, job)
        if plan.generation.may_adjust:
            await _adjust(plan)
        async with aclosing(self._next(plan)) as deltas:
            async for delta in deltas:
                yield delta


async def _adjust(plan: Plan) -> None:
    """This comes before the cache, so that a hit names what was adjusted too."""
    try:
        await plan.generation.adjust()
    except BackendFault as error:  # the backend was to count, and a stored answer needs none
        drop_frames(error)
    plan.job.report.adjusted = plan.generation.adjusted


def _quick_plan(job: Job) -> Plan | None:
    if job.caller.large_body or job.caller.trace is not None:  # a trace must not be begun twice
        return None
    return job.model.planning.attempt(job.holding.held, partial(_plan, job))


def _slow_plan(job: Job) -> Plan:
    """Schemas that are past their budget are refused before the work on the prompt."""
    contract = contract_for(job.request)
    plan = job.model.planning.measured(job.holding.held, partial(_plan, job))
    return replace(plan, contract=contract)


def _plan(job: Job) -> Plan:
    caller, report = job.caller, job.report
    meter = report.meter = UsageMeter(job.request.n)
    generation = job.model.generator.prepare(job.request, caller, meter)
    report.ignored, report.sampling = generation.ignored, generation.sampling
    report.adjusted = generation.adjusted
    if caller.trace is not None:
        caller.trace.cache_key = None if report.fell_back else _key(job, generation)
    return Plan(job, generation, meter, None if caller.cache == "bypass" else _key(job, generation))


def _key(job: Job, generation: Generation) -> str | None:
    """None if the model's policy keeps the answer out of the cache."""
    policy, sampling = job.model.options.cache, generation.sampling
    if policy == "off" or (policy != "all" and sampling.seed is None and not sampling.greedy):
        return None
    model, version = generation.fingerprint, job.model.options.cache_version
    if version is not None:
        model = f"{model}/{version}"
    return cache_key(job.request, generation.prompts, model, job.caller.name)
