"""The stage that counts a request among the model's `max_in_flight` while it is generated."""

from time import monotonic

from gateway.access.fair import Place, Share
from gateway.access.queue import model_is_full
from gateway.core.events import Deltas
from gateway.pipeline.job import Job, Plan, Stage
from gateway.telemetry.metrics import Metrics

_ROOMY = 64


class Queue:
    def __init__(self, next_stage: Stage[Plan], metrics: Metrics) -> None:
        self._next = next_stage
        self._metrics = metrics

    async def __call__(self, plan: Plan) -> Deltas:
        job, queue = plan.job, plan.job.model.queue
        deltas = self._next(plan)
        share = queue.arrive(job.caller.name, job.caller.priority)
        place = queue.take(share) or await self._wait(job, share)
        try:
            async for delta in deltas:
                yield delta
        finally:
            try:
                await deltas.aclose()
            finally:
                # Far from the limit nobody will wait, so the tokens need not be added up.
                is_roomy = queue.size - queue.held > _ROOMY
                queue.leave(place, 0 if is_roomy else plan.meter.total().total_tokens)

    async def _wait(self, job: Job, share: Share) -> Place:
        model, since = job.model, monotonic()
        try:
            with self._metrics.queued(model.name).track_inprogress():
                return await model.queue.wait_briefly(share, model.options, model_is_full)
        finally:
            job.report.queued += monotonic() - since
