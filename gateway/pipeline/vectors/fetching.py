"""Gets the results that the cache lacks: several calls at once, each in a place of its own."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice
from time import monotonic

from msgspec.structs import replace

from gateway.access.fair import Place, Share
from gateway.access.queue import model_is_full
from gateway.core.errors import GatewayError
from gateway.core.garbage import detached, drop_frames
from gateway.core.vectors import BadInput, Batch, Result, Vectorizer, tokens_of
from gateway.pipeline.placing import wait_for_place
from gateway.pipeline.vectors.caching import Entries
from gateway.pipeline.vectors.job import VectorJob
from gateway.telemetry.metrics import Metrics


class Fetching:
    """For one request. `keys` has the cache key of each input that is `wanted`."""

    def __init__(
        self,
        job: VectorJob,
        vectorizer: Vectorizer,
        wanted: Batch,
        keys: Sequence[str],
        entries: Entries,
        metrics: Metrics,
    ) -> None:
        self._job, self._vectorizer, self._entries = job, vectorizer, entries
        self._wanted, self._keys = wanted, keys
        self._metrics = metrics
        self._results: dict[str, Result] = {}
        self._tokens = 0
        self._waited_until = 0.0  # when one of its calls last got a place

    async def run(self) -> dict[str, Result]:
        job, queue = self._job, self._job.model.queue
        share = queue.arrive(job.caller.name, job.caller.priority)
        place = queue.take(share) or await self._wait_in_queue(share)
        try:
            calls = self._vectorizer.divide(self._wanted)
            first = await self._vectorizer.begin(self._wanted, len(calls), job.caller)
            waiting = iter(calls)
            await self._work(islice(waiting, first))
            await self._work_side_by_side(waiting, len(calls) - first)
        finally:
            queue.leave(place, self._tokens)
        return self._results

    async def _wait_in_queue(self, share: Share) -> Place:
        model, since = self._job.model, monotonic()
        try:
            with self._metrics.queued(model.name).track_inprogress():
                return await model.queue.wait_briefly(share, model.options, model_is_full)
        finally:
            self._job.report.queued += monotonic() - since

    async def _work_side_by_side(self, waiting: Iterator[range], count: int) -> None:
        """The first failure cancels the other calls."""
        most = min(count, self._job.model.options.parallel_choices)
        if most == 1:
            return await self._work(waiting)
        # The request holds the memory for one call. Where more is short, fewer run at once.
        holding, each, workers = self._job.holding, self._vectorizer.call_bytes(self._wanted), 1
        while workers < most and holding.add_if_plenty(each):
            workers += 1
        tasks = [asyncio.create_task(self._work_or_fail(waiting)) for _ in range(workers)]
        try:
            for task in asyncio.as_completed(tasks):
                if failure := await task:
                    raise detached(failure)
        finally:
            for running in tasks:
                running.cancel()
            holding.remove(each * (workers - 1))
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(outcome, asyncio.CancelledError):
                    drop_frames(outcome)
        return None

    async def _work_or_fail(self, waiting: Iterator[range]) -> GatewayError | None:
        try:
            await self._work(waiting)
        except GatewayError as error:
            return detached(error)
        return None

    async def _work(self, waiting: Iterator[range]) -> None:
        for call in waiting:
            batch = replace(self._wanted, inputs=self._wanted.inputs[call.start : call.stop])
            try:
                results = await self._run_in_place(batch)
            except BadInput as error:
                error.index = call.start + (error.index or 0)
                raise
            self._job.holding.add(len(results[0].value) * len(results))
            by_key = dict(zip(self._keys[call.start : call.stop], results, strict=True))
            self._results |= by_key
            await self._entries.write(by_key)  # so a request that fails later keeps this much

    async def _run_in_place(self, batch: Batch) -> list[Result]:
        job, model = self._job, self._job.model
        deadline, size = monotonic() + model.options.total_timeout, model.generator.places
        if size is None:
            return await self._run_metered(batch, deadline)
        places, in_use = model.places, self._metrics.places_in_use(model.name)
        places.size = size
        share = places.arrive(job.caller.name, job.caller.priority)
        place = places.take(share) or await self._wait_for_place(share)
        self._metrics.tally.add(in_use, 1)
        results: list[Result] = []
        try:
            results = await self._run_metered(batch, deadline)
        finally:
            places.leave(place, tokens_of(results), finished=bool(results))
            self._metrics.tally.add(in_use, -1)
        return results

    async def _wait_for_place(self, share: Share) -> Place:
        model, since = self._job.model, monotonic()
        try:
            return await wait_for_place(model, share, model.options.total_timeout, self._metrics)
        finally:
            # Calls wait side by side, so the time that they share counts once.
            now = monotonic()
            self._job.report.queued += now - max(since, self._waited_until)
            self._waited_until = now

    async def _run_metered(self, batch: Batch, deadline: float) -> list[Result]:
        job = self._job
        if job.tab is not None:
            job.tab.start_call(0)  # only the reply tells how many tokens there were
        results = await self._vectorizer.run(batch, job.caller, deadline)
        tokens = tokens_of(results)
        self._tokens += tokens
        job.report.usage.prompt_tokens += tokens
        if job.tab is not None:
            job.tab.spend(tokens, may_cut=False)
        return results
