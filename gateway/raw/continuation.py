"""An answer that takes several backend calls: what has been written, and the call for the rest."""

from array import array

from msgspec.structs import replace

from gateway.core.errors import GatewayError
from gateway.core.events import Cause, Step, Token
from gateway.core.request import BackendCall
from gateway.raw.compiling import constraint_after
from gateway.raw.prepared import Prepared
from gateway.raw.prompt import Encoder

_FEW = 16


class Transcript:
    """The answer so far, kept compactly in case another call has to continue it."""

    def __init__(self) -> None:
        self.count = 0
        self.text = bytearray()
        self.ids: array[int] | None = array("I")
        self.partial: list[Token] = []

    def add(self, step: Step) -> None:
        """Holds back the leading bytes of a character: a continuation would write them again."""
        tokens = step.tokens
        if self.partial or not (tokens and tokens[-1].text):
            tokens = step.tokens = self._whole_characters(step)
        if len(tokens) > _FEW:
            self._add_many(tokens)
            return
        for token in tokens:
            self.add_token(token)

    def add_token(self, token: Token) -> None:
        self.count += token.span
        self.text += token.text.encode()
        if token.id is None or token.span != 1:
            self.ids = None
        elif self.ids is not None:
            self.ids.append(token.id)

    def _whole_characters(self, step: Step) -> list[Token]:
        tokens, whole = step.tokens, len(step.tokens)
        while whole and not (step.end or (last := tokens[whole - 1]).text or last.special):
            if last.logprob is None:
                break
            whole -= 1
        if not (whole or step.end):
            self.partial += tokens
            return []
        tokens, self.partial = self.partial + tokens[:whole], tokens[whole:]
        return tokens

    def _add_many(self, tokens: list[Token]) -> None:
        """The same, at a fraction of the cost for each token."""
        spans = [token.span for token in tokens]
        ids = [token.id for token in tokens if token.id is not None]
        self.count += sum(spans)
        self.text += "".join([token.text for token in tokens]).encode()
        if not len(tokens) == len(ids) == spans.count(1):
            self.ids = None
        elif self.ids is not None:
            self.ids.fromlist(ids)


async def call_for_rest(
    prepared: Prepared, call: BackendCall, transcript: Transcript
) -> BackendCall | None:
    """The call that continues `call`, or None if the model cannot be given the answer so far."""
    profile = prepared.profile
    if profile.encoder_decoder:
        return None
    encoder = Encoder(profile)
    prompt = await encoder.continued(call.prompt, transcript.text.decode(), transcript.ids)
    if prompt.tokens and profile.max_input and prompt.tokens > profile.max_input:
        return None
    left = None if call.max_tokens is None else call.max_tokens - transcript.count
    if left and prompt.tokens and profile.context:
        left = min(left, profile.context - prompt.tokens)
    least = max(0, call.sampling.min_tokens - transcript.count)
    sampling = replace(call.sampling, min_tokens=min(least, left or least))
    return replace(call, prompt=prompt, sampling=sampling, max_tokens=left, prefill=False)


async def next_round(
    prepared: Prepared, call: BackendCall, transcript: Transcript
) -> BackendCall | Cause:
    """After a backend's own ceiling on one call: the next call, or else why the answer ends."""
    rest = await call_for_rest(prepared, call, transcript)
    if rest is not None:
        # With the same seed, each round would draw the same random numbers.
        rest = replace(rest, sampling=rest.sampling.branch(0, transcript.count))
    if call.format is None:
        return rest or "length"
    dialect, written = prepared.profile.dialect, transcript.text.decode()
    constraint = await constraint_after(prepared, call.format, written)
    if constraint == {}:
        return "eos"
    if rest is None or constraint is None:
        raise GatewayError(
            "format_violation",
            f"This {dialect.name} backend ends a call after {dialect.can.round_tokens:,} tokens, "
            "and this answer could not be continued in another. Ask for a shorter answer, "
            "shorten the prompt, or raise the backend's limit on input tokens.",
            call.format.param,
        )
    return replace(rest, constraint=constraint, written_for=None)
