"""The stages that count a request, as it grows, against the memory and its key's tokens."""

from contextlib import aclosing

from gateway.access.limits import Tab
from gateway.core.errors import GatewayError
from gateway.core.events import Deltas
from gateway.core.generator import Extent
from gateway.pipeline import footprint
from gateway.pipeline.job import ChoiceJob, Plan, Stage
from gateway.resources.threads import take_turn

_GRAIN = 16 * 1024  # bytes; counting every token's would cost more than it tells


class WeighPrompts:
    def __init__(self, next_stage: Stage[Plan]) -> None:
        self._next = next_stage

    def __call__(self, plan: Plan) -> Deltas:
        plan.job.holding.add(footprint.of_prompts(plan) + footprint.of_contract(plan.contract))
        return self._next(plan)


class MeterAttempt:
    def __init__(self, next_stage: Stage[ChoiceJob]) -> None:
        self._next = next_stage

    def __call__(self, choice: ChoiceJob) -> Deltas:
        extent, tab = choice.plan.generation.extent(choice.attempt.index), choice.plan.job.tab
        deltas = (
            self._next(choice) if _weigh_if_short(choice, extent) else self._weighed(choice, extent)
        )
        return deltas if tab is None else _charged(deltas, choice, extent, tab)

    async def _weighed(self, choice: ChoiceJob, extent: Extent) -> Deltas:
        plan = choice.plan
        if choice.attempt.index or choice.attempt.waited:  # many may start at the same moment
            await take_turn(0)
        request, holding = plan.job.request, plan.job.holding
        call_bytes = footprint.of_call(extent)
        holding.add(call_bytes + footprint.of_prompt_in_reply(request, extent))
        usage, token_bytes = plan.meter.running(choice.attempt.index), footprint.of_token(request)
        counted, kept = usage.completion_tokens, footprint.most_kept(choice)
        deltas = self._next(choice)
        try:
            async for delta in deltas:
                size = (usage.completion_tokens - counted) * token_bytes
                if kept > 0 and (size > _GRAIN or delta.finish):
                    size += len(delta.echo)
                    holding.add(size)
                    counted, kept = usage.completion_tokens, kept - size
                yield delta
        finally:
            holding.remove(call_bytes)
            await deltas.aclose()


def _weigh_if_short(choice: ChoiceJob, extent: Extent) -> bool:
    """A lone answer that cannot outgrow one grain is counted at once, and need not be watched."""
    job, attempt = choice.plan.job, choice.attempt
    request = job.request
    if request.max_tokens is None or request.choices > 1 or attempt.waited or attempt.number:
        return False
    most = request.max_tokens * footprint.of_token(request)
    if most > _GRAIN or request.echo or request.prefill != "no":
        return False
    job.holding.add(footprint.of_call(extent) + most)
    return True


async def _charged(deltas: Deltas, choice: ChoiceJob, extent: Extent, tab: Tab) -> Deltas:
    request, attempt = choice.plan.job.request, choice.attempt
    is_first = not (attempt.index % request.n or attempt.number)  # a prompt counts once
    # A call that scores its prompt cannot be streamed, so its tokens are not seen until its end.
    unseen = 0 if request.prefill == "no" else request.max_tokens or request.default_max_tokens or 0
    usage = choice.plan.meter.running(attempt.index)
    charged = usage.completion_tokens
    async with aclosing(deltas):
        tab.start_call(extent.prompt_tokens if is_first else 0)
        tab.deposit(unseen)
        try:
            async for delta in deltas:
                tab.deposit(-unseen)
                new, charged, unseen = usage.completion_tokens - charged, usage.completion_tokens, 0
                tab.spend(new, may_cut=not delta.finish)
                yield delta
        except GatewayError:
            tab.deposit(-unseen)
            raise
