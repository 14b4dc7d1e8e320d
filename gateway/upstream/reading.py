"""Reads a backend's reply as steps, within its bounds and deadlines."""

from collections.abc import Mapping, Sequence
from time import monotonic

from gateway.core.errors import BackendFault, GatewayError, backend_error
from gateway.core.events import MOST, Step, Token, TokenShortcut
from gateway.core.garbage import detached
from gateway.upstream.bounds import PIECE_BYTES, StreamLimits, give_way, reply_bytes
from gateway.upstream.dialects.base import Decoder
from gateway.upstream.dialects.framing import Framer
from gateway.upstream.faults import timed_out
from gateway.upstream.transport import Connection

# What reading a reply of the wrong shape raises.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


def malformed(error: Exception) -> BackendFault:
    return backend_error("sent a reply that the gateway cannot read", type(error).__name__)


class Stream:
    """Until it is `finished`: `read` a step, hand it on, and `go_on`."""

    def __init__(
        self,
        connection: Connection,
        decoder: Decoder,
        due: float,
        deadline: float,
        idle_timeout: float,
        shortcut: TokenShortcut | None,
    ) -> None:
        """`due` is for the first token, and `deadline` for the last."""
        self.finished = False
        self._connection, self._decoder, self._shortcut = connection, decoder, shortcut
        self._due, self._deadline, self._idle_timeout = due, deadline, idle_timeout
        self._framer, self._limits = Framer(), StreamLimits(decoder.call)
        self._unread = b""
        self._prompt_tokens: int | None = None  # these two as last told
        self._cached_tokens: int | None = None
        # The piece of the body that is in hand, and what it brought.
        self._piece: bytes | None = None
        self._step: Step | None = None
        self._error: GatewayError | None = None
        self._has_tokens = False

    async def read(self) -> Step | None:
        """What the next piece of the body brings. Comments and pings bring nothing."""
        if self._shortcut and not self._unread:
            await self._connection.pass_on(self._pass_on, self._due)
        if self._piece is None:
            data = self._unread or await self._connection.read(self._due)
            self._unread = data[PIECE_BYTES:]
            self._decode(data[:PIECE_BYTES])
        step, self._step = self._step, None
        self._has_tokens = bool(step and step.tokens)
        if step:
            self.finished = step.end is not None or step.paused
            self._prompt_tokens, self._cached_tokens = step.prompt_tokens, step.cached_tokens
        return step

    async def go_on(self) -> None:
        """Raises what followed the step's tokens. The time that its reader took does not count."""
        piece, self._piece = self._piece, None
        if self._error is not None:
            raise detached(self._error)
        if self.finished:
            return
        if not piece:
            raise self._decoder.cut_off()
        now = monotonic()
        if self._has_tokens:
            self._due = min(now + self._idle_timeout, self._deadline)
        if now >= self._due:  # a read that need not wait sees no deadline
            raise timed_out()
        if self._unread or not self._has_tokens:
            held = self._framer.held
            self._connection.hold(held, reply_bytes(self._decoder.call))
            await give_way(len(piece), is_idle=not self._has_tokens and held < PIECE_BYTES)

    def _pass_on(self, piece: bytes) -> float | None:
        """The next deadline if this was one token, and it took the shortcut. Else `read` has it."""
        if len(piece) > PIECE_BYTES:
            self._unread = piece
            return None
        step = self._decode(piece)
        if step is None or self._error or step.end or step.paused or len(step.tokens) != 1:
            return None
        if step.prompt_tokens != self._prompt_tokens or step.cached_tokens != self._cached_tokens:
            return None
        if not (self._shortcut and self._shortcut(step.tokens[0])):
            return None
        self._piece = self._step = None
        due = monotonic() + self._idle_timeout
        self._due = due if due < self._deadline else self._deadline
        return self._due

    def _decode(self, piece: bytes) -> Step | None:
        """One step for all of its records. Tokens before an error still count."""
        self._piece, decoder, merged = piece, self._decoder, None
        records = self._framer.feed(piece)
        try:
            for record in records:
                step = decoder.event(decoder.parse(record))
                if not decoder.typed:
                    _vetted(step)
                merged = step if merged is None else _joined(merged, step)
                if step.end or step.paused:
                    break
            if not piece and not (merged and merged.end) and (last := decoder.at_end()):
                merged = last if merged is None else _joined(merged, last)
        except GatewayError as error:
            self._error = detached(error)
        except MALFORMED as error:
            self._error = malformed(error)
        if merged is not None:
            self._limits.count(merged.tokens, len(records))
        self._step = merged
        return merged


def _vetted(step: Step) -> Step:
    """Decoders pass a reply's values on as they are. Here a wrong one is still the replica's."""
    _vet_tokens(step.tokens)
    if step.prefill:
        _vet_tokens(step.prefill)
    for count in (step.prompt_tokens, step.cached_tokens):
        if not (count is None or (type(count) is int and 0 <= count < MOST)):
            raise TypeError
    return step


def _vet_tokens(tokens: Sequence[Token]) -> None:
    for token in tokens:
        id, span = token.id, token.span
        if not (
            type(token.text) is str
            and (id is None or (type(id) is int and 0 <= id < MOST))
            and (type(span) is int and 0 <= span < MOST)
        ):
            raise TypeError
        if token.top:
            _vet_tokens(token.top)


def decode_whole(decoder: Decoder, reply: bytes, headers: Mapping[bytes, bytes]) -> Step:
    step = decoder.whole(decoder.parse(reply), headers)
    if not (step.end or step.paused):
        raise decoder.cut_off()
    return step if decoder.typed else _vetted(step)


def _joined(earlier: Step, step: Step) -> Step:
    earlier.tokens += step.tokens
    step.tokens = earlier.tokens
    step.prompt_tokens = step.prompt_tokens or earlier.prompt_tokens
    if step.cached_tokens is None:
        step.cached_tokens = earlier.cached_tokens
    return step
