"""Runs a call on a replica, and on another when that fails. Nothing else retries a generation."""

import math
from contextlib import aclosing
from time import monotonic

from msgspec.structs import replace

from gateway.core.errors import BackendFault, BrokenOff, GatewayError, backend_error
from gateway.core.events import Cause, Step, Steps, Token, TokenShortcut
from gateway.core.garbage import detached
from gateway.core.generator import Attempt
from gateway.core.request import BackendCall, Prompt, Sampling
from gateway.core.trace import AttemptRecord
from gateway.raw.affinity import affinity_for
from gateway.raw.continuation import Transcript, call_for_rest, next_round
from gateway.raw.output.stops import passed_over
from gateway.raw.prepared import Prepared
from gateway.upstream.conduct import Visit
from gateway.upstream.retries import Retries, conduct_of
from gateway.upstream.sending import Dispatch


async def generate(
    prepared: Prepared,
    call: BackendCall,
    attempt: Attempt,
    record: AttemptRecord | None = None,
    shortcut: TokenShortcut | None = None,
) -> Steps:
    """The steps of one whole answer, from however many backend calls it takes."""
    backends, caller, deadline = prepared.profile.backends, prepared.caller, attempt.deadline
    request, affinity = prepared.request, affinity_for(prepared, call, attempt.index)
    conduct = await conduct_of(caller, request.payload, request.choices, backends.pool)
    retries = Retries(backends, affinity, deadline, prepared.broke_off, conduct)
    answer = _Answer(prepared, call, retries)
    current: BackendCall | Cause = call
    waited = attempt.waited
    while isinstance(current, BackendCall):
        if retries.needs_placing:
            await retries.place()
            current = answer.watched(current) if retries.is_suspect else current
        visit = retries.begin(caller.calls, attempt.index)
        retries.note_call(current)
        headers, fault = caller.forwarded_headers, None
        dispatch = Dispatch(
            visit.replica, current, caller, headers, deadline, record, waited=waited
        )
        if shortcut is not None:
            dispatch.shortcut = answer.noting(shortcut, visit)
        steps = backends.send(dispatch)
        try:
            async for step in steps:
                answer.note(step, current)
                retries.note_step(step)
                if step.end:
                    retries.note_success(is_answer=True)
                yield step
                if step.end:
                    return
            retries.note_success(is_answer=False)
        except BackendFault as error:
            fault = retries.note_failure(error)
        except GatewayError as error:
            raise retries.note_failure(error) from None
        except GeneratorExit:  # the gateway ended the answer itself, or its reader has left
            retries.note_success(is_answer=True)
            raise
        finally:
            retries.end()
            await steps.aclose()
        if fault is None:
            current = await (answer.after_pause() if step.paused else answer.after_stop())
        else:
            await retries.look_into(fault)
            current = await answer.after_fault(fault, current, waited)
        waited = 0
    conduct.note_answer()
    yield Step([], current)


class _Answer:
    """A backend call can end before the answer does: at a fault, a pause or a doubtful stop.

    Each `after_` method gives the call that comes next, or the cause that ends the answer.
    """

    def __init__(self, prepared: Prepared, call: BackendCall, retries: Retries) -> None:
        self._prepared = prepared
        self._call = call
        self._retries = retries
        self._transcript = Transcript()
        self._count_at_last_pause = 0

    def note(self, step: Step, current: BackendCall) -> None:
        if current is not self._call:  # a continuation counts the answer so far as its prompt
            step.prompt_tokens = step.cached_tokens = None
            step.seed = step.seed and self._call.sampling.seed  # the caller's, not this round's
        if step.end == "stop" and current.stops and not current.constraint:
            step.end = None  # it may have been inside a thought; the reader will then ask for more
        if step.paused and step.tokens and self._is_unknown_special(step.tokens[-1]):
            # TGI calls even an end token `length` here. The next round writes it again, and tells.
            step.tokens.pop()
        if current.stream or current is not self._call or not step.end:
            self._transcript.add(step)

    def noting(self, shortcut: TokenShortcut, visit: Visit) -> TokenShortcut:
        transcript = self._transcript

        def pass_on(token: Token) -> bool:
            if transcript.partial or not shortcut(token):
                return False
            transcript.add_token(token)
            visit.written += 1
            return True

        return pass_on

    def watched(self, current: BackendCall) -> BackendCall:
        """A suspect's call is streamed if it can be, since its tokens show that it is harmless."""
        if current.stream or current.prefill or not (current.constraint or self._can_move()):
            return current
        streamed = replace(current, stream=True)
        if current is self._call:
            self._call = streamed
        return streamed

    async def after_stop(self) -> BackendCall | Cause:
        if not passed_over(self._call.stops, self._transcript.text):
            return "stop"
        self._call = replace(self._call, stops=(), stream=True)
        return await self._rest() or "length"

    async def after_pause(self) -> BackendCall | Cause:
        transcript = self._transcript
        transcript.partial = []
        if transcript.count == self._count_at_last_pause:  # the next round would be no different
            return "length"
        self._count_at_last_pause = transcript.count
        return await next_round(self._prepared, self._call, transcript)

    async def after_fault(
        self, fault: BackendFault, current: BackendCall, waited: float
    ) -> BackendCall | Cause:
        count, failed = self._transcript.count, self._retries.replica
        if count == self._count_at_last_pause:  # this round wrote nothing, so it can be sent again
            self._transcript.partial = []
            excused = fault.code == "backend_timeout" and waited > self._patience(current) / 2
            if await self._retries.retry(fault, excused=excused):
                return current
            if not count:
                raise detached(fault)
        elif not self._can_move():
            self._retries.blame(fault, midway=True)
        elif await self._retries.retry(fault, midway=True) and (rest := await self._rest()):
            return rest
        self._prepared.broke_off += (failed,)
        raise BrokenOff(fault.code, fault.message, fault.detail, fault.retry_after)

    def _patience(self, call: BackendCall) -> float:
        """Seconds that a call has for its first step, if it does not wait in the gateway."""
        options = self._prepared.profile.backends.options
        return min(options.total_timeout, options.first_token_timeout if call.stream else math.inf)

    def _can_move(self) -> bool:
        """To another replica, in mid-answer. A grammar would start there from its beginning."""
        profile = self._prepared.profile
        continues = not (self._call.constraint or profile.encoder_decoder)
        return continues and profile.backends.options.failover

    def _is_unknown_special(self, token: Token) -> bool:
        known = self._prepared.profile.markers.ends
        return token.special and token.text not in known and token.logprob is not None

    async def _rest(self) -> BackendCall | Cause | None:
        transcript, limit = self._transcript, self._call.max_tokens
        transcript.partial = []
        if limit is not None and transcript.count >= limit:
            return "length"
        return await call_for_rest(self._prepared, self._call, transcript)


async def count_by_generating(prepared: Prepared, prompt: Prompt) -> int:
    """The prompt's length on a backend that tells it only at the end of an answer."""
    prefill = prepared.profile.dialect.can.prompt_logprobs  # TGI before 1.4 has no other count
    sampling = Sampling(temperature=0, cache_salt=prepared.sampling.cache_salt)
    call = BackendCall(prompt, sampling, 1, prefill=prefill and not prompt.images)
    deadline = monotonic() + prepared.profile.backends.options.total_timeout
    async with aclosing(generate(prepared, call, Attempt(0, deadline))) as steps:
        async for step in steps:
            if step.prompt_tokens:
                return step.prompt_tokens
    raise backend_error("does not count prompt tokens; start the gateway with --tokenizer")
