"""A model's `Vectorizer`: it divides inputs into calls, and runs each with the usual retries."""

import asyncio
import dataclasses
import hashlib
import math
import random

import orjson
from msgspec.structs import replace

from gateway.config.settings import ModelOptions
from gateway.core import floats, large_json
from gateway.core.caller import Caller
from gateway.core.errors import BackendFault, GatewayError, invalid, unsupported
from gateway.core.garbage import detached
from gateway.core.vectors import BadInput, Batch, Result, too_long
from gateway.resources.threads import in_thread, take_turn
from gateway.upstream.conduct import Conduct
from gateway.upstream.dialects.base import message_of
from gateway.upstream.dialects.framing import parse_json
from gateway.upstream.reading import MALFORMED, malformed
from gateway.upstream.replica import Replica, Reply
from gateway.upstream.retries import Backends, Retries, conduct_of
from gateway.upstream.routing.affinity import NO_PREFIX
from gateway.upstream.vectors.base import Abilities, Decoded, VectorDialect
from gateway.upstream.vectors.results import CHARACTERS_PER_TOKEN, results_of
from gateway.upstream.waits import asked_wait

_CALL_CHARACTERS = 256 * 1024  # or ids. TEI takes bodies of up to 2 MB
_CALL_NUMBERS = 128 * 1024  # in one reply, which is read in a few milliseconds
_LEAST_TO_SPREAD = 4  # inputs for each replica
_ADDED_TOKENS = 64  # the most that an engine is taken to put around an input
_WIDEST = 256 * 1024  # a sparse model's vector is as long as its vocabulary
_USUAL_WIDTH = 1024
_READING_FACTOR = 16  # a number as JSON and then as an object, against its packed form
_SENDING_FACTOR = 4  # the same for a character or an id
_NUMBER_BYTES = 32  # of JSON
_SPARE_BYTES = 1024 * 1024
_LIGHT_BYTES, _INLINE_BYTES = 64 * 1024, 1024 * 1024
_NAN_PAUSE = 0.2, 0.5  # seconds, for the input that spoiled this one to leave the engine
_LANGCHAIN = "With LangChain, set check_embedding_ctx_length=False, or it sends OpenAI's own ids."


class BackendVectors:
    def __init__(
        self,
        backends: Backends,
        dialect: VectorDialect,
        abilities: Abilities,
        vocabulary_size: int | None = None,
    ) -> None:
        options, facts = backends.options, dialect.facts
        self.backends, self.dialect, self.abilities = backends, dialect, abilities
        self.vocabulary_size = vocabulary_size
        self.sample = abilities.sample
        self.is_used = False  # a request has come since the model was last surveyed
        self.width = floats.width(self.sample) if self.sample else None
        self.context = min(filter(None, (options.context_length, facts.context)), default=None)
        # Two backends may both call their weights /data/model, so the name counts too.
        identity = [options.name, *backends.identity, facts.dtype, self.context]
        self.fingerprint = hashlib.sha256(orjson.dumps(identity)).hexdigest()
        self._own_limit = self.context if self.context != facts.context else None

    def carried_over(self, options: ModelOptions) -> "BackendVectors | None":
        """The same model under other settings, unless they change what is known of it."""
        before = self.backends.options
        if (options.name, options.tokenizer) != (before.name, before.tokenizer):
            return None
        backends = dataclasses.replace(self.backends, options=options)
        return BackendVectors(backends, self.dialect, self.abilities, self.vocabulary_size)

    @property
    def shortens(self) -> bool:
        return self.dialect.shortens

    def accept(self, request: Batch) -> None:
        if self.width and (request.dimensions or 0) > self.width:
            raise invalid("dimensions", f"dimensions: this model's vectors have only {self.width}.")
        if not request.has_ids:
            return
        if not self.dialect.takes_ids:
            message = f"This model's backend takes no token ids. Send text. {_LANGCHAIN}"
            raise unsupported("input", message)
        if not (self.dialect.checks_ids or self.vocabulary_size):  # a wrong one could crash it
            message = "These token ids cannot be checked. Send text, or set tokenizer."
            raise unsupported("input", message)

    def value_bytes(self, request: Batch) -> int:
        if request.query is not None:
            return floats.SCORE.size
        return floats.FLOAT_BYTES * (self.width or _USUAL_WIDTH)

    def call_bytes(self, request: Batch) -> int:
        sizes = list(map(len, request.inputs))
        sent = max(min(sum(sizes), _CALL_CHARACTERS), *sizes) + len(request.query or "")
        received = self.value_bytes(request) * min(len(sizes), self._most_inputs)
        return _SENDING_FACTOR * sent + _READING_FACTOR * received

    @property
    def _most_inputs(self) -> int:
        return max(1, min(self.dialect.batch_size, _CALL_NUMBERS // (self.width or 1)))

    def divide(self, request: Batch) -> list[range]:
        inputs = request.inputs
        if len(inputs) == 1:
            return [range(1)]
        replicas = len(self.backends.pool.healthy(self.backends.identity)) or 1
        share = max(_LEAST_TO_SPREAD, math.ceil(len(inputs) / replicas))
        most = min(self._most_inputs, share)
        sizes, query = list(map(len, inputs)), request.query or ""
        suspect = self._likely_too_long(request, sizes)
        calls, start, size = [], 0, 0.0
        for index, one in enumerate(inputs):
            alone = self._own_limit and self._may_overflow(one, query, self._own_limit)
            weight = math.inf if alone or index == suspect else sizes[index] + len(query)
            if index > start and (index - start >= most or size + weight > _CALL_CHARACTERS):
                calls.append(range(start, index))
                start, size = index, 0
            size += weight
        calls.append(range(start, len(inputs)))
        return sorted(calls, key=lambda call: call.start != suspect)

    def _likely_too_long(self, request: Batch, sizes: list[int]) -> int | None:
        """It goes alone and first, so that a request fails before the rest has been computed."""
        longest, per_token = max(sizes), 1 if request.has_ids else CHARACTERS_PER_TOKEN
        if self.context and longest + len(request.query or "") > per_token * self.context:
            return sizes.index(longest)
        return None

    @staticmethod
    def _may_overflow(one: str | list[int], query: str, limit: int) -> bool:
        """Only a call of its own gives an input's count, for a limit that the backend lacks."""
        if not isinstance(one, str):
            return len(one) > limit
        size = len(one) + len(query)
        return size > limit or len((one + query).encode()) + _ADDED_TOKENS > limit

    async def begin(self, request: Batch, calls: int, caller: Caller) -> int:
        self.is_used = True
        body = {"inputs": request.inputs, "query": request.query}
        pool = self.backends.pool
        await conduct_of(caller, body, calls, pool)
        # In a large pool, calls that started together would all be kept on one replica.
        return int(pool.is_large and calls > 1)

    async def run(self, batch: Batch, caller: Caller, deadline: float) -> list[Result]:
        if batch.has_ids:
            self._refuse_unknown_ids(batch)
        try:
            results = await self._run_apart_from_nan(batch, caller, deadline)
        except GatewayError as error:
            if not _may_be_one_input(error):
                raise
            refusal = detached(error)
        else:
            if self._own_limit and len(results) == 1 and results[0].tokens > self._own_limit:
                raise too_long(results[0].tokens, self._own_limit).at(0)
            return results
        if len(batch.inputs) == 1:
            raise _named(refusal, batch)
        return await self._run_in_halves(batch, caller, deadline)

    def _refuse_unknown_ids(self, batch: Batch) -> None:
        size = self.vocabulary_size
        for index, ids in enumerate(batch.inputs):
            if size and isinstance(ids, list) and max(ids) >= size:
                message = f"has the token id {max(ids)}, which is not this model's. {_LANGCHAIN}"
                raise BadInput("invalid_request", message).at(index)

    async def _run_in_halves(self, batch: Batch, caller: Caller, deadline: float) -> list[Result]:
        """Engines refuse a call as a whole. This finds the input, or else a size that they take."""
        middle = len(batch.inputs) // 2
        results: list[Result] = []
        try:
            for half in (batch.inputs[:middle], batch.inputs[middle:]):
                results += await self.run(replace(batch, inputs=half), caller, deadline)
        except BadInput as error:
            error.index = len(results) + (error.index or 0)
            raise
        return results

    async def _run_apart_from_nan(
        self, batch: Batch, caller: Caller, deadline: float
    ) -> list[Result]:
        """Where NaN spreads, an input is blamed only if it gives NaN alone, and twice."""
        try:
            return await self._run_with_retries(batch, caller, deadline)
        except BadInput as error:
            if not (self.dialect.spreads_nan and error.code == "nan_output"):
                raise
            if len(batch.inputs) > 1:
                error.index = None
                raise
        await asyncio.sleep(random.uniform(*_NAN_PAUSE))
        return await self._run_with_retries(batch, caller, deadline)

    async def _run_with_retries(
        self, batch: Batch, caller: Caller, deadline: float
    ) -> list[Result]:
        assert isinstance(caller.conduct, Conduct)
        retries = Retries(self.backends, NO_PREFIX, deadline, (), caller.conduct)
        while True:
            if retries.needs_placing:
                await retries.place()
            visit = retries.begin(caller.calls)
            try:
                results = await self._call(visit.replica, batch, caller, deadline)
            except BackendFault as error:
                fault = retries.note_failure(error)
            except GatewayError as error:
                raise retries.note_failure(error) from None
            else:
                retries.note_success(is_answer=True)
                return results
            finally:
                retries.end()
            await retries.look_into(fault)
            if not await retries.retry(fault):
                raise detached(fault)

    async def _call(
        self, replica: Replica, batch: Batch, caller: Caller, deadline: float
    ) -> list[Result]:
        path, payload = self.dialect.encode(batch)
        body, width = large_json.dumps(payload), batch.dimensions or self.width
        numbers = len(batch.inputs) * (1 if batch.query else width or _WIDEST)
        # vLLM repeats the documents, and may spell each byte as an escape.
        most = _SPARE_BYTES + _NUMBER_BYTES * numbers + 6 * len(body)
        reply = await replica.call(path, body, caller.forwarded_headers, deadline, most)
        if len(reply.body) > _INLINE_BYTES:
            return await in_thread(self._read, batch, reply, width)
        if len(reply.body) > _LIGHT_BYTES:
            await take_turn(self.dialect.weight(reply.body))
        return self._read(batch, reply, width)

    def _read(self, batch: Batch, reply: Reply, width: int | None) -> list[Result]:
        try:
            return results_of(batch, decoded(self.dialect, batch, reply), width)
        except MALFORMED as error:
            raise malformed(error) from None


def decoded(dialect: VectorDialect, batch: Batch, reply: Reply) -> Decoded:
    if reply.status == 200:
        return dialect.decode(batch, dialect.parse(reply.body), reply.headers)
    raise _refusal(dialect, reply)


def _refusal(dialect: VectorDialect, reply: Reply) -> GatewayError:
    try:
        message = message_of(parse_json(reply.body))
    except BackendFault:
        message = reply.body.decode(errors="replace")
    error = dialect.error(reply.status, message[:1000])
    if isinstance(error, BackendFault) and (wait := asked_wait(reply.headers)) is not None:
        error.retry_after = wait
    return error


def _may_be_one_input(error: GatewayError) -> bool:
    if isinstance(error, BadInput):
        return error.index is None
    return error.code in ("invalid_request", "request_too_large")


def _named(error: GatewayError, batch: Batch) -> BadInput:
    if isinstance(error, BadInput):
        return detached(error).at(0)
    advice = f" {_LANGCHAIN}" * batch.has_ids
    return BadInput(error.code, f"cannot be used. {error.message.rstrip('.')}.{advice}").at(0)
