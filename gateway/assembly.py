"""The one place where stages are put together. Each chain is built from the inside out."""

from typing import TYPE_CHECKING

from gateway.cache.stores import Store
from gateway.core.events import Deltas
from gateway.pipeline.caching import Cache
from gateway.pipeline.choices import Choices
from gateway.pipeline.fallback import FallBack
from gateway.pipeline.job import ChoiceJob, Job, Stage
from gateway.pipeline.metering import MeterAttempt, WeighPrompts
from gateway.pipeline.placing import TakePlace
from gateway.pipeline.prepare import Prepare
from gateway.pipeline.queueing import Queue
from gateway.pipeline.verify import Verify
from gateway.telemetry.metrics import Metrics
from gateway.upstream.sending import CallStage, RecordCalls, send

if TYPE_CHECKING:  # OpenTelemetry is loaded only when it is used
    from gateway.tracing import Tracer


def request_stages(store: Store, metrics: Metrics) -> Stage[Job]:
    """From a request to its answer."""
    one_attempt = TakePlace(MeterAttempt(_generate), metrics)
    one_choice = Verify(one_attempt, metrics)
    all_choices = Choices(one_choice)
    queued = Queue(all_choices, metrics)
    cached = Cache(queued, store, metrics)
    prepared = Prepare(WeighPrompts(cached))
    return FallBack(prepared, metrics)


def _generate(choice: ChoiceJob) -> Deltas:
    return choice.plan.generation.write(choice.attempt)


def call_stages(tracer: "Tracer | None") -> CallStage:
    """From one backend call to its raw tokens."""
    traced = tracer.around(send) if tracer else send
    return RecordCalls(traced)
