"""One request on a chat route: the `Generation` that the pipeline is given."""

from collections.abc import Sequence
from contextlib import aclosing

from msgspec.structs import replace

from gateway.core import large_json
from gateway.core.caller import Caller
from gateway.core.errors import BackendFault, BrokenOff, GatewayError
from gateway.core.events import Deltas, Steps, compact
from gateway.core.garbage import detached
from gateway.core.generator import Attempt, Extent
from gateway.core.messages import Message, Text
from gateway.core.request import (
    BackendCall,
    Chat,
    Format,
    Json,
    Prompt,
    RawPrompt,
    Request,
    Sampling,
)
from gateway.core.trace import AttemptRecord
from gateway.core.usage import UsageMeter
from gateway.hosted.amending import plain
from gateway.hosted.answer import Answer, estimated_tokens
from gateway.hosted.fields import NEUTRAL, SAMPLING, chat_of, fields_of, response_format
from gateway.hosted.history import chat_turns, with_images
from gateway.hosted.model import HostedModel
from gateway.media.decoding import decoded
from gateway.media.limits import refuse_too_many
from gateway.upstream.dialects.openai_errors import Objection
from gateway.upstream.retries import Retries, conduct_of
from gateway.upstream.routing.affinity import NO_PREFIX, affinity_of, unrendered
from gateway.upstream.sending import Dispatch

_MOST_AMENDMENTS = 8  # servers name one field at a time
_IMAGE_TOKENS = 1000  # a guess, until the server has counted
_FOLD_EVERY = 256  # deltas


class HostedGeneration:
    adjusted: tuple[str, ...] = ()  # only the server's refusals tell, and `Caller.calls` has those
    may_adjust = False

    def __init__(
        self, request: Request, caller: Caller, meter: UsageMeter, model: HostedModel
    ) -> None:
        options = model.backends.options
        if request.may_template and options.template_inputs and isinstance(request.input, tuple):
            request = replace(request, input=Chat([Message("user", [Text(str(request.input[0]))])]))
        chat = chat_of(request)
        values = options.defaults.model_dump(exclude_none=True) | request.sampling
        self._fields = {"model": model.model_id} | fields_of(request, chat, values)
        self._turns, self._images = chat_turns(chat.messages)
        refuse_too_many(self._images)
        self._request, self._caller, self._meter, self._model = request, caller, meter, model

        self.sampling = Sampling(**{name: values[name] for name in SAMPLING if name in values})
        unsent = request.sampling.keys() - {*SAMPLING, "logit_bias"}
        self.ignored = (*request.ignored, *[n for n in sorted(unsent) if values[n] != NEUTRAL[n]])
        tools = large_json.dumps(request.tools.allowed).decode() if request.tools else ""
        self._text = unrendered(chat.messages, tools)
        # The payload's own text is in the cache key too. This adds what item references stood for.
        self.prompts: Sequence[RawPrompt] = [self._text]
        self.fingerprint = model.fingerprint
        self._affinity = NO_PREFIX
        if len(model.backends.pool.replicas) > 1:
            self._affinity = affinity_of(self._text, chat.messages, streams=request.stream)
        if caller.trace is not None:
            caller.trace.prompts = [self._text]
            caller.trace.notes.append("The backend renders the prompt. These are only its texts.")

    async def adjust(self) -> None:
        pass

    async def start(self, grammar: Format | None) -> None:
        if self._images:
            self._images = await decoded(self._images, self._caller.budget)
            self._turns = with_images(self._turns, self._images)

    def extent(self, index: int) -> Extent:
        tokens = estimated_tokens(len(self._text)) + _IMAGE_TOKENS * len(self._images)
        return Extent(tokens, len(self._text) + sum([len(one.base64) for one in self._images]))

    async def write(self, attempt: Attempt) -> Deltas:
        """A call can start again for as long as its caller has seen nothing."""
        request, caller, backends = self._request, self._caller, self._model.backends
        conduct = await conduct_of(caller, request.payload, request.choices, backends.pool)
        retries = Retries(backends, self._affinity, attempt.deadline, (), conduct)
        body, amendments, is_seen = self._body(attempt), 0, False
        while True:
            if retries.needs_placing:
                await retries.place()
            retries.begin(caller.calls, attempt.index)
            try:
                async with aclosing(self._try(body, attempt, retries)) as deltas:
                    async for delta in deltas if request.stream else _whole(deltas):
                        is_seen = True
                        yield delta
                return
            except GatewayError as error:
                failure = retries.note_failure(error)
            finally:
                retries.end()
            if isinstance(failure, Objection):
                if is_seen or (amendments := amendments + 1) > _MOST_AMENDMENTS:
                    raise plain(failure)
                body = self._model.habits.amend(body, failure, caller.calls)
            elif isinstance(failure, BackendFault):
                await _recover(failure, retries, is_seen)
            else:
                raise detached(failure)

    def _body(self, attempt: Attempt) -> Json:
        request, body = self._request, self._fields | {"messages": self._turns}
        if "seed" in body:
            body["seed"] = self.sampling.branch(attempt.index, attempt.number).seed
        if (
            request.format
            and attempt.constrained
            and not (request.tools and request.tools.required)
        ):
            body["response_format"] = response_format(request.format)
        # The gateway matches stops itself, since a server does not say which one it met.
        if request.stream or request.stops or self._caller.metered or self._model.markers.ends:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    async def _try(self, body: Json, attempt: Attempt, retries: Retries) -> Deltas:
        usage, record = self._meter.running(attempt.index), self._new_record(attempt)
        answer = Answer(self._request, self._model, attempt.index, usage, record)
        usage.prompt_tokens = self.extent(0).prompt_tokens
        async with aclosing(self._send(body, attempt, retries, record)) as steps:
            async for step in steps:
                retries.note_step(step)
                async for delta in answer.read(step):
                    yield delta
                if answer.cleaner.cause:
                    break
        retries.note_success(is_answer=True)
        if answer.cleaner.trimmed:
            backends = self._model.backends
            backends.metrics.repairs(backends.model_name, "stop_trimmed").inc()
        yield answer.finish()

    def _send(
        self, body: Json, attempt: Attempt, retries: Retries, record: AttemptRecord | None
    ) -> Steps:
        caller, logprobs = self._caller, self._request.logprobs
        call = BackendCall(
            Prompt(""),
            self.sampling,
            body.get("max_tokens"),
            "stream" in body,
            top_logprobs=logprobs or 0,
            shows_logprobs=logprobs is not None,
            chat=self._model.habits.fit(body, caller.calls),
        )
        retries.note_call(call)
        dispatch = Dispatch(
            retries.replica, call, caller, caller.forwarded_headers, attempt.deadline, record
        )
        return self._model.backends.send(replace(dispatch, waited=attempt.waited))

    def _new_record(self, attempt: Attempt) -> AttemptRecord | None:
        trace = self._caller.trace
        return trace.new_attempt(attempt.index, self._model.markers.ends) if trace else None


async def _whole(deltas: Deltas) -> Deltas:
    """Nothing until all has come, so that a failure midway can be tried again."""
    held = []
    async for delta in deltas:
        held.append(delta)
        if not len(held) % _FOLD_EVERY:
            held = compact(held)
    for delta in held:
        yield delta


async def _recover(fault: BackendFault, retries: Retries, is_seen: bool) -> None:
    """Returns if there is to be another try. A chat route cannot continue half an answer."""
    await retries.look_into(fault)
    if is_seen:
        retries.blame(fault, midway=True)
        raise BrokenOff(fault.code, fault.message, fault.detail, fault.retry_after)
    if not await retries.retry(fault):
        raise detached(fault)
