"""The stage that checks a choice against its contract, and tries again while nothing is sent."""

from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from gateway.core.errors import BrokenOff, GatewayError
from gateway.core.events import Delta, Deltas, Shortcut, compact, fold
from gateway.core.messages import Text
from gateway.pipeline.contract import Breach, Contract
from gateway.pipeline.job import ChoiceJob, Stage
from gateway.resources.threads import in_thread
from gateway.telemetry.metrics import Metrics

ATTEMPTS = 3
_FOLD_EVERY = 64
_ADVICE = {
    "length": "Raise the token limit, or use a format that has to end.",
    "stop": "A stop sequence cut it; remove that stop.",
    "eos": "Ask for it in the prompt too, or simplify it.",
}


class Verify:
    def __init__(self, next_stage: Stage[ChoiceJob], metrics: Metrics) -> None:
        self._next = next_stage
        self._metrics = metrics

    def __call__(self, choice: ChoiceJob) -> Deltas:
        return self._verified(choice, choice.contract) if choice.contract else self._next(choice)

    async def _verified(self, choice: ChoiceJob, contract: Contract) -> Deltas:
        job, tries = choice.plan.job, _Tries(choice, contract)
        while True:
            draft = _Draft(job.request.stream, holds_text=not tries.attempt.constrained)
            attempt = tries.attempt
            if attempt.shortcut:
                attempt = replace(attempt, shortcut=partial(draft.pass_on, attempt.shortcut))
            try:
                async with aclosing(self._next(replace(choice, attempt=attempt))) as deltas:
                    async for delta in deltas:
                        if draft.add(delta):
                            yield draft.release()
            except BrokenOff:
                if draft.is_visible or not tries.restart():
                    raise
                continue
            answer = draft.whole()
            breach = await _judge(answer, contract)
            if breach is None:
                yield draft.release()
                return
            tries.reject(answer, breach, draft.is_visible)
            self._metrics.repairs(job.model.name, "format_retried").inc()


class _Tries:
    """Which attempt comes next.

    With both tools and a format, the first is unconstrained, so that the model can call a tool.
    If it does not, and its text breaks the format, the constrained attempts follow.
    """

    def __init__(self, choice: ChoiceJob, contract: Contract) -> None:
        self._plan = choice.plan
        self._has_grammar = contract.grammar is not None
        self._restarts_left = choice.plan.job.model.options.retries
        self.attempt = replace(
            choice.attempt, number=choice.plan.first_attempt, constrained=not contract.open_first
        )

    def restart(self) -> bool:
        """A grammar cannot move to another replica in mid-answer, but it can start again there."""
        self._restarts_left -= 1
        return self._restarts_left >= 0 and self._has_grammar and self.attempt.constrained

    def reject(self, answer: Delta, breach: Breach, was_seen: bool) -> None:
        """Moves on to the next attempt, or raises if there can be none."""
        attempt, trace = self.attempt, self._plan.job.caller.trace
        self._plan.job.caller.calls.reject(attempt.index)
        if trace is not None:
            trace.reject(attempt.index, f"{breach.param}: {breach.problem}")
        if not (attempt.constrained or answer.calls):
            self.attempt = replace(attempt, constrained=True)
        elif was_seen or self._plan.generation.sampling.greedy or attempt.number + 1 >= ATTEMPTS:
            raise _violation(answer, breach)
        else:
            self.attempt = replace(attempt, number=attempt.number + 1)


class _Draft:
    """One attempt's answer: what a stream's caller has seen of it, and what is still held."""

    def __init__(self, streams: bool, holds_text: bool) -> None:
        self._streams = streams
        self._holds_text = holds_text  # until the check, since no grammar keeps it in the format
        self._sent: list[Delta] = []
        self._held: list[Delta] = []
        self._compact_at = _FOLD_EVERY

    @property
    def is_visible(self) -> bool:
        return bool(self._sent)

    def add(self, delta: Delta) -> bool:
        """Whether what is held should be sent now. The finish always waits for the check."""
        self._held.append(delta)
        has_news = delta.calls if self._holds_text else delta.parts
        return bool(self._streams and has_news and not delta.finish)

    def pass_on(self, shortcut: Shortcut, text: str) -> bool:
        if self._holds_text or self._held or not shortcut(text):
            return False
        self._sent.append(Delta(0, [Text(text)]))
        return True

    def release(self) -> Delta:
        (delta,) = fold(self._held)
        # Under a format, text beside a call is dropped: clients would parse it as the format.
        if self._holds_text and (delta.calls or self._sent):
            parts = [part for part in delta.parts if type(part) is not Text]
            delta = replace(delta, parts=parts, tokens=())
        if len(self._sent) > self._compact_at:
            self._sent = compact(self._sent)
            self._compact_at = 2 * len(self._sent) + _FOLD_EVERY
        self._sent.append(delta)
        self._held = []
        return delta

    def whole(self) -> Delta:
        return fold(self._sent + self._held)[0]


async def _judge(answer: Delta, contract: Contract) -> Breach | None:
    if contract.is_quick(answer):
        return contract.judge(answer)
    return await in_thread(contract.judge, answer)


def _violation(answer: Delta, breach: Breach) -> GatewayError:
    assert answer.finish
    advice = _ADVICE[answer.finish.cause]
    if answer.finish.problem and answer.finish.cause == "eos":
        advice = "Describe the tools more clearly, or force a call with tool_choice."
    message = f"The answer does not fit {breach.param}: {breach.problem.rstrip('.')}. {advice}"
    return GatewayError("format_violation", message, breach.param)
