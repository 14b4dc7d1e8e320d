"""The stages that count a request, as it grows, against the memory and its key's tokens."""

from gateway.core.events import Deltas
from gateway.pipeline import footprint
from gateway.pipeline.job import ChoiceJob, Plan, Stage

_GRAIN = 16 * 1024  # bytes; counting every token's would cost more than it tells


class WeighPrompts:
    def __init__(self, next_stage: Stage[Plan]) -> None:
        self._next = next_stage

    def __call__(self, plan: Plan) -> Deltas:
        if plan.job.request.echo:
            footprint.refuse_long_echoes(plan)
        plan.job.holding.add(footprint.of_prompts(plan))
        return self._next(plan)


class MeterAttempt:
    def __init__(self, next_stage: Stage[ChoiceJob]) -> None:
        self._next = next_stage

    async def __call__(self, choice: ChoiceJob) -> Deltas:
        plan, index = choice.plan, choice.attempt.index
        job, request = plan.job, plan.job.request
        holding, tab, extent = job.holding, job.tab, plan.generation.extent(index)
        call_bytes = footprint.of_call(extent)
        holding.add(call_bytes + footprint.of_prompt_in_reply(request, extent))
        if tab is not None:
            is_first = not (index % request.n or choice.attempt.number)  # a prompt counts once
            tab.start_call(extent.prompt_tokens if is_first else 0)
        usage = plan.meter.running(index)
        token_bytes = footprint.of_token(request)
        # Of a stream, no more is kept than the cache would take.
        keeps = job.settings.cache_entry_bytes if request.stream else float("inf")
        counted = charged = usage.completion_tokens
        deltas = self._next(choice)
        try:
            async for delta in deltas:
                count = usage.completion_tokens
                if (size := (count - counted) * token_bytes) > _GRAIN and keeps > 0:
                    holding.add(size)
                    counted, keeps = count, keeps - size
                if tab is not None:
                    tab.spend(count - charged, may_cut=not delta.finish)
                    charged = count
                yield delta
        finally:
            holding.remove(call_bytes)
            await deltas.aclose()
