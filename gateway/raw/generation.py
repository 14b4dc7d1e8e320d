"""One request on a raw backend: the `Generation` that the pipeline is given."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway.core.events import Deltas
from gateway.core.generator import Attempt, Extent
from gateway.core.request import BackendCall, Format, Json, RawPrompt
from gateway.core.usage import UsageMeter
from gateway.raw.calls import first_calls, is_ceiling
from gateway.raw.choice import write_choice
from gateway.raw.compiling import constraint_for
from gateway.raw.prepared import Prepared


class RawGeneration:
    def __init__(self, prepared: Prepared, meter: UsageMeter) -> None:
        self.sampling = prepared.sampling
        self.ignored = prepared.ignored
        self.adjusted = prepared.adjusted
        self.may_adjust = is_ceiling(prepared)
        self.prompts: Sequence[RawPrompt] = prepared.prompts
        self.fingerprint = prepared.profile.fingerprint
        if self.sampling.ignore_eos or self.sampling.min_tokens:
            self.fingerprint += "+length"  # 0.1.0 ignored these, so its entries must not match
        self._prepared = prepared
        self._meter = meter
        self._calls: list[BackendCall] = []  # one for each prompt
        self._grammar: Format | None = None
        self._constraint: Json | None = None

    async def adjust(self) -> None:
        self._calls = await first_calls(self._prepared)
        limit = self._calls[0].max_tokens
        if self.may_adjust and limit != self._prepared.request.max_tokens:
            self.adjusted = (*self._prepared.adjusted, f"max_tokens={limit}")

    async def start(self, grammar: Format | None) -> None:
        if not self._calls:
            await self.adjust()
        if grammar is not None:
            self._grammar = grammar
            self._constraint = await constraint_for(self._prepared, grammar)

    def extent(self, index: int) -> Extent:
        prompt = self._calls[index // self._prepared.request.n].prompt
        return Extent(prompt.tokens or 0, prompt.characters, len(prompt.ids or ()))

    def write(self, attempt: Attempt) -> Deltas:
        prepared = self._prepared
        prompt_number, choice_number = divmod(attempt.index, prepared.request.n)
        call = self._calls[prompt_number]
        if choice_number or attempt.number:
            call = replace(call, sampling=self.sampling.branch(choice_number, attempt.number))
        if self._constraint and attempt.constrained:
            facts = prepared.profile.dialect.facts
            call = replace(
                call, constraint=self._constraint, format=self._grammar, written_for=facts
            )
        return write_choice(prepared, call, attempt, self._meter.running(attempt.index))
