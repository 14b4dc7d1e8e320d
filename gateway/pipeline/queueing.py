"""The stage that holds a place in the model's queue for as long as an answer is generated."""

from gateway.core.events import Deltas
from gateway.pipeline.job import Plan, Stage
from gateway.telemetry.metrics import Metrics


class Queue:
    def __init__(self, next_stage: Stage[Plan], metrics: Metrics) -> None:
        self._next = next_stage
        self._metrics = metrics

    async def __call__(self, plan: Plan) -> Deltas:
        model = plan.job.model
        deltas = self._next(plan)
        await model.queue.enter(model.options, self._metrics.queued(model.name))
        try:
            async for delta in deltas:
                yield delta
        finally:
            try:
                await deltas.aclose()
            finally:
                model.queue.leave()
