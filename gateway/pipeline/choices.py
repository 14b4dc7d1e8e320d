"""The stage that runs a request's choices side by side, and refuses a wholly empty answer."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from time import monotonic

from gateway.core.errors import GatewayError
from gateway.core.events import Delta, Deltas, fold
from gateway.core.garbage import detached
from gateway.core.generator import Attempt
from gateway.core.messages import Reasoning
from gateway.pipeline import footprint
from gateway.pipeline.contract import contract_for, needs_compiling
from gateway.pipeline.job import ChoiceJob, Plan, Stage
from gateway.resources.threads import judge_in_thread


class Choices:
    def __init__(self, next_stage: Stage[ChoiceJob]) -> None:
        self._next = next_stage

    async def __call__(self, plan: Plan) -> Deltas:
        request, options = plan.job.request, plan.job.model.options
        contract = plan.contract
        if contract is None and (request.format or request.tools):
            is_slow = needs_compiling(request)
            contract = (
                await judge_in_thread(contract_for, request) if is_slow else contract_for(request)
            )
            plan.job.holding.add(footprint.of_contract(contract))
        await plan.generation.start(contract.grammar if contract else None)
        plan.job.holding.add(footprint.of_choices(plan))
        if request.prefill != "no":
            footprint.refuse_too_many_scores(plan)
        plan.job.holding.is_accepted = True

        count = request.choices
        # The merging of choices needs to see every delta, and so does a tab.
        shortcut = None if count > 1 or plan.job.tab else plan.shortcut

        def choice(index: int) -> Deltas:
            attempt = Attempt(index, monotonic() + options.total_timeout, shortcut=shortcut)
            return self._next(ChoiceJob(plan, contract, attempt))

        deltas = choice(0) if count == 1 else _merged(choice, count, options.parallel_choices)
        opening = _Opening()
        try:
            async for delta in deltas:
                if opening.is_over:
                    yield delta
                    continue
                for released in opening.add(delta):
                    yield released
        finally:
            await deltas.aclose()
        if not opening.is_over:
            for delta in opening.empty_answer(allowed=options.on_empty == "allow"):
                yield delta


class _Opening:
    """Holds deltas back until one shows that the answer is not empty. Only thoughts pass earlier.

    That keeps a stream's status open, so that an early failure is a real 4xx or 5xx.
    """

    def __init__(self) -> None:
        self.is_over = False
        self._held: list[Delta] = []

    def add(self, delta: Delta) -> list[Delta]:
        """The deltas that may now be sent."""
        held = self._held
        held.append(delta)
        if _answers(delta):
            self.is_over, self._held = True, []
            return held
        if delta.parts and not delta.finish:  # a thought
            self._held = [one for one in held if one.index != delta.index]
            return fold([one for one in held if one.index == delta.index])
        return []

    def empty_answer(self, allowed: bool) -> list[Delta]:
        if not allowed:
            raise GatewayError(
                "empty_output",
                "The model ended its answer without any text. Change the prompt, raise the "
                "temperature or the token limit, or set on_empty: allow for this model.",
            )
        for delta in self._held:
            if delta.finish:
                delta.finish.cacheable = False
        return self._held


def _answers(delta: Delta) -> bool:
    if delta.finish and not delta.finish.empty:
        return True
    return any(type(part) is not Reasoning for part in delta.parts)


async def _merged(choice: Callable[[int], Deltas], count: int, at_once: int) -> Deltas:
    """The first failure ends them all."""
    queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(at_once)
    waiting = iter(range(count))

    async def work() -> None:
        try:
            for index in waiting:
                async with aclosing(choice(index)) as deltas:
                    async for delta in deltas:
                        await queue.put(delta)
        except Exception as error:  # raised again by the reader
            await queue.put(detached(error) if isinstance(error, GatewayError) else error)

    workers = [asyncio.create_task(work()) for _ in range(min(count, at_once))]
    try:
        while count:
            delta = await queue.get()
            if isinstance(delta, Exception):
                raise delta
            count -= delta.finish is not None
            yield delta
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
