"""From a job to a result for each input: the fallback, and then the cache."""

from msgspec.structs import replace

from gateway.cache.stores import Store
from gateway.core.errors import BackendFault, GatewayError, backend_error
from gateway.core.garbage import detached
from gateway.core.vectors import BadInput, Result, Vectorizer
from gateway.pipeline.fallback import first_fault_says_more
from gateway.pipeline.job import ServedModel
from gateway.pipeline.vectors.caching import Entries
from gateway.pipeline.vectors.fetching import Fetching
from gateway.pipeline.vectors.job import VectorJob
from gateway.pipeline.vectors.standing_in import may_stand_in
from gateway.telemetry.metrics import Metrics

_RESULT_BYTES = 400  # the objects around each value, and its key


async def answer(job: VectorJob, store: Store, metrics: Metrics) -> list[Result]:
    """The results in order. All are one model's, which the report names."""
    model, fallback = job.model, job.model.fallback
    try:
        return await _from_model(job, store, metrics)
    except BackendFault as error:
        if not (fallback and job.caller.may_fall_back):
            raise
        if not may_stand_in(fallback, model, job.request):
            raise
        fault = detached(error)
    return await _from_fallback(job, fallback, fault, store, metrics)


async def _from_fallback(
    job: VectorJob, fallback: ServedModel, fault: BackendFault, store: Store, metrics: Metrics
) -> list[Result]:
    metrics.retries(job.model.name, "fallback").inc()
    job.report.fell_back = True
    uncached = replace(job, model=fallback, caller=replace(job.caller, cache="bypass"))
    try:
        return await _from_model(uncached, store, metrics)
    except GatewayError as error:
        if not first_fault_says_more(fault, error):
            raise
    job.report.fell_back, job.report.model = False, job.model.name
    raise detached(fault)


async def _from_model(job: VectorJob, store: Store, metrics: Metrics) -> list[Result]:
    request = job.request
    job.report.model = job.model.name
    vectorizer = job.model.generator.vectorizer(request.task)
    vectorizer.accept(request)
    if request.dimensions and not vectorizer.shortens:  # so one entry serves every length
        job = replace(job, request=replace(request, dimensions=None))
    # All its memory is taken before any work, so that it is not refused midway.
    holding, count = job.holding, len(request.inputs)
    for_a_call = vectorizer.call_bytes(job.request)
    holding.add(_RESULT_BYTES * count + for_a_call)
    holding.reserve(vectorizer.value_bytes(job.request) * count)
    holding.is_accepted = True
    try:
        return await _through_cache(job, vectorizer, store, metrics)
    finally:
        holding.put_aside(for_a_call)  # for the reply


async def _through_cache(
    job: VectorJob, vectorizer: Vectorizer, store: Store, metrics: Metrics
) -> list[Result]:
    entries = Entries(job, vectorizer, store)
    keys = await entries.make_keys()
    found = await entries.read()
    # An input that is repeated is sent once, and named by its first place.
    missing: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key not in found:
            missing.setdefault(key, index)
    job.report.cache = "bypass" if entries.are_off else "miss" if missing else "hit"
    if missing:
        found |= await _fetch(job, vectorizer, missing, entries, metrics)
    results = [found[key] for key in keys]
    if len({len(one.value) for one in results}) > 1:
        raise backend_error("sent vectors of different lengths")
    return results


async def _fetch(
    job: VectorJob,
    vectorizer: Vectorizer,
    missing: dict[str, int],
    entries: Entries,
    metrics: Metrics,
) -> dict[str, Result]:
    request, indexes = job.request, list(missing.values())
    wanted = replace(request, inputs=[request.inputs[index] for index in indexes])
    try:
        return await Fetching(job, vectorizer, wanted, list(missing), entries, metrics).run()
    except BadInput as error:
        param = f"{request.field}[{indexes[error.index or 0]}]"
        subject = f"{param} with the query" if request.task == "rerank" else param
        raise GatewayError(error.code, f"{subject} {error.message}", param) from None
