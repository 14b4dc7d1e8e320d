"""One backend call as a stage, so that other stages can wrap it to watch."""

from collections.abc import Callable
from contextlib import aclosing

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.caller import Caller
from gateway.core.errors import GatewayError
from gateway.core.events import Steps, TokenShortcut
from gateway.core.request import BackendCall
from gateway.core.trace import AttemptRecord, CallRecord, Trace
from gateway.upstream.replica import Replica


class Dispatch(Struct):
    """A call, and the replica that it goes to."""

    replica: Replica
    call: BackendCall
    caller: Caller
    headers: bytes  # whole header lines
    deadline: float
    attempt: AttemptRecord | None = None  # these two only for a request that is to be explained
    record: CallRecord | None = None
    waited: float = 0  # seconds of `first_token_timeout` that went by in the gateway's queue
    shortcut: TokenShortcut | None = None  # a stage that must see every step removes it


CallStage = Callable[[Dispatch], Steps]


def send(dispatch: Dispatch) -> Steps:
    return dispatch.replica.generate(
        dispatch.call,
        dispatch.headers,
        dispatch.deadline,
        dispatch.record,
        dispatch.waited,
        dispatch.shortcut,
    )


class RecordCalls:
    """Notes each call of a request that is to be explained."""

    def __init__(self, next_stage: CallStage) -> None:
        self._next = next_stage

    def __call__(self, dispatch: Dispatch) -> Steps:
        trace = dispatch.caller.trace
        return self._next(dispatch) if trace is None else self._recorded(dispatch, trace)

    async def _recorded(self, dispatch: Dispatch, trace: Trace) -> Steps:
        record = CallRecord(dispatch.attempt)
        trace.calls.append(record)
        try:
            async with aclosing(
                self._next(replace(dispatch, record=record, shortcut=None))
            ) as steps:
                async for step in steps:
                    record.tokens += sum(token.span for token in step.tokens)
                    record.end = step.end
                    yield step
        except GatewayError as error:
            record.error = error.message
            raise
